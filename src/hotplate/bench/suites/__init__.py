"""Runs the chosen suites, prints their tables, and keeps the JSON file up to date.

A suite is a module here that `settings.SUITES` lists. Its `measure(job)` runs in a worker and
yields figures, its `run(runner)` starts the jobs and yields rows, and its `targets(rows, settings)`
judges them.
"""

import dataclasses
import importlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hotplate.bench.results import Row, render
from hotplate.bench.runner import Runner
from hotplate.bench.settings import Settings


def run_suites(
    names: Sequence[str], settings: Settings, folder: Path, json_file: Path | None
) -> list[Row]:
    runner = Runner(settings, folder)
    hardware = runner.facts["hardware"]
    print(
        f"{settings.model}, {settings.dtype_name}, {settings.weights} "
        f"weights, on {hardware['device']} ({hardware['threads']} threads, "
        f"link {hardware['link_bytes_per_s'] / 1e9:.1f} GB/s), "
        f"torch {runner.facts['versions']['torch']}"
    )
    results: dict[str, Any] = {"complete": False, "settings": settings, **runner.facts}
    results["suites"] = {}

    def save() -> None:
        if json_file is not None:
            json_file.write_text(json.dumps(results, indent=2, default=_plain) + "\n")

    save()
    for name in names:
        suite = importlib.import_module(f"{__name__}.{name}")
        table: dict[str, Any] = {"rows": [], "targets": []}
        results["suites"][name] = table
        try:
            for row in suite.run(runner):
                table["rows"].append(row)
                table["targets"] = list(suite.targets(table["rows"], settings))
                save()
        finally:  # an interrupted suite still shows what it has
            print(f"\n{render(name, **table)}", flush=True)
    results["complete"] = True
    save()
    return [row for table in results["suites"].values() for row in table["rows"]]


def _plain(value: object) -> object:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)
