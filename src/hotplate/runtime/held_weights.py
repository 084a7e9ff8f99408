"""Weights that the user's code holds on to, as through a `state_dict`, and so may write unseen.

They are hashed once in each call; at each step if the user's code can run in between; and at each
use if it can run inside the model.
"""

from collections.abc import Iterable

from hotplate.runtime.calls import CallScope
from hotplate.weights.group import WeightGroup

_WORTH_A_NOTE = 64 << 20
_NOTE = (
    "compares weights in every call, because your code holds them or an alias, such as a "
    "state_dict(); delete that, or keep a copy instead"
)


def nbytes(groups: Iterable[WeightGroup]) -> int:
    return sum(group.monitor.reachable_bytes for group in groups if group.monitor.reachable)


def may_be_written(groups: Iterable[WeightGroup], call: CallScope) -> bool:
    """Whether held weights may have been written since the previous step of `call`."""
    return bool(nbytes(groups)) and (call.has_callback or not call.is_stock())


def note(held_bytes: int) -> str:
    return _NOTE if held_bytes >= _WORTH_A_NOTE else ""
