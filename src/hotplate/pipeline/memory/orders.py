"""The order in which a pass is expected to use a component's units, for each way into it."""

from hotplate.pipeline.gates import Gate
from hotplate.pipeline.structure import REST
from hotplate.weights.unit import Unit


class Orders:
    def __init__(self, units: dict[str, Unit], unit_of: dict[str, Unit]) -> None:
        self._units, self._unit_of = units, unit_of
        self._learned: dict[tuple[str, str], list[Unit]] = {}

    def of(self, gate: Gate) -> list[Unit]:
        if (order := self._learned.get(_entry(gate))) is not None:
            return order
        if own := self._unit_of.get(gate.name):
            return [own]
        prefix = f"{gate.name}.".lstrip(".")
        return [u for n, u in self._units.items() if n != REST and f"{n}.".startswith(prefix)]

    def learn(self, gate: Gate, used: list[Unit]) -> None:
        """A pass that skips blocks, as a step cache does, leaves the fuller order standing."""
        known = self._learned.get(_entry(gate))
        if known is None or not set(used) <= {*known, self._units[REST]}:
            merged = dict.fromkeys([*used, *(known or ())])
            self._learned[_entry(gate)] = [unit for unit in merged if unit.name != REST]


def _entry(gate: Gate) -> tuple[str, str]:
    return gate.name, "forward" if gate.method == "__call__" else gate.method
