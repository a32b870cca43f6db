"""A client's stream to a graph, over which one run of the graph lives for many requests."""

import time
from collections.abc import AsyncGenerator
from typing import Self

from corkage.core.inference import Call, log_failure
from corkage.errors import InferenceFailed
from corkage.servables.interface import InferRequest, InferResponse, Session
from corkage.serving.replica import Replica
from corkage.telemetry.counters import CallLabels


class StreamSession:
    """Keeps its lease on the version that the stream began with to the end, even past a reload."""

    def __init__(self, replica: Replica, session: Session, labels: CallLabels) -> None:
        self.replica, self._session, self._labels = replica.lease(), session, labels
        self._opened_at, self.end_input = time.monotonic(), session.end_input
        # Each unanswered request has its call here, by the request's identity.
        self._calls: dict[int, Call] = {}

    @classmethod
    def open(cls, first: Call) -> Self | None:
        """Gives None unless the call's servable keeps state from one request of a stream to the next."""
        if not (first.replica and (session := first.replica.servable.open_session())):
            return None
        opened = cls(first.replica, session, first.labels)
        first.join_session(opened.replica)
        return opened

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()
        self.replica.counters.graph_runs[self._labels].add(time.monotonic() - self._opened_at)
        self.replica.release()

    async def send(self, call: Call, request: InferRequest) -> None:
        self._calls[id(request)] = call
        try:
            await call.prepare(request)
            await self._session.send(request)
        except Exception:
            del self._calls[id(request)]
            raise

    async def responses(self) -> AsyncGenerator[tuple[Call, InferResponse | None, bool], None]:
        """Each response with its call, and whether it is that call's last. The last may be None."""
        try:
            async for item in self._session.items():
                call = self._calls.pop(id(item.request)) if item.is_final else self._calls[id(item.request)]
                yield call, await call.respond(item), item.is_final
        except Exception as error:
            if isinstance(error, InferenceFailed):
                log_failure(self.replica.loaded.settings.name, error)
            self.replica.counters.events["graph_error", self._labels] += 1
            raise
