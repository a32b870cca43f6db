"""Reads records in one pass if each has a plain value under the exact name of each input, as nearly all do.

The SDK's code for tables reads any others and words the errors, at ten times the cost for each column.
"""

from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from corkage.tensors.ports import Port, Ports
from corkage.tensors.tensor import Tensor
from corkage_client.wire.contents import CATEGORY, DATE

_NUMBERS = frozenset({int, float, bool, type(None)})


def usual_inputs(records: list[Any], ports: Ports) -> tuple[list[Tensor], bool] | None:
    """The tensors in the order of the ports, and whether a number among them is missing or infinite."""
    numbers = [port for port in ports if port.datatype == "FP64"]
    if not ports or any(port.shape.rank != 1 for port in ports) or set(map(type, records)) != {dict}:
        return None
    try:
        rows = list(map(itemgetter(*(port.name for port in numbers)), records)) if numbers else []
        if not _NUMBERS.issuperset(map(type, chain.from_iterable(rows) if len(numbers) > 1 else rows)):
            return None
        matrix = np.array(rows, np.float64).reshape(len(rows), len(numbers)).T.copy()
        columns = iter(matrix)
        tensors = [
            Tensor.wrap(port.name, "FP64", next(columns)) if port.datatype == "FP64" else _column(records, port)
            for port in ports
        ]
    except (KeyError, OverflowError, ValueError):
        return None
    return tensors, not np.isfinite(matrix).all()


def _column(records: list[Any], port: Port) -> Tensor:
    cells = list(map(itemgetter(port.name), records))
    if port.holds in (CATEGORY, DATE):
        cells = ["" if cell is None else cell for cell in cells]
    kinds = set(map(type, cells))
    if (port.datatype, kinds) == ("BYTES", {str}):
        return Tensor.from_elements(port.name, cells)
    if (port.datatype, kinds) in (("BOOL", {bool}), ("INT64", {int})):
        return Tensor.wrap(port.name, port.datatype, np.array(cells, bool if kinds == {bool} else np.int64))
    raise ValueError
