"""ModelStreamInfer."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import AbstractContextManager, aclosing, nullcontext
from typing import NamedTuple

from corkage.api.kserve.proto_codec import RequestDecoder, encode_response, parse_request
from corkage.api.transport.grpc.methods import Metadata, Pieces, Received
from corkage.api.transport.grpc.statuses import code_and_text
from corkage.core.service import Service
from corkage.core.sessions import StreamSession
from corkage.errors import CorkageError
from corkage.servables.interface import FINAL_RESPONSE, InferRequest, InferResponse
from corkage.telemetry.counters import CallLabels
from corkage_client.wire import inference
from corkage_client.wire.raw_contents import field_header

# Reading pauses while this many requests are unanswered, and gRPC's flow control then holds the client back.
_MOST_IN_FLIGHT = 64
_INFER_RESPONSE_FIELD = 2
_CALLER = CallLabels("KServe", "gRPC", "ModelInferStream")

Replies = AsyncGenerator[Pieces, None]


class _Failure(NamedTuple):
    request_id: str
    error: Exception


# Replies, and then how they ended.
_Outbox = asyncio.Queue[Pieces | _Failure | None]


async def stream_infer(
    service: Service, decoder: RequestDecoder, requests: AsyncIterator[Received], metadata: Metadata
) -> Replies:
    """If the first message names a graph, one run of it lives for the stream. Otherwise each request stands alone."""
    first = await anext(requests, None)
    if first is None:
        return

    async def all_requests() -> AsyncIterator[Received]:
        yield first
        async for data in requests:
            yield data

    stream = _Stream(service, decoder, errors_end_it=metadata.get("triton_grpc_error") == "true")
    with await stream.conversation_for(first) as conversation:
        replies = (
            stream.run_session(conversation, all_requests()) if conversation else stream.answer_each(all_requests())
        )
        async with aclosing(replies):
            async for reply in replies:
                yield reply


class _Stream:
    def __init__(self, service: Service, decoder: RequestDecoder, *, errors_end_it: bool) -> None:
        self._service, self._decoder, self._errors_end_it = service, decoder, errors_end_it

    async def conversation_for(self, data: Received) -> AbstractContextManager[StreamSession | None]:
        try:
            message, _ = parse_request(data)
            return (
                await self._service.open_conversation(message.model_name, message.model_version, _CALLER)
                or nullcontext()
            )
        except CorkageError:
            return nullcontext()

    async def answer_each(self, requests: AsyncIterator[Received]) -> Replies:
        """Requests overlap, so that they can share batches, and their replies keep their order."""
        turns: asyncio.Queue[asyncio.Task[None] | None] = asyncio.Queue(_MOST_IN_FLIGHT)
        outboxes: dict[asyncio.Task[None], _Outbox] = {}

        async def answer(data: Received, outbox: _Outbox) -> None:
            async def forward(request: InferRequest) -> None:
                async with aclosing(self._service.stream(request)) as responses:
                    async for response in responses:
                        await outbox.put(_encode(response))

            await outbox.put(await self._attempt(data, forward))

        async def read() -> None:
            async for data in requests:
                # Room for a reply and the end, so that a single answer never waits here with its model leased.
                outbox: _Outbox = asyncio.Queue(2)
                outboxes[task := asyncio.create_task(answer(data, outbox))] = outbox
                await turns.put(task)
            await turns.put(None)

        reader = asyncio.create_task(read())
        try:
            while task := await turns.get():
                while isinstance(item := await outboxes[task].get(), list):
                    yield item
                del outboxes[task]
                if item:
                    yield self._error_reply(item)
        finally:
            for unfinished in (reader, *outboxes):
                unfinished.cancel()

    async def run_session(self, conversation: StreamSession, requests: AsyncIterator[Received]) -> Replies:
        """A bad message gets its error and the stream goes on. A failure within the graph ends it."""
        outbox: _Outbox = asyncio.Queue(1)

        async def read() -> None:
            async for data in requests:
                if failure := await self._attempt(data, conversation.send):
                    await outbox.put(failure if self._errors_end_it else self._error_reply(failure))
            conversation.end_input()

        async def write() -> None:
            try:
                async for response in conversation.responses():
                    await outbox.put(_encode(response))
                await outbox.put(None)
            except Exception as error:
                await outbox.put(_Failure("", error))

        tasks = asyncio.create_task(read()), asyncio.create_task(write())
        try:
            while isinstance(item := await outbox.get(), list):
                yield item
            if item:
                raise item.error
        finally:
            for task in tasks:
                task.cancel()

    async def _attempt(self, data: Received, handle: Callable[[InferRequest], Awaitable[None]]) -> _Failure | None:
        message, request, request_id = None, None, ""
        try:
            message, raw = parse_request(data)
            request_id = message.id
            request = self._decoder.decode(message, raw)
            request.call_labels = _CALLER
            await handle(request)
        except Exception as error:
            if message and not request:
                self._service.count_undecodable(message.model_name, message.model_version, _CALLER)
            return _Failure(request_id, error)
        return None

    def _error_reply(self, failure: _Failure) -> Pieces:
        if self._errors_end_it:
            raise failure.error
        failed = inference.ModelInferResponse(id=failure.request_id)
        failed.parameters[FINAL_RESPONSE].bool_param = True
        text = code_and_text(failure.error)[1]
        return [inference.ModelStreamInferResponse(error_message=text, infer_response=failed).SerializeToString()]


def _encode(response: InferResponse) -> Pieces:
    pieces = encode_response(response)
    return [field_header(_INFER_RESPONSE_FIELD, sum(map(len, pieces))), *pieces]
