"""ModelStreamInfer. Requests overlap, so that they can share batches, and their replies keep their order."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator

from corkage.api.grpc.infer_codec import decode_request, encode_response, parse_request
from corkage.api.grpc.methods import Metadata
from corkage.api.grpc.statuses import code_and_text
from corkage.service import Service
from corkage_client.wire import inference
from corkage_client.wire.raw_contents import field_header

# Reading pauses while this many replies are unsent, and gRPC's flow control then holds the client back.
_MOST_IN_FLIGHT = 64
_INFER_RESPONSE_FIELD = 2


async def stream_infer(
    service: Service, requests: AsyncIterator[bytes], metadata: Metadata
) -> AsyncGenerator[bytes, None]:
    errors_end_stream = metadata.get("triton_grpc_error") == "true"
    replies: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue(_MOST_IN_FLIGHT)
    unfinished: set[asyncio.Task[bytes]] = set()

    async def answer(data: bytes) -> bytes:
        request_id = ""
        try:
            message, raw = parse_request(data)
            request_id = message.id
            response = await service.infer(decode_request(message, raw, service.settings.max_request_bytes))
        except Exception as error:
            if errors_end_stream:
                raise
            failed = inference.ModelInferResponse(id=request_id)
            failed.parameters["triton_final_response"].bool_param = True
            text = code_and_text(error)[1]
            return inference.ModelStreamInferResponse(error_message=text, infer_response=failed).SerializeToString()
        response.parameters = {"triton_final_response": True}
        pieces = encode_response(response)
        return b"".join([field_header(_INFER_RESPONSE_FIELD, sum(map(len, pieces))), *pieces])

    async def read() -> None:
        async for data in requests:
            unfinished.add(task := asyncio.create_task(answer(data)))
            await replies.put(task)
        await replies.put(None)

    reader = asyncio.create_task(read())
    try:
        while task := await replies.get():
            yield await task
            unfinished.discard(task)
    finally:
        for pending in (reader, *unfinished):
            pending.cancel()
