"""Running a forward on fake tensors, to learn which programs and how much memory it needs.

It runs on a shadow module, so no hook fires, nothing is computed and no random number is drawn.
Code whose effects could not be undone is left out. It is a prediction: a mistake only costs time.
"""

import contextlib
import functools
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hotplate.programs.arguments import are_plain
from hotplate.programs.block import BlockRunner
from hotplate.programs.call import BlockCall
from hotplate.programs.failures import Uncompilable
from hotplate.programs.shadow import fake_mode_lock, shadow_of
from hotplate.programs.state import State
from hotplate.runtime.blocks.block import Block
from hotplate.runtime.invocation import Invocation
from hotplate.runtime.state import PreparedModel, Resources
from hotplate.step_cache import skips
from hotplate.torch_private import (
    CALL_SLOT,
    CHILDREN,
    FORWARD_HOOKS,
    WEIGHTS,
    FakeTensor,
    FakeTensorMode,
    TorchDispatchMode,
    call_with_hooks,
    dispatching,
    is_observed,
    tree_leaves,
    tree_map_only,
)
from hotplate.weights.flatten import flatten, rebuild
from hotplate.weights.group import WeightGroup
from hotplate.weights.layout import lay_out


@dataclass
class FakeRun:
    """What a forward on fake tensors has shown, as far as it got."""

    calls: dict[tuple[BlockRunner, Any], BlockCall] = field(default_factory=dict)
    order: dict[WeightGroup, None] = field(default_factory=dict)
    peak_bytes: int = 0
    is_complete: bool = False
    output: Any = None


def fake_run(invocation: Invocation, prepared: PreparedModel, resources: Resources) -> FakeRun:
    """Run `invocation` in full on fake tensors. A failure only leaves the result incomplete."""
    result, module = FakeRun(), invocation.module
    kwargs = {name: value for name, value in invocation.kwargs.items() if name != skips.KEYWORD}
    given = invocation.args, kwargs
    if is_observed() or not are_plain(given):  # they could be left holding fake tensors
        return result
    fakes = _Fakes(prepared, resources)
    # Tables such as rotary embeddings are cached for each module, and a shadow would add another.
    shadows = {each: each for each in module.modules() if _is_a_function(each)}
    with fake_mode_lock(), torch.inference_mode(False), torch.no_grad():
        shadow = shadow_of(module, fakes.weight, shadows, resources.library.captures_outputs)
        state = State(shadow)
        if state.obstacle() or state.opaque_attribute():
            return result
        snapshot = state.watch.snapshot()
        for name, each in prepared.structure.modules.items():
            group, block = prepared.group_of.get(name), prepared.blocks.get(name)
            if shadows.get(each, each) is not each and (group or block):
                record = functools.partial(_record, result, shadows[each], group, block)
                vars(shadows[each])[CALL_SLOT] = record
        is_forward = invocation.method in ("__call__", "forward")
        run = shadow if is_forward else getattr(shadow, invocation.method)
        meter = _MemoryMeter(fakes.mode, resources.backend.convolutions_copy)
        try:
            with (
                contextlib.suppress(Exception),
                dispatching(meter),
                warnings.catch_warnings(action="ignore"),
            ):
                args, kwargs = tree_map_only((torch.Tensor, torch.Generator), fakes.argument, given)
                result.output = run(*args, **kwargs)
                result.is_complete = True
        finally:
            snapshot.restore()
    result.peak_bytes = meter.peak
    return result


class _Fakes:
    """Makes the fake tensors that stand for a model's device weights and for its arguments."""

    def __init__(self, prepared: PreparedModel, resources: Resources) -> None:
        # The mode is entered only for random numbers. Other operations without a fake input stay
        # real, so masks can be read, and a table that the model caches holds real numbers.
        self.mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._device, self._layout = resources.device, resources.executor.layout
        self._stand_ins = {
            id(source): stand_in
            for group in prepared.groups.values()
            for source, stand_in in zip(group.sources, group.stand_ins(), strict=True)
        }

    def weight(self, tensor: torch.Tensor) -> torch.Tensor:
        leaves: list[torch.Tensor] = []
        wrapper = flatten(self._stand_ins.get(id(tensor), tensor), leaves)
        strides = map(self._layout.stride, lay_out(leaves)[0])
        return rebuild(wrapper, map(self._like, leaves, strides))

    def argument(self, value: torch.Tensor | torch.Generator) -> Any:
        if isinstance(value, torch.Generator):
            return value.clone_state()
        is_activation = value.is_floating_point() and value.ndim > 1
        return self._like(value) if is_activation else value.to(self._device, copy=True)

    def _like(self, tensor: torch.Tensor, stride: Any = None) -> torch.Tensor:
        with self.mode:
            shape, stride = tensor.shape, stride or tensor.stride()
            return torch.empty_strided(shape, stride, dtype=tensor.dtype, device=self._device)


def _is_a_function(module: nn.Module) -> bool:
    """Whether `module` has no weight, child, hook or patch."""
    attributes = vars(module)
    own = (attributes.get(name) for name in (CHILDREN, *WEIGHTS, *FORWARD_HOOKS, "forward"))
    return not any(own) and CALL_SLOT not in attributes


def _record(
    result: FakeRun,
    shadow: nn.Module,
    group: WeightGroup | None,
    block: Block | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if group:
        result.order[group] = None
    if block:
        with contextlib.suppress(Uncompilable):
            for runner, key, call in block.fake_calls(shadow, args, kwargs):
                result.calls[runner, key] = call
    return call_with_hooks(shadow, *args, **kwargs)


class _MemoryMeter(TorchDispatchMode):
    """Follows the bytes of the tensors that are alive."""

    supports_higher_order_operators = True  # torchao's int8 matmul is one

    def __init__(self, mode: FakeTensorMode, convolutions_copy: bool) -> None:
        super().__init__()
        self._mode = mode
        self.peak = self._live = 0
        self._convolutions_copy = convolutions_copy
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(not issubclass(kind, FakeTensor) for kind in types):
            return NotImplemented  # a quantized weight first turns into plain operations
        draws = torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())
        with self._mode if draws else contextlib.nullcontext():
            output = func(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves(output) if type(leaf) in (torch.Tensor, FakeTensor)]
        is_view = getattr(func, "is_view", False)
        for storage in () if is_view else (tensor.untyped_storage() for tensor in tensors):
            if storage not in self._storages:
                self._storages.add(storage)
                self._live += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        workspace = 0
        if self._convolutions_copy and func is torch.ops.aten.convolution.default:
            # cuDNN may transpose all three of them.
            workspace = args[0].nbytes + args[1].nbytes + output.nbytes
        self.peak = max(self.peak, self._live + workspace)
        return output

    def _free(self, nbytes: int) -> None:
        self._live -= nbytes
