"""Figures, the targets that judge them, and their tables."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hotplate.sizes import format_bytes

# A figure's name ends in its unit: `_s`, `_bytes`, `_db` or `_ratio`. Any other is a plain number.
Figures = dict[str, Any]


@dataclass
class Row:
    contender: str
    memory: int | None = None
    figures: Figures = field(default_factory=dict)
    reason: str | None = None  # why figures are missing
    notes: list[str] = field(default_factory=list)
    operation: str | None = None  # where a contender has a row for each

    @property
    def label(self) -> str:
        budget = "" if self.memory is None else f" in {format_bytes(self.memory)}"
        return self.contender + budget + (f", {self.operation}" if self.operation else "")

    def add_ratio(self, name: str, figure: str, base: float | None) -> None:
        if (value := ratio(self.figures.get(figure), base)) is not None:
            self.figures[name] = value


@dataclass
class Target:
    """Met when `value` is at most `limit`, or `at_least` it. Without a value, not judged."""

    name: str
    value: float | None
    limit: float
    at_least: bool = False
    met: bool | None = field(init=False)

    def __post_init__(self) -> None:
        self.met = None
        if self.value is not None:
            self.met = self.value >= self.limit if self.at_least else self.value <= self.limit


def ratio(value: float | None, base: float | None) -> float | None:
    return None if value is None or not base else value / base


def best(
    rows: Sequence[Row], figure: str, *contenders: str, memory: int | None = None
) -> float | None:
    """The lowest `figure` that any of `contenders` reached under the budget `memory`."""
    rows = [row for row in rows if row.contender in contenders and row.memory == memory]
    return min((row.figures[figure] for row in rows if figure in row.figures), default=None)


def render(title: str, rows: Sequence[Row], targets: Sequence[Target]) -> str:
    # The fullest row sets the order of the columns.
    fullest_first = sorted(rows, key=lambda row: -len(row.figures))
    names = list(dict.fromkeys(name for row in fullest_first for name in row.figures))
    grid = [[title, *map(_heading, names)]]
    grid += [[row.label, *(_cell(name, row.figures.get(name)) for name in names)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]

    def line(cells: list[str]) -> str:
        return "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])])

    lines = [line(grid[0])]
    for row, cells in zip(rows, grid[1:], strict=True):
        remarks = [f"({remark})" for remark in (row.reason, *row.notes) if remark]
        lines.append("  ".join([line(cells if row.figures else cells[:1]), *remarks]))
    for target in targets:
        verdict = {True: "met", False: "MISSED", None: "not measured"}[target.met]
        value = "" if target.value is None else f" = {target.value:.3g}"
        side = "at least" if target.at_least else "at most"
        lines.append(f"  {verdict:<12}  {target.name}{value}, {side} {target.limit:g}")
    return "\n".join(lines)


def _heading(name: str) -> str:
    return re.sub("_(s|bytes|db|ratio)$", "", name).replace("_", " ")


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if name.endswith("_s"):
        return f"{value:.2f} s" if value >= 1 else f"{1e3 * value:.1f} ms"
    if name.endswith("_db"):
        return f"{value:.1f} dB"
    if name.endswith("_bytes"):
        return format_bytes(value) if value >= 0 else f"-{format_bytes(-value)}"
    return f"{value:.2f}x" if name.endswith("_ratio") else f"{value:.2g}"
