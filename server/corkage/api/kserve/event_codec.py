"""`.../infer_stream`: any request of `.../infer`, answered with server-sent events."""

from typing import Any

from corkage.api.plain.codec import InferCodec
from corkage.api.transport.http.exchange import EVENT_HEADERS, HttpExchange
from corkage.api.transport.http.statuses import error_event
from corkage.api.transport.messages import Pieces
from corkage.servables.interface import WANTS_EMPTY_FINAL_RESPONSE, InferRequest
from corkage.telemetry.counters import CallLabels
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.ports import Ports


class EventCodec(InferCodec):
    labels = CallLabels("KServe", "REST", "ModelInferStream")
    is_streaming, _has_started = True, False

    def decode(self, parsed: Any, ports: Ports, budget: DecodeBudget) -> InferRequest:
        request = super().decode(parsed, ports, budget)
        request.parameters = {**request.parameters, WANTS_EMPTY_FINAL_RESPONSE: True}
        return request

    async def write(self, reply: Pieces) -> None:
        if not self._has_started:
            self._has_started = True
            await self.exchange.start(200, EVENT_HEADERS)
        await self.exchange.write(_event(reply))

    def send(self, reply: Pieces) -> None:
        if self._has_started:
            self.exchange.run(HttpExchange.end)
        else:
            self.exchange.respond_soon(200, EVENT_HEADERS, _event(reply))

    def fail(self, error: Exception) -> None:
        """Until the first event, a failure can still have a status of its own."""
        if self._has_started and not self.exchange.disconnected:
            self.exchange.run(_end_with, error_event(self.exchange.admission.failure(error)))
        else:
            self.exchange.fail(error)


def _event(reply: Pieces) -> Pieces:
    return [b"data: ", *reply, b"\n\n"]


async def _end_with(exchange: HttpExchange, event: bytes) -> None:
    await exchange.write([event])
    await exchange.end()
