"""Sends blocks to a model in batches, a few at once, and gives the answers in order."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from corkage.errors import CorkageError
from corkage.tools.scoring.blocks import Block, Kept
from corkage_client import Client, InvalidRequest, ServerFailure
from corkage_client.tables.answers import joined
from corkage_client.tables.batches import TableInputs, TableQuestion
from corkage_client.tables.frames import BadCell, Columns

# The server has its next request while this process reads and writes.
_REQUESTS_AT_ONCE = 3
# A batch grows while it is answered within the first time, and shrinks if it takes longer than the second.
_QUICK_SECONDS, _SLOW_SECONDS = 0.25, 2


class Scorer:
    def __init__(self, client: Client, question: TableQuestion, batch_size: int | None) -> None:
        self._client, self.question = client, question
        fixed = question.fixed_rows or batch_size
        self._size, self._adapts, self._most_rows = fixed or 1, not fixed, 2**31
        # So many cells have been sent as NaN.
        self.empty_cells = 0

    def scored(self, blocks: Iterable[Block]) -> Iterator[tuple[Kept, Columns]]:
        """Some rows of a block, and the answer's columns for them."""
        running: deque[tuple[Kept, Future[Columns]]] = deque()
        pool, at_once = ThreadPoolExecutor(_REQUESTS_AT_ONCE), 1
        try:
            for block in blocks:
                floats = [array for array in block.inputs.arrays.values() if array.dtype.kind == "f"]
                self.empty_cells += sum(int(np.isnan(array).sum()) for array in floats)
                left = range(block.inputs.table.rows)
                while rows := left[: self._size]:
                    left = left[len(rows) :]
                    running.append((block.kept_for(rows), pool.submit(self._score, block.inputs, rows)))
                    if len(running) == at_once:
                        kept, answer = running.popleft()
                        yield kept, answer.result()
                        # The first answer has settled the version, which weights would otherwise draw for each batch.
                        at_once = _REQUESTS_AT_ONCE
            yield from ((kept, answer.result()) for kept, answer in running)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _score(self, inputs: TableInputs, rows: range) -> Columns:
        started = time.monotonic()
        try:
            columns = self._client._run(self.question.ask(self._client._infer, inputs, rows))
        except BadCell:
            raise
        except (InvalidRequest, ServerFailure) as error:
            if len(rows) == 1:
                raise CorkageError(f"{inputs.table.row_name(rows[0])}: {error}") from None
            # Halving finds the row that is at fault. If both halves pass, the model takes no more rows than those.
            first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            halves = joined([self._score(inputs, first), self._score(inputs, second)])
            self._size = self._most_rows = min(self._size, len(second))
            return halves
        self._adapt(len(rows), time.monotonic() - started)
        return columns

    def _adapt(self, rows: int, seconds: float) -> None:
        if self._adapts and seconds < _QUICK_SECONDS:
            self._size = min(max(self._size, 2 * rows), self._most_rows)
        elif self._adapts and seconds > _SLOW_SECONDS:
            self._size = max(rows // 2, 1)
