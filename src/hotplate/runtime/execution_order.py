"""The order in which a pass is expected to use a component's units, for each way into it."""

from hotplate.runtime.hooks import Gate
from hotplate.runtime.partition import REST
from hotplate.weights.group import WeightGroup


class Orders:
    def __init__(self, groups: dict[str, WeightGroup], group_of: dict[str, WeightGroup]) -> None:
        self._groups, self._group_of = groups, group_of
        self._learned: dict[tuple[str, str], list[WeightGroup]] = {}

    def of(self, gate: Gate) -> list[WeightGroup]:
        if (order := self._learned.get(_entry(gate))) is not None:
            return order
        if own := self._group_of.get(gate.name):
            return [own]
        prefix = f"{gate.name}.".lstrip(".")
        return [u for n, u in self._groups.items() if n != REST and f"{n}.".startswith(prefix)]

    def learn(self, gate: Gate, used: list[WeightGroup]) -> None:
        """A pass that skips blocks, as a step cache does, leaves the fuller order standing."""
        known = self._learned.get(_entry(gate))
        if known is None or not set(used) <= {*known, self._groups[REST]}:
            merged = dict.fromkeys([*used, *(known or ())])
            self._learned[_entry(gate)] = [group for group in merged if group.name != REST]


def _entry(gate: Gate) -> tuple[str, str]:
    return gate.name, "forward" if gate.method == "__call__" else gate.method
