"""Turns a table's columns into a model's inputs, and names the first cell that does not fit."""

import math
import os
import reprlib
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from datetime import date
from decimal import Decimal
from numbers import Integral, Real
from typing import Any

import numpy as np

from corkage_client._results import TensorMetadata
from corkage_client.tables.frames import NESTED, Table, objects
from corkage_client.tables.matching import Matches, Ports
from corkage_client.wire.contents import CATEGORY, DATE
from corkage_client.wire.datatypes import DATATYPES, FLOATS, NUMPY_TYPES, Array, narrow

_NUMBERS = (Real, Decimal, np.bool_, type(None))
_STRINGS = (str, bytes, os.PathLike)
_LARGEST_EXACT_FLOAT = 2**53
_MISFITS = (TypeError, ValueError, ArithmeticError)


def input_arrays(table: Table, matches: Matches, ports: Ports) -> dict[str, Array]:
    """Numbers take the input's datatype, and strings stay objects. Each array has a row for each of the table's."""
    arrays = {}
    for name, positions in matches.items():
        port = ports.get(name) or TensorMetadata(name, "", ())
        columns = [_column(table, position, port, is_alone=len(positions) == 1) for position in positions]
        if len(columns) != 1:
            arrays[name] = np.stack(columns, 1) if columns else np.empty((table.rows, 0), NUMPY_TYPES["FP32"])
        elif columns[0].dtype == object and port.datatype != "BYTES":
            # The server makes pixels, or rows of bytes, from a plain list of strings.
            arrays[name] = columns[0]
        else:
            arrays[name] = columns[0].reshape(columns[0].shape + (1,) * (len(port.shape) - columns[0].ndim))
    return arrays


def takes_strings(port: TensorMetadata) -> bool:
    """Whether a single column of text or of encoded images can go into this input."""
    return port.datatype == "BYTES" or len(port.shape) >= 4 or (port.datatype, port.shape[1:]) == ("UINT8", (-1,))


def first_misfit(cells: Any, convert: Callable[[Any], object]) -> int:
    """The position of the first cell that makes the conversion fail. Halving finds it at the conversion's own speed."""

    def fails(end: int) -> bool:
        try:
            convert(cells[: end + 1])
        except _MISFITS:
            return True
        return False

    return bisect_left(range(len(cells)), True, key=fails)


def _column(table: Table, position: int, port: TensorMetadata, *, is_alone: bool) -> Array:
    cells = table.column(position)
    if is_alone and cells.dtype == object and len(cells) and isinstance(cells[0], NESTED):
        cells = _stacked(table, position, cells)
    flat = cells.ravel()
    if port.holds in (CATEGORY, DATE):
        flat = _with_gaps_and_dates_as_text(flat, takes_dates=port.holds == DATE)
    datatype = _datatype_for(flat, port, is_alone=is_alone)
    convert = _strings if datatype == "BYTES" else lambda some: _numbers(some, datatype)
    try:
        return convert(flat).reshape(cells.shape)
    except _MISFITS:
        index = first_misfit(flat, convert)
    (cell,) = flat[index : index + 1].tolist() if flat.dtype.kind not in "Mm" else [str(flat[index])]
    actual = "it is empty" if cell is None or (isinstance(cell, float) and math.isnan(cell)) else reprlib.repr(cell)
    raise table.bad_cell(
        index // math.prod(cells.shape[1:]), position, f"Expected: {expected(datatype)}; Actual: {actual}"
    )


def expected(datatype: str) -> str:
    whole = "" if datatype in FLOATS else "whole "
    return {"BYTES": "text", "BOOL": "true or false"}.get(datatype, f"a {whole}number that fits {datatype}")


