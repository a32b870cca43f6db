"""Streamed answers: a reply as a response, and a stream that keeps one run of a graph."""

import time
from collections.abc import AsyncGenerator
from typing import Self

from corkage.core.shared_tensors import read_shared_inputs, write_shared_outputs
from corkage.errors import InvalidRequest, short_repr
from corkage.repository.registry import Replica
from corkage.servables.interface import (
    FINAL_RESPONSE,
    TIMESTAMP,
    WANTS_EMPTY_FINAL_RESPONSE,
    InferRequest,
    InferResponse,
    Session,
    StreamItem,
)
from corkage.servables.outputs import check_wanted, select
from corkage.telemetry.counters import CallLabels
from corkage.tensors.shared_memory import SharedMemoryRegistry


class StreamSession:
    """A client's stream to one instance, which it keeps to the end, even past a reload."""

    def __init__(
        self,
        name: str,
        instance: Replica,
        session: Session,
        call_labels: CallLabels,
        regions: SharedMemoryRegistry,
    ) -> None:
        self._regions = regions
        self._name, self._instance, self._session, self._call_labels = name, instance, session, call_labels
        self._counters, self._opened_at = instance.counters, time.monotonic()
        # When each unanswered request came. The session keeps it alive until its final reply.
        self._started: dict[int, float] = {}
        self.end_input = session.end_input

    def __enter__(self) -> Self:
        self._instance.lease()
        return self

    def __exit__(self, *_: object) -> None:
        self._session.close()
        for started in self._started.values():
            self._counters.failed[self._call_labels].add(time.monotonic() - started)
        self._counters.graph_runs[self._call_labels].add(time.monotonic() - self._opened_at)
        self._instance.release()

    async def send(self, request: InferRequest) -> None:
        self._started[id(request)] = time.monotonic()
        try:
            if request.model_name != self._name or request.model_version not in (
                "",
                "0",
                str(self._instance.loaded.version),
            ):
                raise InvalidRequest(
                    f"Invalid model name or version - Expected: {self._name!r} version "
                    f"{self._instance.loaded.version}, as "
                    f"the stream began; "
                    f"Actual: {short_repr(request.model_name)} version {short_repr(request.model_version)}"
                )
            check_wanted(request.outputs, self._instance.servable)
            await read_shared_inputs(request, self._regions)
            await self._session.send(request)
        except Exception:
            self._counters.failed[self._call_labels].add(time.monotonic() - self._started.pop(id(request)))
            self._counters.events["requests_rejected", self._call_labels] += 1
            raise

    async def responses(self) -> AsyncGenerator[InferResponse, None]:
        try:
            async for reply in self._session.replies():
                if reply.is_final:
                    self._counters.succeeded[self._call_labels].add(
                        time.monotonic() - self._started.pop(id(reply.request))
                    )
                if response := await as_response(reply, self._instance, self._regions):
                    yield response
        except Exception:
            self._counters.events["graph_error", self._call_labels] += 1
            raise


async def as_response(reply: StreamItem, instance: Replica, regions: SharedMemoryRegistry) -> InferResponse | None:
    request = reply.request
    outputs = select(reply.outputs, request.outputs, instance.servable, is_whole=False)
    # OVMS's clients take every reply for an output, so one that only marks the end has to be asked for.
    if not outputs and not (reply.is_final and request.parameters.get(WANTS_EMPTY_FINAL_RESPONSE)):
        return None
    instance.counters.events["responses", request.call_labels] += bool(outputs)
    parameters: dict[str, int] = {FINAL_RESPONSE: reply.is_final}
    if reply.timestamp is not None:
        parameters[TIMESTAMP] = reply.timestamp
    response = InferResponse(request.model_name, str(instance.loaded.version), request.id, outputs, parameters)
    await write_shared_outputs(request, response, regions)
    return response
