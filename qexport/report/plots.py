"""The report's plots, as inline SVG."""

from collections.abc import Mapping, Sequence
from html import escape

from qexport import units

_WIDTH, _LEFT, _RIGHT, _ROW = 900, 150, 70, 20
_INNER = _WIDTH - _LEFT - _RIGHT


def _svg(height: float, parts: Sequence[str]) -> str:
    return f'<svg viewBox="0 0 {_WIDTH} {height:g}" role="img">{"".join(parts)}</svg>'


def _text(x: float, y: float, text: str, anchor: str = "end") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _bar(x: float, row: int, width: float) -> str:
    return f'<rect x="{x:.1f}" y="{row * _ROW + 3}" width="{max(width, 1):.1f}" height="14"/>'


def _x_axis(y: float, end: float, unit: str) -> list[str]:
    ticks = sorted(
        {round(end * step / 5, None if end >= 5 or not unit else 1) for step in range(6)}
    )
    return [_text(_LEFT + _INNER * tick / end, y, f"{tick:g}{unit}", "middle") for tick in ticks]


def timeline(spans: Sequence[tuple[str, float, float]], end: float) -> str:
    rows = list(dict.fromkeys(name for name, _, _ in spans))
    end = max(end, 0.01)
    parts = [_text(_LEFT - 8, row * _ROW + 14, name) for row, name in enumerate(rows)]
    parts += [
        _bar(_LEFT + _INNER * start / end, rows.index(name), _INNER * (stop - start) / end)
        for name, start, stop in spans
    ]
    return _svg(len(rows) * _ROW + 22, parts + _x_axis(len(rows) * _ROW + 15, end, " s"))


def sizes(components: Mapping[str, int]) -> str:
    largest, parts = max(components.values()), []
    for row, (name, count) in enumerate(components.items()):
        width = _INNER * count / largest
        parts += [_text(_LEFT - 8, row * _ROW + 14, name), _bar(_LEFT, row, width)]
        parts.append(_text(_LEFT + width + 6, row * _ROW + 14, units.size(count), "start"))
    return _svg(len(components) * _ROW + 4, parts)


def lines(series: Mapping[str, Sequence[tuple[float, float]]], x_unit: str, y_unit: str) -> str:
    points = [point for line in series.values() for point in line]
    end, top = (max(max(axis), 0.01) for axis in zip(*points, strict=True))
    height, parts = 170, []
    for step in range(5):
        y = height - 150 * step / 4
        parts.append(f'<line x1="{_LEFT}" x2="{_LEFT + _INNER}" y1="{y}" y2="{y}"/>')
        parts.append(_text(_LEFT - 8, y + 4, f"{top * step / 4:,.0f}{y_unit}"))
    for number, (name, line) in enumerate(series.items()):
        path = " ".join(
            f"{_LEFT + _INNER * x / end:.1f},{height - 150 * max(y, 0) / top:.1f}" for x, y in line
        )
        label = _text(_LEFT + 220 * number, 12, name, "start")
        parts.append(f'<g class="series{number}"><polyline points="{path}"/>{label}</g>')
    return _svg(height + 24, parts + _x_axis(height + 17, end, x_unit))
