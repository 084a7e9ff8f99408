"""`python -m benchmarks.chart`: draw the README's chart from the JSON files of `speed` runs."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from hotplate.bench.settings import NCNN, OPENVINO, TORCH_COMPILE
from hotplate.errors import HotplateError

# Each bar shows the best of its rows.
_TOOLS = {
    "hotplate": ("hotplate",),
    "ncnn": NCNN,
    "OpenVINO": OPENVINO,
    "torch.compile": TORCH_COMPILE,
    "plain diffusers": ("plain",),
}
_MODELS = {
    "stabilityai/sd-vae-ft-mse": "SD VAE decode",
    "google/ddpm-cifar10-32": "DDPM step",
    "sd15": "SD 1.5 UNet step",
    "sdxl": "SDXL UNet step",
    "flux": "FLUX step",
    "vae": "SDXL VAE decode",
}
_TIMES = "\N{MULTIPLICATION SIGN}"

_COLUMNS, _MARGIN, _PANEL_WIDTH = 2, 20, 380
_NAME_WIDTH, _LONGEST_BAR, _BAR_HEIGHT, _LINE = 112, 196, 16, 23
# The chart has a ground of its own, since a page's theme need not be the system's.
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2328 }
.ground { fill: #fff; stroke: #d1d9e0 } .peer { fill: #8c959f } .ours { fill: #d9480f }
.bold { font-weight: 600 } .small { font-size: 11px; fill: #59636e }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc } .small { fill: #9198a1 }
  .ground { fill: #0d1117; stroke: #3d444d } .peer { fill: #656c76 } .ours { fill: #ff8b4d }
}
"""


@dataclass(frozen=True)
class Bar:
    tool: str
    length: float  # in any unit that a panel's bars share
    label: str


@dataclass(frozen=True)
class Panel:
    title: str
    bars: list[Bar]

    def __str__(self) -> str:
        return f"{self.title}: {', '.join(f'{bar.tool} {bar.label}' for bar in self.bars)}."


def step_panel(run: dict[str, Any]) -> Panel:
    """hotplate's time, and the others' ratios to it, which were measured in turns."""
    ours = _time(_best(run, "step_s")["hotplate"])
    bars = [
        Bar(tool, ratio, ours if tool == "hotplate" else f"{ratio:.2f}{_TIMES}")
        for tool, ratio in _best(run, "step_to_hotplate_ratio").items()
    ]
    return Panel(_title(run), bars)


def first_step_panel(run: dict[str, Any]) -> Panel:
    bars = [Bar(tool, time, _time(time)) for tool, time in _best(run, "first_step_s").items()]
    return Panel(f"{_title(run)}, first of a new process", bars)


def _best(run: dict[str, Any], figure: str) -> dict[str, float]:
    """Each tool's lowest `figure`. A row that failed does not count."""
    rows = run["suites"].get("speed", {}).get("rows", [])
    values = {r["contender"]: r["figures"].get(figure) for r in rows if r["reason"] is None}
    found = {tool: list(filter(None, map(values.get, names))) for tool, names in _TOOLS.items()}
    if not found["hotplate"]:
        raise HotplateError(
            f"the run of {run['settings']['model']} has no {figure} of hotplate; "
            "run the speed suite with that row, on warm caches"
        )
    return {tool: min(each) for tool, each in found.items() if each}


def _title(run: dict[str, Any]) -> str:
    settings, batch = run["settings"], run["denoiser"]["batch"]
    parts = [_MODELS.get(settings["model"], Path(settings["model"]).name)]
    if settings["depth"]:
        parts.append(f"depth {settings['depth']}")
    if settings["height"] and settings["width"]:
        parts.append(f"{settings['width']}{_TIMES}{settings['height']}")
    return ", ".join(parts + ([f"batch {batch}"] if batch > 1 else []))


def _time(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1e3 * seconds:.0f} ms"


