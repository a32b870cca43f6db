"""Sends blocks to a model in batches, a few at once, and gives the answers in order."""

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from corkage.cli.scoring.blocks import Block
from corkage.errors import CorkageError
from corkage_client import Client, InvalidRequest, ServerFailure
from corkage_client._tables.answers import (
    answer_columns,
    batch_of,
    check_empty_cells,
    fixed_rows,
    has_empty_cells,
    joined,
    rows_of,
)
from corkage_client._tables.classes import Ranking, class_names_in
from corkage_client._tables.frames import Columns
from corkage_client._tables.matching import Ports
from corkage_client.wire.parameters import CLASS_NAMES

# The server has its next request while this process reads and writes.
_REQUESTS_AT_ONCE = 3
# A batch grows while it is answered within the first time, and shrinks if it takes longer than the second.
_QUICK_SECONDS, _SLOW_SECONDS = 0.25, 2


class Question(NamedTuple):
    """What is asked of every batch."""

    model: str
    version: str | None
    ports: Ports
    outputs: Sequence[str]
    ranking: Ranking | None


class Scorer:
    def __init__(self, client: Client, question: Question, batch_size: int | None) -> None:
        self._client, self._question, self.version = client, question, question.version
        fixed = fixed_rows(question.ports) or batch_size
        self._size, self._adapts, self._most_rows = fixed or 1, not fixed, 2**31

    def scored(self, blocks: Iterable[Block]) -> Iterator[tuple[Any, Columns]]:
        """Some rows of a block, and the answer's columns for them."""
        running: deque[tuple[Any, Future[Columns]]] = deque()
        pool, at_once = ThreadPoolExecutor(_REQUESTS_AT_ONCE), 1
        try:
            for block in blocks:
                start = 0
                while start < block.cells.rows:
                    stop = min(start + self._size, block.cells.rows)
                    running.append((block.kept[start:stop], pool.submit(self._score, block, start, stop)))
                    start = stop
                    if len(running) == at_once:
                        kept, answer = running.popleft()
                        yield kept, answer.result()
                        # The first answer has settled the version, which weights would otherwise draw for each batch.
                        at_once = _REQUESTS_AT_ONCE
            yield from ((kept, answer.result()) for kept, answer in running)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _score(self, block: Block, start: int, stop: int) -> Columns:
        model, _, ports, outputs, ranking = self._question
        batch, started = batch_of(block.inputs, start, stop, ports), time.monotonic()
        try:
            answer = self._client.infer(
                model, batch, version=self.version, outputs=outputs, parameters={CLASS_NAMES: True}
            )
        except (InvalidRequest, ServerFailure) as error:
            if stop - start == 1:
                raise CorkageError(f"{block.cells.row_name(start)}: {error}") from None
            # Halving finds the row that is at fault. If both halves pass, the model takes no more rows than those.
            middle = (start + stop) // 2
            halves = joined([self._score(block, start, middle), self._score(block, middle, stop)])
            self._size = self._most_rows = min(self._size, stop - middle)
            return halves
        self._adapt(stop - start, time.monotonic() - started)
        self.version, rows = answer.model_version or self.version, rows_of(answer, stop - start, ports)
        whole = self._client.infer(model, batch, version=self.version) if outputs and has_empty_cells(batch) else answer
        check_empty_cells(block.cells, block.matches, block.inputs, whole, range(start, stop))
        return answer_columns(rows, class_names_in(answer.parameters), ranking)

    def _adapt(self, rows: int, seconds: float) -> None:
        if self._adapts and seconds < _QUICK_SECONDS:
            self._size = min(max(self._size, 2 * rows), self._most_rows)
        elif self._adapts and seconds > _SLOW_SECONDS:
            self._size = max(rows // 2, 1)
