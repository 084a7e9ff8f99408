"""The JSON file and the plot that `calibrate` and `generate` write on request."""

import argparse
import dataclasses
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hotplate.cli import output
from hotplate.errors import OptionError
from hotplate.plot import plot
from hotplate.reports import Calibration

_JSON, _PLOT = "--calibration-json", "--calibration-plot"


@dataclass(frozen=True)
class CalibrationOutput:
    paths: dict[str, Path]  # by flag

    @classmethod
    def checked(cls, args: argparse.Namespace, *others: Path) -> Self:
        """`others` are the files that the command writes besides."""
        paths: dict[str, Path] = {}
        for flag, given, example in (
            (_JSON, args.calibration_json, "a.json"),
            (_PLOT, args.calibration_plot, "a.html"),
        ):
            if given is not None:
                path = output.writable_path(given, flag, example)
                if path.resolve() in {taken.resolve() for taken in (*others, *paths.values())}:
                    raise OptionError(f"{path} would be written twice; choose another {flag}")
                paths[flag] = path
        return cls(paths)

    def write(self, calibrations: Mapping[str, Calibration]) -> None:
        for flag, path in self.paths.items():
            render = plot if flag == _PLOT else _as_json
            output.write_text(render(calibrations), path, flag)
            print(f"wrote {path}")


def _as_json(calibrations: Mapping[str, Calibration]) -> str:
    content = {
        name: {"summary": str(each), "saved_bytes": each.saved_bytes, **dataclasses.asdict(each)}
        for name, each in calibrations.items()
    }
    # A threshold or an error can be infinite, which only Python's dialect of JSON can say.
    strict = json.loads(json.dumps(content), parse_constant=lambda name: None)
    return json.dumps(strict, indent=2) + "\n"
