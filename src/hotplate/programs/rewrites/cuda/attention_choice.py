"""Gives each attention in a graph the registered kernel that is fastest on this device."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from hotplate.programs import timing
from hotplate.programs.attention import KERNELS, AttentionCall
from hotplate.programs.rewrites.attention import attend
from hotplate.programs.rewrites.cuda.draft import Draft
from hotplate.programs.rewrites.patterns import calls, value

# torch's own choice is among those that are timed, and noise must not make it beat itself.
_CLEARLY_FASTER = 0.95


def choose_attention(draft: Draft) -> bool:
    """Name a kernel in each `attend` node where one beats torch's choice. Say if any did."""
    fired = False
    for node in calls(draft.graph, attend):
        if kernel := fastest_kernel(_describe(draft, *node.args[:5])):
            node.update_arg(5, kernel)
            fired = True
    return fired


def _describe(
    draft: Draft, query: Any, key: Any, values: Any, mask: Any, options: Any
) -> AttentionCall:
    return AttentionCall(
        device=draft.inputs.device,
        dtype=value(query).dtype,
        query_shape=draft.actual_shape(query),
        key_shape=draft.actual_shape(key),
        value_shape=draft.actual_shape(values),
        mask_shape=mask and draft.actual_shape(mask),
        mask_dtype=mask and value(mask).dtype,
        **options,
    )


@functools.cache
def fastest_kernel(call: AttentionCall) -> str | None:
    """Return the name of the kernel that clearly beats torch's own choice, if any does."""
    # Each of torch's backends that cannot take the call warns of its reasons before it raises.
    with contextlib.suppress(torch.OutOfMemoryError), warnings.catch_warnings(action="ignore"):
        runs = _working_runs(call)
        if None in runs and len(runs) > 1:
            seconds = dict(zip(runs, timing.seconds(list(runs.values()), call.device), strict=True))
            best = min(seconds, key=seconds.__getitem__)
            return best if seconds[best] < _CLEARLY_FASTER * seconds[None] else None
    return None


def _working_runs(call: AttentionCall) -> dict[str | None, Callable[[], torch.Tensor]]:
    """Return a run on random tensors for each kernel that takes `call`. None is torch's choice."""
    generator = torch.Generator(call.device).manual_seed(0)
    shapes = call.query_shape, call.key_shape, call.value_shape
    query, key, values = (_random(shape, call.dtype, generator) for shape in shapes)
    mask = None
    if call.mask_shape is not None:
        mask = torch.ones(call.mask_shape, dtype=call.mask_dtype, device=call.device)
    options = {"is_causal": call.is_causal, "enable_gqa": call.enable_gqa, "scale": call.scale}
    runs: dict[str | None, Callable[[], torch.Tensor]] = {}
    for name in (*(name for name, kernel in KERNELS.items() if kernel.supports(call)), None):
        run = functools.partial(attend, query, key, values, mask, options, name)
        with contextlib.suppress(RuntimeError):
            run()
            runs[name] = run
    return runs


def _random(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Return a tensor with the heads of a token side by side, as they come from a matmul."""
    if len(shape) != 4:
        return torch.randn(shape, dtype=dtype, device=generator.device, generator=generator)
    batch, heads, tokens, size = shape
    return (
        _random((batch, tokens * heads, size), dtype, generator)
        .unflatten(1, (tokens, heads))
        .transpose(1, 2)
    )
