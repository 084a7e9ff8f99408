"""When one component runs short, the error names a budget that the whole pipeline call fits in."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch

from hotplate.errors import BudgetError
from hotplate.pipeline.calls import Call
from hotplate.pipeline.holder import Holder
from hotplate.residency.manager import manager_for


def of_whole_call(
    holder: Holder, needed: int, plain: Callable[..., Any], args: Any, kwargs: Any
) -> BudgetError:
    manager, needs = manager_for(holder.device), [needed]
    if manager.device.is_host:  # where only weights count
        with manager.lock:
            needs += [component.least_bytes() for component in holder.adopt().values()]
        return manager.budget_error(max(needs))
    # Blank outputs can upset a pipeline. What was found until then stands.
    with contextlib.suppress(Exception), holder.calling() as (call, _):
        _dry_run(call, needs, plain, args, kwargs)
    needed = max(needs)
    return manager.budget_error(needed + needed // 50)  # blank tensors are not quite the real ones


def _dry_run(
    call: Call, needs: list[int], plain: Callable[..., Any], args: Any, kwargs: Any
) -> None:
    given = inspect.signature(plain).bind(*args, **kwargs)
    for name in [name for name in given.arguments if name.startswith(("callback", "generator"))]:
        del given.arguments[name]
    if "generator" in given.signature.parameters:  # or it would draw from the global one
        given.arguments["generator"] = torch.Generator()
    if not {"timesteps", "sigmas", "strength"} & given.arguments.keys():
        given.arguments["num_inference_steps"] = 4  # enough to fill a scheduler's history
    try:
        call.needs = needs
        plain(*given.args, **given.kwargs)
    finally:
        call.needs = None
