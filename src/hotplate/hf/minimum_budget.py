"""Finding a budget that a whole pipeline call fits in, once one of its models has run short.

An error that named only that model's need would be followed by another for the next model.
"""

import contextlib
from typing import Any

from hotplate.errors import BudgetError
from hotplate.hf.dry_run import blank_output, dry_run
from hotplate.hf.pipeline_state import PipelineState
from hotplate.residency.manager import manager_for
from hotplate.runtime.activations.estimator import Estimator


def of_whole_call(state: PipelineState, needed: int, args: Any, kwargs: Any) -> BudgetError:
    """Return the error for a call in which one forward has `needed` a larger budget."""
    manager, needs = manager_for(state.device), [needed]
    if not manager.backend.counts_activations:
        with manager.lock:
            needs += [runner.min_weight_bytes() for runner in state.adopt().values()]
        return manager.budget_error(max(needs))

    def measure(estimator: Estimator) -> Any:
        budget = estimator.min_budget()
        output = blank_output(estimator.fake_run(), state.device)
        needs.append(budget)
        return output

    # Blank outputs can upset a pipeline. What was found until then stands.
    with contextlib.suppress(Exception), state.calling() as (call, _):
        dry_run(state.pipe, call, measure, args, kwargs)
    needed = max(needs)
    return manager.budget_error(needed + needed // 50)  # blank tensors are not quite the real ones
