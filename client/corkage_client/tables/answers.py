"""A model's answer as the columns of a table."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from corkage_client._errors import InvalidRequest
from corkage_client.tables.classes import ClassNames, Ranking, rank
from corkage_client.tables.frames import Columns, Table, objects
from corkage_client.tables.matching import Matches
from corkage_client.wire.datatypes import DATATYPES, FLOATS, Array

# A spreadsheet holds no more columns than this.
_MOST_COLUMNS = 2**14


def one_row_each(outputs: Mapping[str, Array], rows: int) -> Mapping[str, Array]:
    """Refuses an answer with an output that does not have a row for each that was sent."""
    for name, array in outputs.items():
        if array.shape[:1] != (rows,):
            shape = list(array.shape)
            raise InvalidRequest(f"The answer is no table - for {rows} rows, the output {name!r} has the shape {shape}")
    return outputs


def has_empty_cells(inputs: Mapping[str, Array]) -> bool:
    return any(_is_float(array) and not np.isfinite(array).all() for array in inputs.values())


def check_empty_cells(
    table: Table, matches: Matches, inputs: Mapping[str, Array], outputs: Mapping[str, Array], rows: range
) -> None:
    """An empty cell is sent as NaN, which some models expect. One that then answers NaN does not.

    The outputs are for these rows of the table. They have to be all of the model's, since a label alone shows nothing.
    """
    floats = [array[: len(rows)] for array in outputs.values() if _is_float(array) and array.ndim]
    spoilt = [np.flatnonzero(np.isnan(_flat_rows(array)).any(1)) for array in floats]
    for row in sorted({rows[int(index)] for indices in spoilt for index in indices}):
        for name, positions in matches.items():
            if _is_float(inputs[name]) and not (is_finite := np.isfinite(cells := inputs[name][row].ravel())).all():
                state = "empty" if np.isnan(cells[index := int(is_finite.argmin())]) else "infinite"
                position = positions[index if len(positions) > 1 else 0]
                raise table.bad_cell(row, position, f"it is {state}, and the model answers that with NaN")


def answer_columns(outputs: Mapping[str, Array], class_names: ClassNames, ranking: Ranking | None) -> Columns:
    """An output with one value in a row is a column, and a wider one has a column for each class or position."""
    if ranking:
        labels, scores, _ = rank(outputs, class_names, ranking)
        sides = ("class", labels), ("score", scores)
        return {f"{side}_{place + 1}": each[:, place] for place in range(labels.shape[1]) for side, each in sides}
    if (width := sum(math.prod(array.shape[1:]) for array in outputs.values())) > _MOST_COLUMNS:
        raise InvalidRequest(
            f"The answer is no table - it would have {width} columns, and the limit is {_MOST_COLUMNS}"
        )
    columns: Columns = {}
    for name, array in sorted(outputs.items(), key=lambda output: math.prod(output[1].shape[1:]) != 1):
        values = _flat_rows(readable(array))
        for position, title in enumerate(_titles(name, array.shape[1:], class_names.get(name, ()))):
            while title in columns:
                title += "_"
            columns[title] = values[:, position]
    return columns


def joined(parts: Sequence[Columns]) -> Columns:
    for part in parts:
        check_same_columns(list(parts[0]), part)
    return parts[0] if len(parts) == 1 else {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def check_same_columns(names: list[str], columns: Columns) -> None:
    if list(columns) != names:
        raise InvalidRequest(
            f"The answer is no table - its columns change from batch to batch, from {len(names)} to {len(columns)}"
        )


def _titles(name: str, shape: tuple[int, ...], labels: Sequence[str]) -> Iterator[str]:
    if math.prod(shape) == 1:
        yield name
    elif len(labels) == math.prod(shape) == max(shape):
        counts = Counter(labels)
        yield from (f"{name}_{label}" + f"_{index}" * (counts[label] > 1) for index, label in enumerate(labels))
    else:
        yield from ("_".join([name, *map(str, index)]) for index in np.ndindex(*(size for size in shape if size != 1)))


def readable(array: Array) -> Array:
    """Text as `str`, and floats in a width that every library for tables has."""
    if array.dtype == object:
        # The server's own replies keep JSON in objects that are not bytes.
        with suppress(UnicodeDecodeError, TypeError):
            return objects(list(map(bytes.decode, array.ravel().tolist()))).reshape(array.shape)
    return array.astype(np.float32) if _is_float(array) and array.itemsize < 4 else array


def _flat_rows(array: Array) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:]))


def _is_float(array: Array) -> bool:
    return DATATYPES.get(array.dtype) in FLOATS
