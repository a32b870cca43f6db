"""`POST .../infer` as plain ASGI. FastAPI's routing and validation would cost more than the rest of a small request."""

import asyncio
from collections.abc import Callable

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from corkage.api.compression import Limit
from corkage.api.rest.bodies import Headers, compress, read_body, wanted_coding
from corkage.api.rest.departures import Departures
from corkage.api.rest.event_stream import send_events
from corkage.api.rest.infer_codec import HEADER_LENGTH, Decoded, decode_bare_tensor, decode_request, encode_response
from corkage.api.rest.statuses import error_body, status_and_text
from corkage.errors import CorkageError, InvalidRequest, brief
from corkage.servables.in_flight import Holding
from corkage.servables.interface import WANTS_EMPTY_FINAL_RESPONSE, InferResponse
from corkage.service import Service
from corkage.telemetry.counters import Caller

_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_JSON = (b"content-type", b"application/json")
_BINARY = (b"content-type", b"application/octet-stream")
# JSON of this size takes about a millisecond, which is long enough to keep it off the event loop.
_LARGE_JSON_BYTES = 2**19
_LARGE_OUTPUT_BYTES = 2**17
_LARGE_BODY_BYTES = 2**23
_SLICE_BYTES = 2**20
_INFER, _STREAM = Caller("KServe", "REST", "ModelInfer"), Caller("KServe", "REST", "ModelInferStream")

Pieces = list[bytes | memoryview]


class InferRoute:
    def __init__(self, service: Service) -> None:
        self._service, self._departures = service, Departures()
        self._max_bytes = service.settings.max_request_bytes
        self._body_limit = self._json_limit = Limit(self._max_bytes, "(--max_request_bytes)")
        if service.settings.max_json_bytes < self._max_bytes:
            advice = "of JSON (--max_json_bytes); send large tensors as binary data"
            self._json_limit = Limit(service.settings.max_json_bytes, advice)

    async def __call__(
        self, name: str, version: str, headers: Headers, receive: Receive, send: Send, *, streamed: bool
    ) -> None:
        try:
            caller = _STREAM if streamed else _INFER
            try:
                with Holding() as holding:
                    request, is_binary = await self._decode(name, version, headers, receive, holding)
            except CorkageError:
                self._service.count_undecodable(name, version, caller)
                raise
            request.caller = caller
            watched = self._departures.watch(receive)
            try:
                if streamed:
                    request.parameters = {**request.parameters, WANTS_EMPTY_FINAL_RESPONSE: True}
                    await send_events(self._service.stream(request), send)
                    return
                response = await self._service.infer(request)
            finally:
                if self._departures.forget(watched):
                    raise ClientDisconnect
            status, (reply_headers, pieces) = 200, await self._encode(response, is_binary, headers)
        except ClientDisconnect:
            return
        except Exception as error:
            status, text = status_and_text(error)
            reply_headers, pieces = ([], []) if status == 204 else ([_JSON], [error_body(text)])

        length = sum(map(len, pieces))
        reply_headers.insert(0, (b"content-length", b"%d" % length))
        await send({"type": "http.response.start", "status": status, "headers": reply_headers})
        if length < _LARGE_OUTPUT_BYTES:
            await send({"type": "http.response.body", "body": b"".join(pieces)})
            return
        for piece in pieces:
            # In slices, so that TLS never copies a whole tensor and a slow reader's progress can be seen.
            for start in range(0, len(piece), _SLICE_BYTES):
                part = memoryview(piece)[start : start + _SLICE_BYTES]
                await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body"})

    async def _decode(self, name: str, version: str, headers: Headers, receive: Receive, holding: Holding) -> Decoded:
        json_length = None
        if (given := headers.get(_HEADER_LENGTH)) is None:
            body = await read_body(receive, headers, self._json_limit, holding)
        else:
            if not given.isdigit() or len(given) > 18:
                actual = brief(given.decode("latin-1"))
                raise InvalidRequest(f"Invalid {HEADER_LENGTH} - Expected: a number of bytes; Actual: {actual}")
            json_length = int(given)
            body = await read_body(receive, headers, self._body_limit, holding, json_length)
            if json_length <= len(body):
                self._json_limit.check(json_length)
            if not json_length:
                ports = self._service.model_metadata(name, version, None)["inputs"]
                return decode_bare_tensor(name, version, body, ports, self._max_bytes)
        if (json_length or len(body)) < _LARGE_JSON_BYTES and len(body) < _LARGE_BODY_BYTES:
            return decode_request(name, version, body, json_length, self._max_bytes)
        return await asyncio.to_thread(decode_request, name, version, body, json_length, self._max_bytes)

    async def _encode(
        self, response: InferResponse, is_binary: Callable[[str], bool] | None, headers: Headers
    ) -> tuple[list[tuple[bytes, bytes]], Pieces]:
        as_json = sum([tensor.nbytes for tensor in response.outputs if not (is_binary and is_binary(tensor.name))])
        if as_json < _LARGE_OUTPUT_BYTES:
            text, tensors = encode_response(response, is_binary)
        else:
            text, tensors = await asyncio.to_thread(encode_response, response, is_binary)
        reply_headers = [_JSON] if tensors is None else [_BINARY, (_HEADER_LENGTH, b"%d" % len(text))]
        pieces: Pieces = [text] if tensors is None else [text, *tensors]
        if (accepted := headers.get(b"accept-encoding")) and (coding := wanted_coding(accepted)):
            reply_headers.append((b"content-encoding", coding))
            pieces = [await asyncio.to_thread(compress, pieces, coding)]
        return reply_headers, pieces