def caption(runs: Sequence[dict[str, Any]]) -> str:
    """Say how to read the bars, and what they were measured on."""
    machines = {
        f"{run['settings']['dtype'].removeprefix('torch.')} on {run['hardware']['device']}, "
        f"{run['hardware']['threads']} threads"
        for run in runs
    }
    if len(machines) > 1:
        raise HotplateError(f"the runs differ ({'; '.join(sorted(machines))}); draw them apart")
    return f"Shorter is better. Ratios are to hotplate's time. {machines.pop()}."


def draw(panels: Sequence[Panel], caption: str) -> str:
    """Return the SVG, with the panels in two columns."""
    parts, top = list[str](), _MARGIN
    for start in range(0, len(panels), _COLUMNS):
        side_by_side = panels[start : start + _COLUMNS]
        for column, panel in enumerate(side_by_side):
            parts += _draw_panel(panel, _MARGIN + column * _PANEL_WIDTH, top)
        top += (1 + max(len(panel.bars) for panel in side_by_side)) * _LINE + _MARGIN
    width, height = _MARGIN + _COLUMNS * _PANEL_WIDTH, top + _LINE
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" role="img">',
        f"<title>{escape(' '.join(map(str, panels)))}</title>",
        f"<style>{_STYLE}</style>",
        f'<rect class="ground" x=".5" y=".5" width="{width - 1}" height="{height - 1}" rx="6"/>',
        *parts,
        _text(_MARGIN, top + 6, caption, "small"),
        "</svg>",
    ]
    return "\n".join(lines) + "\n"


def _draw_panel(panel: Panel, left: int, top: int) -> Iterator[str]:
    baseline, start = _BAR_HEIGHT - 3, left + _NAME_WIDTH
    scale = _LONGEST_BAR / max(bar.length for bar in panel.bars)
    yield _text(left, top + baseline, panel.title, "bold")
    for line, bar in enumerate(panel.bars, start=1):
        y, length = top + line * _LINE, max(1, scale * bar.length)
        colour, weight = ("ours", "bold") if bar.tool == "hotplate" else ("peer", "")
        yield _text(left, y + baseline, bar.tool, weight)
        size = f'width="{length:.1f}" height="{_BAR_HEIGHT}"'
        yield f'<rect class="{colour}" x="{start}" y="{y}" {size} rx="2"/>'
        yield _text(start + length + 6, y + baseline, bar.label, weight)


def _text(x: float, y: float, words: str, style: str) -> str:
    return f'<text class="{style}" x="{x:.0f}" y="{y:.0f}">{escape(words)}</text>'


def _read(file: str) -> dict[str, Any]:
    try:
        run = json.loads(Path(file).read_text())
    except (OSError, ValueError) as error:
        raise HotplateError(
            f"cannot read {file}: {error}; give a file that --json wrote"
        ) from error
    if not (isinstance(run, dict) and run.get("complete")):
        raise HotplateError(f"{file} holds no finished run; give a file that --json wrote")
    return run


def main(argv: Sequence[str] | None = None) -> int:
    """Write the chart, and print its words, which are the image's alt text."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    add = parser.add_argument
    add("steps", nargs="+", metavar="JSON", help="a panel of steps for each")
    add("--first-step", nargs="+", default=[], metavar="JSON", help="and one of first steps")
    add("--output", type=Path, default=Path("docs/speed.svg"), help="default: %(default)s")
    args = parser.parse_args(argv)
    try:
        steps, firsts = list(map(_read, args.steps)), list(map(_read, args.first_step))
        panels = [*map(step_panel, steps), *map(first_step_panel, firsts)]
        args.output.write_text(draw(panels, caption(steps + firsts)), encoding="utf-8")
    except (HotplateError, OSError) as error:
        print(f"chart: {error}", file=sys.stderr)
        return 1
    print(*panels)
    return 0


if __name__ == "__main__":
    sys.exit(main())
