"""When to hash the weights that the user holds on to, as through a `state_dict`.

Once in each call; at each step if the user's code can run in between; and at each use if it can
run inside the model.
"""

from typing import TYPE_CHECKING, Any

from hotplate.programs.code import library_code, release_of
from hotplate.runtime.calls import Call

if TYPE_CHECKING:
    from hotplate.runtime.runner import ModelRunner

_WORTH_A_NOTE = 64 << 20
_NOTE = (
    "compares weights in every call, because your code holds them or an alias, such as a "
    "state_dict(); delete that, or keep a copy instead"
)


def _held_bytes(component: "ModelRunner") -> int:
    groups = (*component.groups.values(), *component.adapters.active_groups)
    return sum(group.monitor.reachable_bytes for group in groups if group.monitor.reachable)


def are_due(component: "ModelRunner", call: Call) -> bool:
    """Whether held weights may have been written since the previous step of `call`."""
    return bool(_held_bytes(component)) and (call.has_callback or not call.is_stock())


def prepare_pass(component: "ModelRunner") -> None:
    nbytes = _held_bytes(component)
    component.notices.note("held", _NOTE if nbytes >= _WORTH_A_NOTE else "")
    component.executor.leaks_weights = component.inspector.latest().leaks_weights
    component.executor.runs_other_code = not (nbytes and component.inspector.current().is_stock)


def is_stock(pipe: Any, components: dict[str, "ModelRunner"]) -> bool:
    """Whether, callbacks aside, a call of `pipe` runs only the libraries' code."""
    parts = [part for part in pipe.components.values() if part is not None]
    attributes = (
        *vars(pipe).values(),
        *getattr(vars(pipe).get("scheduler"), "__dict__", {}).values(),
    )
    others = (value for value in attributes if id(value) not in map(id, parts))
    between_steps = (*type(pipe).__mro__, *type(vars(pipe).get("scheduler")).__mro__)
    return (
        all(release_of(type(each)) for each in (pipe, *parts))
        and not any(release_of(cls) is None or library_code(cls).patches for cls in between_steps)
        and not any(map(callable, others))  # such as a replaced `progress_bar` or `step`
        and all(each.inspector.current().is_stock for each in components.values())
    )
