"""Latency against throughput, as an SVG file."""

import math
from html import escape
from typing import Any

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 440, 70, 660, 50, 380
_COLOURS = {"p50": "#2a6f97", "p95": "#d98324", "p99": "#a4243b"}


def latency_plot(title: str, results: list[dict[str, Any]]) -> str:
    points = [result for result in results if result["p99_ms"] is not None]
    x_ticks = _ticks(max((point["requests_per_second"] for point in points), default=1))
    y_ticks = _ticks(max((point["p99_ms"] for point in points), default=1))

    def x(rate: float) -> float:
        return round(_LEFT + rate / x_ticks[-1] * (_RIGHT - _LEFT), 1)

    def y(milliseconds: float) -> float:
        return round(_BOTTOM - milliseconds / y_ticks[-1] * (_BOTTOM - _TOP), 1)

    middle = (_LEFT + _RIGHT) / 2
    parts = [f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>', _text(middle, 28, title, size=16)]
    for tick in y_ticks:
        parts += (
            f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>',
            _text(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end"),
        )
    parts += (_text(x(tick), _BOTTOM + 20, f"{tick:g}") for tick in x_ticks)
    parts += _text(middle, _HEIGHT - 14, "Requests per second"), _text(12, _TOP - 16, "Latency, ms", "start")
    for row, (name, colour) in enumerate(reversed(_COLOURS.items())):
        line = [(x(point["requests_per_second"]), y(point[f"{name}_ms"])) for point in points]
        joined = " ".join(f"{across},{down}" for across, down in line)
        parts.append(f'<polyline points="{joined}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += (f'<circle cx="{across}" cy="{down}" r="3.5" fill="{colour}"/>' for across, down in line)
        parts.append(_text(_RIGHT + 14, _TOP + 18 * row + 4, name, "start", colour=colour))
    for point in points:
        if "concurrency" in point:
            parts.append(
                _text(x(point["requests_per_second"]), y(point["p99_ms"]) - 9, f"{point['concurrency']} at once")
            )
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" font-family="sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


def _ticks(largest: float) -> list[float]:
    """Round numbers from zero to just past the largest."""
    unit = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if largest / (unit * factor) <= 6)
    return [step * index for index in range(math.floor(largest / step) + 2)]


def _text(x: float, y: float, text: str, anchor: str = "middle", size: int = 12, colour: str = "#333") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-size="{size}" fill="{colour}">{escape(text)}</text>'
