"""DeepCache: a pass through a UNet that skips its deep layers, and reuses what they last gave."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from hotplate.errors import OptionError
from hotplate.programs import arguments
from hotplate.weights.layout import dense_strides

# A keyword argument that the model never sees. As an argument, it is part of a graph's key.
KEYWORD = "_hotplate_branch"


@dataclass(frozen=True)
class Cut:
    skipped: frozenset[str]
    deepest: frozenset[str]  # of these, the last to run feeds the shallow branch


def is_unet(model: nn.Module) -> bool:
    return all(hasattr(model, name) for name in ("down_blocks", "up_blocks"))


def cut_of(unet: Any, layer_id: int, block_id: int) -> Cut:
    """The branch runs `down_blocks[layer_id]` up to its layer `block_id`, and the way back up."""
    down, up = (_layers(unet, side) for side in ("down_blocks", "up_blocks"))
    flat_down, flat_up = (
        [layer for block in side.values() for layer in block] for side in (down, up)
    )
    if len(flat_up) != len(flat_down) + 1:
        raise OptionError(
            f"cache_interval needs a UNet with one skip connection for each layer, which "
            f"{type(unet).__name__} is not; drop it"
        )
    counts = [len(block) for block in down.values()]
    if layer_id >= len(counts):
        raise OptionError(f"cache_layer_id={layer_id} is out of range; give 0 to {len(counts) - 1}")
    if block_id >= counts[layer_id]:
        raise OptionError(
            f"cache_block_id={block_id} is out of range for cache_layer_id={layer_id}; "
            f"give 0 to {counts[layer_id] - 1}"
        )
    live = sum(counts[:layer_id]) + block_id + 1
    middle = [["mid_block"]] if getattr(unet, "mid_block", None) is not None else []
    deep = [*flat_down[live:], *middle, *flat_up[: len(flat_up) - live - 1]]
    if not deep:
        raise OptionError("this branch is the whole UNet; give a smaller cache_layer_id")
    skipped, deepest = {name for layer in deep for name in layer}, set(deep[-1])
    for block, layers in (down | up).items():
        # Skipping a block as a whole also skips what it does between its layers.
        if (members := {name for layer in layers for name in layer}) <= skipped:
            skipped = skipped - members | {block}
            deepest = {block} if deepest <= members else deepest
    return Cut(frozenset(skipped), frozenset(deepest))


def _layers(unet: Any, side: str) -> dict[str, list[list[str]]]:
    """For each block, the modules that lie between one skip connection and the next."""
    blocks = {}
    for index, block in enumerate(getattr(unet, side)):
        prefix = f"{side}.{index}"
        lists = {n: m for n, m in block.named_children() if isinstance(m, nn.ModuleList)}
        samplers = [
            f"{prefix}.{n}.{i}"
            for n in lists
            if n.endswith("samplers")
            for i in range(len(lists[n]))
        ]
        stacks = {n: len(m) for n, m in lists.items() if not n.endswith("samplers")}
        if len(set(stacks.values())) != 1 or len(lists) != len(list(block.children())):
            raise OptionError(
                f"cache_interval cannot cut through a {type(block).__name__}; drop it"
            )
        layers = [[f"{prefix}.{n}.{i}" for n in stacks] for i in range(max(stacks.values()))]
        if side == "down_blocks":
            layers += [samplers] if samplers else []
        else:
            layers[-1] += samplers
        blocks[prefix] = layers
    return blocks


class Branch:
    """One pass. Given nothing it is a full one, and records what a shallow one needs."""

    def __init__(self, cut: Cut, recorded: Any) -> None:
        self.cut, self.is_shallow = cut, recorded is not None
        self._feature: Any = recorded[0] if recorded else None
        self._forms = json.loads(recorded[1]) if recorded else {}

    @property
    def recorded(self) -> tuple[torch.Tensor, str] | None:
        return None if self.is_shallow else (self._feature, json.dumps(self._forms))

    def __call__(self, name: str, run: Callable[[], Any]) -> Any:
        """Stand in for a call of one of the skipped modules."""
        if self.is_shallow:
            return self._stand_in(name)
        output = run()
        tensors: list[torch.Tensor] = []
        self._forms[name] = arguments.flatten(output, tensors), [t.shape for t in tensors]
        if name in self.cut.deepest:
            self._feature = tensors[0].clone()  # FreeU and T2I-Adapters write into it
        return output

    def _stand_in(self, name: str) -> Any:
        """Only the feature is ever read, but the UNet's own code adds and joins the rest."""
        structure, shapes = self._forms[name]
        feature = self._feature
        if name == next(reversed(self._forms)):
            return arguments.unflatten(structure, [feature.clone()])
        is_last = feature.stride(1) == 1
        blanks = [feature.new_empty_strided(s, dense_strides(s, is_last)) for s in shapes]
        return arguments.unflatten(structure, blanks)