def _stacked(table: Table, position: int, cells: Array) -> Array:
    """Each cell holds a list, or an array, of the same shape."""
    if set(map(type, cells)) == {list}:
        # Converting all rows at once is several times quicker, and whatever is amiss shows in the result.
        with suppress(ValueError):
            whole = np.array(cells.tolist(), object)
            if 1 < whole.ndim < 32 and set(map(type, whole.ravel())).isdisjoint(NESTED):
                return whole
    arrays: list[Array] = []
    for row, cell in enumerate(cells):
        try:
            arrays.append(cell if isinstance(cell, np.ndarray) else np.array(cell, object))
        except ValueError:
            raise table.bad_cell(row, position, "its lists are ragged") from None
        if arrays[-1].shape != arrays[0].shape or arrays[-1].ndim >= 32:
            shapes = f"Expected: the shape {arrays[0].shape[:31]}, as in the first row; Actual: {arrays[-1].shape}"
            raise table.bad_cell(row, position, shapes)
    # NumPy would find one type for all rows, and so make numbers of durations, text of numbers or floats of integers.
    if len({array.dtype for array in arrays}) > 1:
        arrays = [objects(list(array.flat)).reshape(array.shape) for array in arrays]
    return np.stack(arrays)


def _datatype_for(cells: Array, port: TensorMetadata, *, is_alone: bool) -> str:
    has_strings = bool(len(cells)) and isinstance(cells[0], _STRINGS)
    if port.datatype == "BYTES" or (has_strings and is_alone and takes_strings(port)):
        return "BYTES"
    if port.datatype in NUMPY_TYPES:
        return port.datatype
    # The model does not say what it takes, so the column keeps its own type.
    if cells.dtype != object or has_strings:
        return "BYTES" if has_strings else DATATYPES.get(cells.dtype, "FP64")
    kinds = set(map(type, cells))
    if kinds and kinds <= {bool, np.bool_}:
        return "BOOL"
    whole = [cell for cell in cells if isinstance(cell, Integral) and not isinstance(cell, np.timedelta64)]
    # Beside a fraction or an empty cell, whole numbers are sent as floats only if that keeps their digits.
    if not whole or (len(whole) < len(cells) and all(abs(int(cell)) <= _LARGEST_EXACT_FLOAT for cell in whole)):
        return "FP64"
    return "UINT64" if max(map(int, whole)) >= 2**63 else "INT64"


def _with_gaps_and_dates_as_text(cells: Array, *, takes_dates: bool) -> Array:
    def as_text(cell: Any) -> Any:
        # Only NaN and NaT differ from themselves.
        if cell is None or (isinstance(cell, float | date | np.datetime64) and cell != cell):
            return ""
        return str(cell) if takes_dates and isinstance(cell, date | np.datetime64) else cell

    return objects([cell if type(cell) is str else as_text(cell) for cell in cells])


def _strings(cells: Array) -> Array:
    if not all(issubclass(kind, _STRINGS) for kind in set(map(type, cells))):
        raise TypeError
    return cells.astype(object, copy=False)


def _numbers(cells: Array, datatype: str) -> Array:
    if cells.dtype == object:
        # NumPy counts a duration among the integers, whatever its unit.
        if np.timedelta64 in (kinds := set(map(type, cells))) or not all(issubclass(kind, _NUMBERS) for kind in kinds):
            raise TypeError
        if datatype in FLOATS:
            given, cells = cells, cells.astype(np.float64)
            if any(abs(cell) != math.inf for cell in given[np.isinf(cells)]):
                raise OverflowError
        else:
            cells = np.array(list(map(_whole, cells)), np.uint64 if datatype == "UINT64" else np.int64)
    elif cells.dtype not in DATATYPES and cells.dtype.kind not in "iuf":
        raise TypeError
    elif datatype not in FLOATS and cells.dtype.kind == "f" and np.abs(cells).max(initial=0) >= _LARGEST_EXACT_FLOAT:
        raise ValueError
    return narrow(cells, datatype)


def _whole(cell: Any) -> int:
    if int(cell) != cell or (isinstance(cell, float | np.floating) and abs(float(cell)) >= _LARGEST_EXACT_FLOAT):
        raise ValueError
    return int(cell)
