"""DeepCache: skip a UNet's deep layers between full steps (arXiv 2312.00858)."""

from typing import Any, ClassVar

from torch import nn

from hotplate.errors import OptionError
from hotplate.options import Options
from hotplate.step_cache.protocol import Step
from hotplate.step_cache.skips import Recording, SkipSet


class DeepCache:
    """Runs only a shallow branch of a UNet between full steps, on the last deep feature."""

    option_names: ClassVar[tuple[str, ...]] = ("cache_interval", "cache_layer_id", "cache_block_id")

    def __init__(self, interval: int, skip_set: SkipSet) -> None:
        self.note = (
            f"reuses its deep features (DeepCache) between full passes, one in {interval}, "
            "which changes the image"
        )
        self._interval, self._skip_set = interval, skip_set
        self._recording: Recording | None = None

    @classmethod
    def create(cls, model: nn.Module, options: Options) -> "DeepCache | None":
        interval, branch = options.cache_interval, (options.cache_layer_id, options.cache_block_id)
        if interval == 1 and not any(branch):
            return None
        if is_unet(model):
            skip_set = deep_layers(model, *branch)  # checked even while there is no interval
            return cls(interval, skip_set) if interval > 1 else None
        if any(branch):
            raise OptionError(
                f"cache_layer_id and cache_block_id choose a branch of a UNet, and "
                f"{type(model).__name__} is none; drop them"
            )
        return None

    def __call__(self, step: Step) -> Any:
        if self._recording and step.index % self._interval:
            return step.run_skipping(self._skip_set, self._recording)
        self._recording = None  # frees the old feature before the pass makes the new one
        output, self._recording = step.run_and_record(self._skip_set)
        return output


def is_unet(model: nn.Module) -> bool:
    return all(hasattr(model, name) for name in ("down_blocks", "up_blocks"))


def deep_layers(unet: Any, layer_id: int, block_id: int) -> SkipSet:
    """Return the modules below the shallow branch, or raise `OptionError` if there is no such one.

    The branch runs `down_blocks[layer_id]` up to its layer `block_id`, and the way back up.
    """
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
    return SkipSet(tuple(sorted(skipped)), tuple(sorted(deepest)))


def _layers(unet: Any, side: str) -> dict[str, list[list[str]]]:
    """Return for each block the modules that lie between one skip connection and the next."""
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
