"""The rows that a run measures, as printed tables and as JSON."""

import dataclasses
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hotplate.bench.settings import Settings
from hotplate.sizes import format_bytes

# A figure's name ends in its unit: `_s`, `_bytes`, `_db` or `_ratio`. Any other is a plain number.
Figures = dict[str, Any]


@dataclass
class Row:
    """One line of a table: a contender's figures, or the reason why it has none."""

    contender: str
    memory: int | None = None
    figures: Figures = field(default_factory=dict)
    reason: str | None = None
    skipped: bool = False  # it does not apply to this model or machine, which is no failure
    notes: list[str] = field(default_factory=list)
    case: str | None = None  # tells several rows of one contender apart
    output: Any = None  # the array that the job saved, to compare with other rows'

    @property
    def label(self) -> str:
        budget = "" if self.memory is None else f" in {format_bytes(self.memory)}"
        return self.contender + budget + (f", {self.case}" if self.case else "")

    def extend(self, other: "Row") -> None:
        """Add what another job of the same contender has measured."""
        self.figures |= other.figures
        self.notes += other.notes
        self.reason = self.reason or other.reason

    def add_ratio(self, name: str, figure: str, base: float | None) -> None:
        """Add `figure / base` as `name`, if both were measured."""
        if (value := ratio(self.figures.get(figure), base)) is not None:
            self.figures[name] = value

    def compare(self, reference: "Row | None", metric: Callable[[Any, Any], Figures]) -> None:
        """Add the figures of `metric(output, reference's output)`, if both rows have an output."""
        if reference is None or reference is self:
            return
        if self.output is not None and reference.output is not None:
            self.figures |= metric(self.output, reference.output)


def ratio(value: float | None, base: float | None) -> float | None:
    return None if value is None or not base else value / base


class Results:
    """The tables of a run. The JSON file is rewritten after every row, so a crash loses none."""

    def __init__(self, settings: Settings, facts: Figures, json_file: Path | None) -> None:
        self.settings, self.facts, self._json_file = settings, facts, json_file
        self.tables: dict[str, list[Row]] = {}

    def add(self, suite: str, row: Row) -> None:
        self.tables.setdefault(suite, []).append(row)
        self.save()

    @property
    def has_failed(self) -> bool:
        """Whether one of hotplate's rows failed. A peer that cannot run is a result."""
        rows = (row for table in self.tables.values() for row in table)
        return any(r.contender.startswith("hotplate") and r.reason and not r.skipped for r in rows)

    def heading(self) -> str:
        """Say what was measured and on what, so that a pasted table stands alone."""
        settings, hardware = self.settings, self.facts["hardware"]
        model = [settings.model, settings.dtype_name, f"{settings.weights} weights"]
        if scheduler := self.facts["denoiser"]["scheduler"]:
            model.append(f"{settings.steps} steps of {scheduler}")
        return (
            f"{', '.join(model)}, on {hardware['device']} ({hardware['threads']} threads, "
            f"link {hardware['link_bytes_per_s'] / 1e9:.1f} GB/s), "
            f"torch {self.facts['versions']['torch']}"
        )

    def as_text(self, suite: str) -> str:
        return render(suite, self.tables.get(suite, []))

    def as_json(self, suite: str) -> dict[str, Any]:
        rows = (vars(row).items() for row in self.tables[suite])
        return {"rows": [{name: v for name, v in row if name != "output"} for row in rows]}

    def save(self, complete: bool = False) -> None:
        if self._json_file is not None:
            content = {"complete": complete, "settings": self.settings, **self.facts}
            content["suites"] = {suite: self.as_json(suite) for suite in self.tables}
            self._json_file.write_text(json.dumps(content, indent=2, default=_jsonable) + "\n")


def _jsonable(value: object) -> object:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)


def render(title: str, rows: Sequence[Row]) -> str:
    """Lay the rows out as a table, with each row's reason and notes after its figures."""
    # The fullest row sets the order of the columns.
    fullest_first = sorted(rows, key=lambda row: -len(row.figures))
    names = list(dict.fromkeys(name for row in fullest_first for name in row.figures))
    grid = [[title, *map(_column_name, names)]]
    grid += [[row.label, *(_cell(name, row.figures.get(name)) for name in names)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]

    def line(cells: list[str]) -> str:
        return "  ".join([cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])])

    lines = [line(grid[0])]
    for row, cells in zip(rows, grid[1:], strict=True):
        remarks = [f"({remark})" for remark in (row.reason, *row.notes) if remark]
        lines.append("  ".join([line(cells if row.figures else cells[:1]), *remarks]))
    return "\n".join(lines)


def _column_name(name: str) -> str:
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
    if name.endswith("_ratio"):
        return f"{value:.2f}x"
    return str(value) if isinstance(value, int) else f"{value:.2g}"
