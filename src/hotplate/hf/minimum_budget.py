"""When one component runs short, the error names a budget that the whole pipeline call fits in."""

import contextlib
from typing import Any

from hotplate.errors import BudgetError
from hotplate.hf.dry_run import dry_run
from hotplate.hf.pipeline_state import PipelineState
from hotplate.residency.manager import manager_for


def of_whole_call(holder: PipelineState, needed: int, args: Any, kwargs: Any) -> BudgetError:
    manager, needs = manager_for(holder.device), [needed]
    if manager.device.is_host:  # where only weights count
        with manager.lock:
            needs += [component.least_bytes() for component in holder.adopt().values()]
        return manager.budget_error(max(needs))
    # Blank outputs can upset a pipeline. What was found until then stands.
    with contextlib.suppress(Exception), holder.calling() as (call, _):
        try:
            call.needs = needs
            dry_run(holder.pipe, args, kwargs)
        finally:
            call.needs = None
    needed = max(needs)
    return manager.budget_error(needed + needed // 50)  # blank tensors are not quite the real ones
