"""Choosing the attention backend that is fastest on this device."""

import contextlib
import functools
import warnings
from typing import Any

import torch

from hotplate.programs import timing
from hotplate.programs.rewrites.attention import BACKENDS, attend
from hotplate.programs.rewrites.cuda.draft import Draft
from hotplate.programs.rewrites.patterns import calls, value

# torch's own choice is among those that are timed, and noise must not make it beat itself.
_CLEARLY_FASTER = 0.95


def choose_attention(draft: Draft) -> bool:
    fired = False
    for node in calls(draft.graph, attend):
        forms = [each and (draft.actual_shape(each), value(each).dtype) for each in node.args[:4]]
        options = tuple(node.args[4].items())
        if backend := fastest_backend(draft.inputs.device, tuple(forms), options):
            node.update_arg(5, backend)
            fired = True
    return fired


@functools.cache
def fastest_backend(device: torch.device, forms: Any, options: Any) -> str | None:
    """The backend that clearly beats torch's own choice on tensors of these forms, if any does."""
    runs: dict[str | None, Any] = {}
    # Each backend that cannot take the call warns of its reasons before torch raises.
    with contextlib.suppress(torch.OutOfMemoryError), warnings.catch_warnings(action="ignore"):
        generator = torch.Generator(device).manual_seed(0)
        query, key, values = (_random(shape, dtype, generator) for shape, dtype in forms[:3])
        mask = forms[3] and torch.ones(forms[3][0], dtype=forms[3][1], device=device)
        for backend in (*BACKENDS, None):
            run = functools.partial(attend, query, key, values, mask, dict(options), backend)
            with contextlib.suppress(RuntimeError):
                run()
                runs[backend] = run
        if None in runs and len(runs) > 1:
            seconds = dict(zip(runs, timing.seconds(list(runs.values()), device), strict=True))
            best = min(seconds, key=seconds.__getitem__)
            return best if seconds[best] < _CLEARLY_FASTER * seconds[None] else None
    return None


def _random(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """With the heads of a token side by side, as they come from a product."""
    if len(shape) != 4:
        return torch.randn(shape, dtype=dtype, device=generator.device, generator=generator)
    batch, heads, tokens, size = shape
    return (
        _random((batch, tokens * heads, size), dtype, generator)
        .unflatten(1, (tokens, heads))
        .transpose(1, 2)
    )
