"""Latency against throughput, as an SVG file or as text for a terminal."""

import math
import sys
from collections.abc import Sequence
from html import escape
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

from corkage.cli.flags import Parser
from corkage.errors import UsageError, printable
from corkage.runtime.output_files import is_stream, write_output

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM, _LEGEND, _LINE = 720, 70, 690, 50, 380, 450, 18
_COLOURS = ("#a4243b", "#d98324", "#2a6f97", "#3c8d5a", "#7b4f9d", "#5c677d")
_COLUMNS, _ROWS = 64, 14


class Point(NamedTuple):
    rate: float
    milliseconds: float
    note: str = ""


class Curve(NamedTuple):
    name: str
    points: list[Point]


def add_plot_argument(parser: Parser) -> None:
    parser.add_argument("--plot", type=_svg_file, metavar="FILE.svg", help="Draw latency against throughput.")


def _svg_file(text: str) -> Path:
    if not is_stream(path := Path(text)) and (path.suffix != ".svg" or not path.parent.is_dir()):
        raise UsageError("--plot takes a name that ends in .svg, in a folder that exists")
    return path


def save_plot(path: Path, title: str, curves: Sequence[Curve]) -> None:
    # The plot may go to /dev/stdout, and then belongs after the report.
    sys.stdout.flush()
    write_output(path, _svg_plot(title, curves).encode())


def text_plot(curves: Sequence[Curve]) -> str:
    """Each point is its note's first letter. The axis of latency is logarithmic, since it has so few lines."""
    points = [point for curve in curves for point in curve.points]
    fastest = max(point.rate for point in points)
    lowest, highest = min(p.milliseconds for p in points), 1.01 * max(p.milliseconds for p in points)
    grid = [[" "] * _COLUMNS for _ in range(_ROWS)]
    for rate, milliseconds, note in points:
        row = round((_ROWS - 1) * math.log(highest / milliseconds, highest / lowest))
        grid[row][round((_COLUMNS - 1) * rate / fastest)] = note[0]
    lines = ["  p99 ms"]
    for row, cells in enumerate(grid):
        level = f"{highest * (lowest / highest) ** (row / (_ROWS - 1)):.2f}" if row % 4 == 1 else ""
        lines.append(f"{level:>8} |{''.join(cells).rstrip()}")
    return "\n".join([*lines, f"{'+':>10}{'-' * _COLUMNS}", f"{0:>11}{f'{fastest:.0f} requests/s':>{_COLUMNS - 1}}"])


def _svg_plot(title: str, curves: Sequence[Curve]) -> str:
    points, height = [point for curve in curves for point in curve.points], _LEGEND + _LINE * len(curves)
    x_ticks = _ticks(max((point.rate for point in points), default=1))
    y_ticks = _ticks(max((point.milliseconds for point in points), default=1))

    def x(rate: float) -> float:
        return round(_LEFT + rate / x_ticks[-1] * (_RIGHT - _LEFT), 1)

    def y(milliseconds: float) -> float:
        return round(_BOTTOM - milliseconds / y_ticks[-1] * (_BOTTOM - _TOP), 1)

    middle = (_LEFT + _RIGHT) / 2
    parts = [f'<rect width="{_WIDTH}" height="{height}" fill="white"/>', _text(middle, 28, title, size=16)]
    for tick in y_ticks:
        parts += (
            f'<path d="M{_LEFT} {y(tick)}H{_RIGHT}" stroke="#ddd"/>',
            _text(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end"),
        )
    parts += (_text(x(tick), _BOTTOM + 20, f"{tick:g}") for tick in x_ticks)
    parts += _text(middle, _BOTTOM + 44, "Requests per second"), _text(12, _TOP - 16, "Latency, ms", "start")
    for row, (curve, colour) in enumerate(zip(curves, cycle(_COLOURS))):
        line = [(x(point.rate), y(point.milliseconds), point.note) for point in curve.points]
        joined = " ".join(f"{across},{down}" for across, down, _ in line)
        parts.append(f'<polyline points="{joined}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts += (f'<circle cx="{across}" cy="{down}" r="3.5" fill="{colour}"/>' for across, down, _ in line)
        parts += (_text(across, down - 9, note) for across, down, note in line if note)
        parts.append(_text(_LEFT, _LEGEND + _LINE * row, curve.name, "start", colour=colour))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif">'
    return "\n".join([head, *parts, "</svg>\n"])


def _ticks(largest: float) -> list[float]:
    """Round numbers from zero to just past the largest."""
    unit = 10.0 ** math.floor(math.log10(largest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if largest / (unit * factor) <= 6)
    return [step * index for index in range(math.floor(largest / step) + 2)]


def _text(x: float, y: float, text: str, anchor: str = "middle", size: int = 12, colour: str = "#333") -> str:
    content = escape(printable(text))
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-size="{size}" fill="{colour}">{content}</text>'
