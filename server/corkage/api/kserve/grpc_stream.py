"""ModelStreamInfer."""

import asyncio
from collections import deque
from typing import NamedTuple

from corkage.api.inference import receive_request, stream_inference, write_response
from corkage.api.kserve.proto_codec import ProtoCodec
from corkage.api.transport.grpc.methods import GrpcExchange
from corkage.api.transport.grpc.statuses import grpc_status
from corkage.api.transport.messages import Pieces
from corkage.core.inference import Call
from corkage.core.service import Service
from corkage.core.sessions import StreamSession
from corkage.runtime.byte_budget import ByteReservation
from corkage.servables.interface import FINAL_RESPONSE, InferRequest
from corkage.serving.registry import Choices
from corkage.telemetry.counters import CallLabels
from corkage_client.wire import inference
from corkage_client.wire.error_codes import ERROR_CODE
from corkage_client.wire.raw_contents import field_header

# Reading pauses while this many requests are unanswered, and gRPC's flow control then holds the client back.
_MOST_UNANSWERED = 64
# It also pauses while they hold this share of the budget, so that one unread stream leaves room for other clients.
_SHARE_OF_BUDGET = 1 / 4
_INFER_RESPONSE_FIELD = 2
_LABELS = CallLabels("KServe", "gRPC", "ModelInferStream")


class _Received(NamedTuple):
    call: Call
    codec: ProtoCodec
    # This is the error if the message could not be decoded.
    request: InferRequest | Exception


class InferStream:
    """If the first message names a graph, one run of it lives for the stream. Others share only their versions."""

    def __init__(self, service: Service, exchange: GrpcExchange) -> None:
        self._service, self._exchange = service, exchange
        self._errors_end_it = exchange.headers.get(b"triton_grpc_error") == b"true"
        self._open_calls: dict[Call, ProtoCodec] = {}
        self._writing, self._choices = asyncio.Lock(), Choices()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._tasks:
                if first := await self._receive(None):
                    session = StreamSession.open(first.call)
                    work = self._run_session(session, first) if session else self._answer_each(first)
                    del first
                    await work
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            for call in list(self._open_calls):
                self._close(call)

    async def _receive(self, session: StreamSession | None) -> _Received | None:
        """The next request, or None after the last. Requests are decoded in turn, so they are queued in order."""
        call = self._service.call(_LABELS, ByteReservation(self._exchange.admission.budget), self._choices)
        self._open_calls[call] = codec = ProtoCodec(self._exchange)
        self._exchange.message = await self._exchange.read(call.memory)
        if self._exchange.message is None:
            return None
        if session:
            call.join_session(session.replica)
        try:
            return _Received(call, codec, await receive_request(self._service, call, codec))
        except Exception as error:
            return _Received(call, codec, error)

    def _close(self, call: Call) -> None:
        call.finish(asyncio.CancelledError())
        call.memory.close()
        self._open_calls.pop(call, None)

    async def _answer_each(self, received: _Received | None) -> None:
        """Requests overlap, so that they can share batches, and their replies keep their order."""
        answers: deque[asyncio.Task[None]] = deque()
        most_bytes = self._exchange.admission.budget.limit * _SHARE_OF_BUDGET
        while received:
            answers.append(self._tasks.create_task(self._answer(received, answers[-1] if answers else None)))
            del received
            while answers and (
                answers[0].done()
                or len(answers) >= _MOST_UNANSWERED
                or sum([call.memory.request_size for call in self._open_calls]) >= most_bytes
            ):
                if not answers[0].done():
                    await asyncio.wait([answers[0]])
                answers.popleft()
            received = await self._receive(None)

    async def _answer(self, received: _Received, previous: asyncio.Task[None] | None) -> None:
        async def wait_for_turn() -> None:
            if previous and not previous.done():
                await asyncio.wait([previous])

        async def write_in_turn(pieces: Pieces) -> None:
            await wait_for_turn()
            await self._write_response(pieces)

        call, codec, request = received
        try:
            with call:
                if isinstance(request, Exception):
                    raise request
                await stream_inference(call, codec, request, codec.request_id, write_in_turn)
        except Exception as error:
            await wait_for_turn()
            await self._write_error(codec, error)
        # A request with no reply at all must not let later ones overtake earlier ones.
        await wait_for_turn()
        self._close(call)

    async def _run_session(self, session: StreamSession, received: _Received | None) -> None:
        """A bad message gets its error and the stream goes on. A failure within the graph ends the stream."""
        with session:
            self._tasks.create_task(self._feed(session, received))
            del received
            async for call, response, is_final in session.responses():
                if response:
                    codec = self._open_calls[call]
                    await write_response(call, codec, response, codec.request_id, self._write_response)
                if is_final:
                    self._close(call)

    async def _feed(self, session: StreamSession, received: _Received | None) -> None:
        while received:
            call, codec, request = received
            try:
                if isinstance(request, Exception):
                    raise request
                await session.send(call, request)
            except Exception as error:
                call.finish(error)
                self._close(call)
                await self._write_error(codec, error)
            del received, request
            received = await self._receive(session)
        session.end_input()

    async def _write_response(self, pieces: Pieces) -> None:
        await self._write([field_header(_INFER_RESPONSE_FIELD, sum(map(len, pieces))), *pieces])

    async def _write_error(self, codec: ProtoCodec, error: Exception) -> None:
        if self._errors_end_it:
            raise error
        _, text, trailers = grpc_status(self._exchange.admission.failure(error))
        failed = inference.ModelInferResponse(id=codec.request_id)
        failed.parameters[FINAL_RESPONSE].bool_param = True
        failed.parameters[ERROR_CODE].string_param = dict(trailers)[ERROR_CODE]
        reply = inference.ModelStreamInferResponse(error_message=text, infer_response=failed)
        await self._write([reply.SerializeToString()])

    async def _write(self, pieces: Pieces) -> None:
        async with self._writing:
            await self._exchange.write(pieces)
