"""Tables for the terminal, or JSON in their place."""

import json
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from corkage.errors import printable

Report = TypeVar("Report")


def print_table(title: str, rows: Iterable[Sequence[object]], headers: Sequence[str] = ()) -> None:
    # Scoring a file prints no table, and its time is counted from the start of the command.
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_header=bool(headers), show_edge=False)
    rows = list(rows)
    for header in headers or [""] * max(map(len, rows), default=0):
        table.add_column(header, overflow="fold")
    for row in rows:
        # Wrapping cells in Text keeps rich from reading a name in square brackets as markup.
        table.add_row(*(Text(_cell(value)) for value in row))
    # Output that goes to a file or a pipe is not folded to the width of a screen.
    console = Console(width=None if sys.stdout.isatty() else 400)
    console.print(Text(printable(title), style="bold"), table, "", sep="\n")


def print_report(report: Report, show: Callable[[Report], None], *, as_json: bool) -> None:
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        show(report)


def figure(value: float | None, form: str) -> str:
    """What was not measured leaves its cell empty."""
    return "" if value is None else format(value, form)


def _cell(value: object) -> str:
    return printable(", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value))
