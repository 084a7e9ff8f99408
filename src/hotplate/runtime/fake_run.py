"""A pass on fake tensors. It tells which blocks a call will use, and how much memory.

It runs on a replica, so no hook fires, nothing is computed and no randomness is drawn. Code whose
effects could not be undone is left out. It is only a prediction: what it gets wrong costs time.
"""

import contextlib
import functools
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hotplate.hf import conventions
from hotplate.programs.arguments import Uncompilable, are_plain
from hotplate.programs.block import BlockRunner
from hotplate.programs.call import BlockCall
from hotplate.programs.program_cache import Request
from hotplate.programs.replica import pretending, replicate
from hotplate.programs.state import State
from hotplate.runtime.blocks.blocks import Block
from hotplate.runtime.hooks import Gate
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
    calls: dict[tuple[BlockRunner, Any], BlockCall] = field(default_factory=dict)
    order: dict[WeightGroup, None] = field(default_factory=dict)
    peak_bytes: int = 0
    is_complete: bool = False
    output: Any = None


def rehearse(gate: Gate, args: Any, kwargs: Any) -> FakeRun:
    component, result = gate.component, FakeRun()
    kwargs = {name: value for name, value in kwargs.items() if name != skips.KEYWORD}
    if is_observed() or not are_plain((args, kwargs)):  # they could be left holding fake tensors
        return result
    # The mode is entered only for random numbers. Other operations without a fake input stay real,
    # so masks can be read, and a table that the model caches for later calls holds real numbers.
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    device, layout = component.device, component.executor.layout

    groups = component.groups.values()
    payloads = {
        id(s): p for group in groups for s, p in zip(group.sources, group.stand_ins(), strict=True)
    }

    def fake(tensor: torch.Tensor, stride: Any = None) -> torch.Tensor:
        with mode:
            shape, stride = tensor.shape, stride or tensor.stride()
            return torch.empty_strided(shape, stride, dtype=tensor.dtype, device=device)

    def fake_weight(tensor: torch.Tensor) -> torch.Tensor:
        leaves: list[torch.Tensor] = []
        wrapper = flatten(payloads.get(id(tensor), tensor), leaves)
        places, _ = lay_out(leaves)
        return rebuild(wrapper, (fake(t, layout.stride(p)) for t, p in zip(leaves, places)))  # noqa: B905

    def fake_argument(tensor: torch.Tensor | torch.Generator) -> Any:
        if isinstance(tensor, torch.Generator):
            return tensor.clone_state()
        is_activation = tensor.is_floating_point() and tensor.ndim > 1
        return fake(tensor) if is_activation else tensor.to(device, copy=True)

    # Tables such as rotary embeddings are cached for each module, and a twin would add another.
    twins = {module: module for module in gate.module.modules() if _is_a_function(module)}
    with pretending(), torch.inference_mode(False), torch.no_grad():
        twin = replicate(gate.module, fake_weight, twins, conventions.captures_outputs)
        state = State(twin)
        if state.obstacle() or state.opaque_attribute():
            return result
        checkpoint = state.watch.checkpoint()
        for name, module in component.structure.modules.items():
            group, block = component.group_of.get(name), component.blocks.get(name)
            if twins.get(module, module) is not module and (group or block):
                vars(twins[module])[CALL_SLOT] = functools.partial(
                    _record, result, twins[module], group, block
                )
        run = twin if gate.method in ("__call__", "forward") else getattr(twin, gate.method)
        meter = _Meter(mode, convolutions_copy=device.type == "cuda")
        try:
            with (
                contextlib.suppress(Exception),
                dispatching(meter),
                warnings.catch_warnings(action="ignore"),
            ):
                kinds = (torch.Tensor, torch.Generator)
                args, kwargs = tree_map_only(kinds, fake_argument, (args, kwargs))
                result.output = run(*args, **kwargs)
                result.is_complete = True
        finally:
            checkpoint.restore()
    result.peak_bytes = meter.peak
    return result


def requests_of(rehearsal: FakeRun, gate: Gate, args: Any, kwargs: Any) -> list[Request]:
    """The programs that a rehearsed pass needs, with padding masks and without."""
    others = (rehearse(gate, args, each) for each in conventions.other_paddings(kwargs))
    requests = []
    for (runner, _), call in (item for each in (rehearsal, *others) for item in each.calls.items()):
        with contextlib.suppress(Uncompilable):
            requests.append(Request(runner.block, runner.state(conventions.is_inert), call))
    return requests


def _is_a_function(module: nn.Module) -> bool:
    attributes = vars(module)
    own = (attributes.get(name) for name in (CHILDREN, *WEIGHTS, *FORWARD_HOOKS, "forward"))
    return not any(own) and CALL_SLOT not in attributes


def _record(
    result: FakeRun,
    twin: nn.Module,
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
            for runner, key, call in block.rehearse(twin, args, kwargs):
                result.calls[runner, key] = call
    return call_with_hooks(twin, *args, **kwargs)


class _Meter(TorchDispatchMode):
    """Follows the bytes of the tensors that are alive."""

    supports_higher_order_operators = True  # torchao's int8 product is one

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
