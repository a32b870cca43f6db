"""Reads numbers as spreadsheets write them, with a decimal point or a decimal comma, and never guesses between them."""

import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

# The mark in such a number may as well separate the thousands.
_AMBIGUOUS = r"^[-+]?[1-9]\d{0,2}[.,]\d{3}$"
_GROUPED = r"^[-+]?[1-9]\d{0,2}([GROUP]\d{3})+([DECIMAL]\d*)?$"
_SPACES = " \t\u00a0\u202f"
# These are the words that pandas takes for an empty cell.
_EMPTY = [*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>"]
_NUMBER = re.compile(
    r"\s*([-+\N{MINUS SIGN}]?([.,]?\d[\d.,'\s]*(e[-+]?\d+)?|inf)|#?n/?a|<na>|nan|none|null|true|false)\s*",
    re.IGNORECASE,
)
# FP64 holds every number with so many digits.
_SAFE_DIGITS = 15
# Such a column is read as FP64, since a later row may have a fraction or a gap, and is sent as INT64 where it can be.
WHOLE_SO_FAR = "whole"


class AmbiguousNumber(ValueError):
    """Nothing in the file tells whether its mark is the decimal one."""


def looks_like_number(cell: str) -> bool:
    """Whether it is a number in any style, or stands for a missing one."""
    return bool(_NUMBER.fullmatch(cell))


def datatype_shown_by(cells: Iterable[str]) -> str:
    """As pandas would read them."""
    texts = {cell.strip() for cell in cells}
    if texts and {each.lower() for each in texts} <= {"true", "false"}:
        return "BOOL"
    if texts and all(re.fullmatch(r"[-+]?\d+", each) for each in texts):
        return "INT64" if max(map(len, texts)) > _SAFE_DIGITS else WHOLE_SO_FAR
    return "FP64" if all(not each or looks_like_number(each) for each in texts) else "BYTES"


def rounded_rows(texts: Any, numbers: Any) -> list[int]:
    """Where numbers that were read from these texts lack some of their digits."""
    if numbers.type != pa.float64() or (pc.max(lengths := pc.binary_length(texts)).as_py() or 0) <= _SAFE_DIGITS:
        return []
    # Most long numbers were printed from a float, either with the fewest digits that name it or with an exponent.
    is_suspect = pc.and_(pc.greater(lengths, _SAFE_DIGITS), pc.not_equal(texts, numbers.cast(pa.string())))
    rows = pc.indices_nonzero(is_suspect)
    rows = rows.filter(pc.invert(pc.match_substring(pc.ascii_lower(texts.take(rows)), "e")))
    cells = zip(rows.to_pylist(), texts.take(rows).to_pylist(), numbers.take(rows).to_pylist(), strict=True)
    return [
        row
        for row, text, number in cells
        if Decimal(text) not in (Decimal(repr(number)), Decimal(f"{number:.{len(text.partition('.')[2])}f}"))
    ]


def decimal_mark_in(cells: Iterable[str]) -> str | None:
    """The mark that these numbers show to be the decimal one, if they agree on it."""
    numbers = [cell.strip() for cell in cells]
    clear = [each for each in numbers if not re.match(_AMBIGUOUS, each)]
    marks = {
        match[2]
        for each in clear
        if (match := re.fullmatch(r"[-+]?(\d*|[\d.]+|[\d,]+)([.,])\d+([eE].*)?", each)) and match[2] not in match[1]
    }
    return marks.pop() if len(marks) == 1 else None


class NumberReader:
    """`mark` is None if it is not known, and `is_usual_csv` says that commas separate the file's cells."""

    def __init__(self, mark: str | None, *, is_usual_csv: bool) -> None:
        self._mark = mark
        self.style = {".": ", with a decimal point", ",": ", with a decimal comma", None: ""}[mark]
        self._reads_points = mark == "." or (mark is None and is_usual_csv)

    def read(self, cells: Any, datatype: str) -> tuple[Any, Any]:
        """The numbers, and their text with decimal points. Raises ValueError."""
        kind = pa.uint64() if datatype == "UINT64" else pa.int64() if "INT" in datatype else pa.float64()
        if self._reads_points:
            # Most files need no cleaning, which takes several times as long as reading does.
            try:
                return _parsed(cells, kind), cells
            except pa.ArrowInvalid:
                pass
        cells = self._cleaned(cells)
        if kind != pa.float64():
            # A column with empty cells is often saved as floats.
            cells = pc.replace_substring_regex(cells, r"^\+|\.0*$", "")
        return _parsed(cells, kind), cells

    def _cleaned(self, cells: Any) -> Any:
        cells = pc.replace_substring(pc.utf8_trim(cells, _SPACES), "\N{MINUS SIGN}", "-")
        cells = pc.if_else(pc.is_in(cells, pa.array(_EMPTY)), None, cells)
        # A column of true and false is as good as one of 1 and 0.
        for word, number in ("true", "1"), ("false", "0"):
            cells = pc.if_else(pc.equal(pc.ascii_lower(cells), word), number, cells)
        group = {".": ",", ",": ".", None: ""}[self._mark] + _SPACES + "'"
        is_grouped = pc.match_substring_regex(
            cells, _GROUPED.replace("GROUP", group).replace("DECIMAL", self._mark or ".,")
        )
        if pc.any(is_grouped).as_py():
            cells = pc.if_else(is_grouped, pc.replace_substring_regex(cells, f"[{group}]", ""), cells)
        if self._mark == ".":
            return cells
        if self._mark == ",":
            if pc.any(pc.match_substring(cells, ".")).as_py():
                raise ValueError
        # Where points are read as decimal marks unasked, a comma cannot be one too.
        elif pc.any(pc.match_substring_regex(cells, "," if self._reads_points else _AMBIGUOUS)).as_py():
            raise AmbiguousNumber
        return pc.replace_substring(cells, ",", ".")


def _parsed(cells: Any, kind: Any) -> Any:
    """The library would also read 0x10 as 16, 0xFFFFFFFFFFFFFFFF as -1, and 1e400 as infinity."""
    numbers = pc.cast(cells, kind)
    if kind == pa.float64():
        is_misread = pc.match_substring_regex(cells.filter(pc.is_inf(numbers)), r"\d")
    else:
        is_misread = pc.invert(pc.ascii_is_decimal(pc.ascii_ltrim(cells, "-")))
    if pc.any(is_misread).as_py():
        raise ValueError
    return numbers
