"""Calibration as one self-contained HTML page: each layer's error against its density."""

import math
from collections.abc import Callable, Mapping
from html import escape

from hotplate.reports import Calibration, LayerChoice

_WIDTH, _HEIGHT, _LEFT, _EDGE, _BOTTOM = 520, 380, 64, 16, 48
# The best layer's MAE is 0 by definition, which a logarithmic axis cannot show.
_LOWEST_MAE = 1e-4
_STYLE = """
body { font: 15px system-ui, sans-serif; margin: 2em; color: #222; background: #fff }
figure { display: inline-block; margin: 0 1em 1em 0 } figcaption { font-weight: 600 }
text { font-size: 12px; fill: #444 } .grid { stroke: #e4e4e4 }
.threshold { stroke: #222; stroke-dasharray: 6 4 }
.quantized { fill: #1f6fb4; fill-opacity: .7 }
.float { fill: transparent; stroke: #c8500a; stroke-width: 1.5 }
"""


def plot(calibrations: Mapping[str, Calibration]) -> str:
    body = []
    for name, calibration in calibrations.items():
        body.append(f"<h2>{escape(name)}</h2><p>{escape(str(calibration))}</p>")
        for kind, title in (("conv", "Convolutions"), ("linear", "Linears")):
            layers = [x for x in calibration.layers if x.kind == kind and x.mae is not None]
            if layers:
                chart = _chart(layers, *calibration.thresholds[kind])
                body.append(f"<figure><figcaption>{title}</figcaption>{chart}</figure>")
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>hotplate calibration</title>'
        f"<style>{_STYLE}</style><h1>Error against density</h1>"
        "<p>Filled points are quantized and hollow ones stay in float. Dashed lines are "
        f"thresholds. Point at a layer for its name.</p>{''.join(body)}</html>\n"
    )


def _axis(values: list[float], start: float, end: float) -> tuple[Callable[[float], float], range]:
    """A logarithmic scale over whole decades, and their exponents."""
    low = math.floor(math.log10(min(values)))
    high = max(low + 1, math.ceil(math.log10(max(values))))
    decade = (end - start) / (high - low)
    return lambda value: start + decade * (math.log10(value) - low), range(low, high + 1)


def _chart(layers: list[LayerChoice], highest_mae: float | None, lowest_density: float) -> str:
    points = [(max(x.density or 0, 0.1), max(x.mae or 0, _LOWEST_MAE)) for x in layers]
    mae_line = [] if highest_mae is None else [max(highest_mae, _LOWEST_MAE)]
    density_line = [lowest_density] if 0 < lowest_density < math.inf else []
    right, floor = _WIDTH - _EDGE, _HEIGHT - _BOTTOM
    x, x_decades = _axis([p[0] for p in points] + density_line, _LEFT, right)
    y, y_decades = _axis([p[1] for p in points] + mae_line, floor, _EDGE)

    def upright(value: float, style: str) -> str:
        return f'<path class="{style}" d="M{x(value):.1f} {_EDGE}V{floor}"/>'

    def level(value: float, style: str) -> str:
        return f'<path class="{style}" d="M{_LEFT} {y(value):.1f}H{right}"/>'

    def text(at_x: float, at_y: float, words: str, more: str = 'text-anchor="middle"') -> str:
        return f'<text x="{at_x:.1f}" y="{at_y:.1f}" {more}>{words}</text>'

    parts = []
    for value in (10.0**decade for decade in x_decades):
        parts += [upright(value, "grid"), text(x(value), floor + 16, f"{value:g}")]
    for value in (10.0**decade for decade in y_decades):
        parts += [
            level(value, "grid"),
            text(_LEFT - 6, y(value) + 4, f"{value:g}", 'text-anchor="end"'),
        ]
    for value in density_line:
        parts += [upright(value, "threshold"), text(x(value), _EDGE - 4, f"≥ {value:g}")]
    for value in mae_line:
        label = text(right, y(value) - 4, f"≤ {highest_mae:g}", 'text-anchor="end"')
        parts += [level(value, "threshold"), label]
    for layer, (density, mae) in zip(layers, points, strict=True):
        label = escape(f"{layer.name}: MAE {layer.mae:.2g}, density {layer.density:.0f}")
        style = "quantized" if layer.quantized else "float"
        where = f'cx="{x(density):.1f}" cy="{y(mae):.1f}" r="4"'
        parts.append(f'<circle class="{style}" {where}><title>{label}</title></circle>')
    parts.append(text((_LEFT + right) / 2, _HEIGHT - 8, "density: operations per element moved"))
    turned = 'text-anchor="middle" transform="rotate(-90)"'
    parts.append(text(-floor / 2, 12, f"MAE, scaled to 0..1 (at least {_LOWEST_MAE:g})", turned))
    return f'<svg width="{_WIDTH}" height="{_HEIGHT}" role="img">{"".join(parts)}</svg>'
