"""Predicting the order in which a forward uses a model's weight groups.

Prefetching follows this order. A wrong prediction costs a copy and no more.
"""

from hotplate.runtime.invocation import Invocation
from hotplate.runtime.partition import REST
from hotplate.weights.group import WeightGroup


class ExecutionOrder:
    """An order for each way into a model: that of its structure, until a forward shows another."""

    def __init__(self, groups: dict[str, WeightGroup], group_of: dict[str, WeightGroup]) -> None:
        self._groups, self._group_of = groups, group_of
        self._learned: dict[tuple[str, str], list[WeightGroup]] = {}

    def of(self, invocation: Invocation) -> list[WeightGroup]:
        """Return the groups that `invocation` is expected to use, without the rest."""
        if (order := self._learned.get(_key(invocation))) is not None:
            return order
        if own := self._group_of.get(invocation.name):
            return [own]
        prefix = f"{invocation.name}.".lstrip(".")
        return [
            group
            for name, group in self._groups.items()
            if name != REST and f"{name}.".startswith(prefix)
        ]

    def learn(self, invocation: Invocation, used: list[WeightGroup]) -> None:
        """Note what a forward has used. One that skips blocks leaves the fuller order standing."""
        known = self._learned.get(_key(invocation))
        if known is None or not set(used) <= {*known, self._groups[REST]}:
            merged = dict.fromkeys([*used, *(known or ())])
            self._learned[_key(invocation)] = [group for group in merged if group.name != REST]


def _key(invocation: Invocation) -> tuple[str, str]:
    return invocation.name, "forward" if invocation.method == "__call__" else invocation.method
