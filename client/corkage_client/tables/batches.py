"""Asks a model about some rows of a table. The SDK and the command line differ only in which rows they send when."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from corkage_client._results import Outputs, Parameter
from corkage_client.tables.answers import answer_columns, check_empty_cells, has_empty_cells, one_row_each
from corkage_client.tables.classes import Ranking, class_names_in
from corkage_client.tables.frames import Columns, Table
from corkage_client.tables.matching import Matches, Ports
from corkage_client.transports import Plan
from corkage_client.wire.datatypes import Array
from corkage_client.wire.parameters import CLASS_NAMES


class TableInputs(NamedTuple):
    """A table, which of its columns go into each input, and the arrays that they have become."""

    table: Table
    matches: Matches
    arrays: Mapping[str, Array]


class TableQuestion:
    """What is asked of every batch of one table."""

    def __init__(
        self,
        model: str,
        version: Any,
        ports: Ports,
        outputs: Sequence[str],
        ranking: Ranking | None,
        parameters: Mapping[str, Parameter] | None = None,
        timeout: float | None = None,
    ) -> None:
        self._model, self.version, self._outputs, self._ranking = model, version, outputs, ranking
        self._options = {"parameters": {**(parameters or {}), CLASS_NAMES: True}, "timeout": timeout}
        # If the model fixes the number of rows, every request must have this many.
        self.fixed_rows = next((port.shape[0] for port in ports.values() if port.shape and port.shape[0] > 0), None)

    def ask(self, infer: Callable[..., Plan[Outputs]], inputs: TableInputs, rows: range) -> Plan[Columns]:
        """The answer's columns for these rows. `infer` is a client's plan of that name."""
        sent = max(len(rows), self.fixed_rows or 0) if rows else 0
        # The last row is repeated if the model needs more.
        chosen: Any = (
            slice(rows.start, rows.stop) if sent == len(rows) else np.minimum(rows.start + np.arange(sent), rows[-1])
        )
        batch = {name: array[chosen] for name, array in inputs.arrays.items()}
        answer = yield from infer(self._model, batch, version=self.version, outputs=self._outputs, **self._options)
        # Weights may send each request to another version, and one table is answered by one.
        self.version, whole = answer.model_version or self.version, answer
        outputs = {name: array[: len(rows)] for name, array in one_row_each(answer, sent).items()}
        if self._outputs and has_empty_cells(batch):
            whole = yield from infer(self._model, batch, version=self.version, **self._options)
        check_empty_cells(*inputs, whole, rows)
        return answer_columns(outputs, class_names_in(answer.parameters), self._ranking)
