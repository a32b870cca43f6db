"""A list of records as a model's inputs, and the empty cell that is to blame if the model answers with NaN."""

from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from corkage.api.nested_json import element_from_json, is_base64
from corkage.api.plain.inputs import checked_name
from corkage.api.plain.usual_records import usual_inputs
from corkage.errors import InvalidRequest, short_repr
from corkage.servables.descriptions import tensor_metadata
from corkage.tensors.decoding import check_tensor_count
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor
from corkage_client.tables.answers import check_empty_cells, has_empty_cells, one_row_each
from corkage_client.tables.batches import TableInputs
from corkage_client.tables.cells import input_arrays
from corkage_client.tables.frames import Records
from corkage_client.tables.matching import find_column
from corkage_client.wire.datatypes import Array


def is_records(document: Any) -> bool:
    return type(document) is list and bool(document) and type(document[0]) is dict and not is_base64(document[0])


class SentRecords:
    """Those of one request, or of a group whose members each have as many."""

    def __init__(self, documents: list[list[Any]], ports: Ports) -> None:
        records = documents[0] if len(documents) == 1 else list(chain.from_iterable(documents))
        self._rows, self._ports = len(documents[0]), ports
        self.tensors, has_gaps = usual_inputs(records, ports) or _any_inputs(records, ports)
        # They are kept only as long as they may be needed to name a cell.
        self._documents = documents if has_gaps else []

    def check(self, outputs: Mapping[str, Array], first: int, members: int) -> None:
        """The outputs are those of that many members, from the one at `first` on."""
        one_row_each(outputs, self._rows * members)
        if self._documents and any(each.dtype.kind in "fV" and np.isnan(each).any() for each in outputs.values()):
            records = list(chain.from_iterable(self._documents[first : first + members]))
            check_empty_cells(*_as_table(records, self._ports), outputs, range(len(records)))


def _any_inputs(records: list[Any], ports: Ports) -> tuple[list[Tensor], bool]:
    arrays = _as_table(records, ports).arrays
    tensors = [
        Tensor.from_elements(name, map(partial(_element, name), array.flat), array.shape)
        if array.dtype == object
        else Tensor(name, array)
        for name, array in arrays.items()
    ]
    return tensors, has_empty_cells(arrays)


def _as_table(records: list[Any], ports: Ports) -> TableInputs:
    """The keys of a JSON object have no order that could be relied on, so they are matched only by name."""
    for record in records:
        for key, cell in record.items() if type(record) is dict else ():
            if type(cell) is dict and is_base64(cell):
                record[key] = element_from_json(key, cell)
    table = Records(records)
    check_tensor_count(len(table.names))
    matches = {} if ports else {checked_name(name): [position] for position, name in enumerate(table.names)}
    for port in ports:
        if (position := find_column(table.names, port.name)) is not None:
            matches[port.name] = [position]
        elif port.default is None:
            raise InvalidRequest(
                f"Missing input with specific name - Expected: records with the keys {ports}; Actual: "
                f"{short_repr(table.names)}. An input with several values in a row takes a list of them"
            )
    metadata = {port.name: tensor_metadata(port) for port in ports}
    return TableInputs(table, matches, input_arrays(table, matches, metadata))


def _element(name: str, cell: str | bytes) -> bytes:
    return cell if isinstance(cell, bytes) else element_from_json(name, cell)
