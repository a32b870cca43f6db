"""`POST .../infer` without FastAPI, whose routing and validation would cost more than the rest of a small request."""

import asyncio
import re
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import unquote

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Send

from corkage.api.kserve.event_stream import send_events
from corkage.api.kserve.json_codec import HEADER_LENGTH, Decoded, IsBinary, RequestDecoder
from corkage.api.kserve.json_response import encode_response
from corkage.api.transport.compression import Body, SizeLimit
from corkage.api.transport.http.bodies import Headers, compress, json_limit, read_body, wanted_coding
from corkage.api.transport.http.replies import JSON, HttpResponse, Pieces, error_reply, send_reply
from corkage.core.service import Service
from corkage.errors import CorkageError, InvalidRequest, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.servables.interface import WANTS_EMPTY_FINAL_RESPONSE, InferResponse
from corkage.telemetry.counters import CallLabels

_PATH = re.compile(r"/v2/models/(.*?)(?:/versions/([^/]+))?/infer(_stream)?/?", re.DOTALL)
_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_BINARY = (b"content-type", b"application/octet-stream")
# JSON of this size takes about a millisecond, which is long enough to keep it off the event loop.
_LARGE_JSON_BYTES = 2**19
_LARGE_OUTPUT_BYTES = 2**17
_LARGE_BODY_BYTES = 2**23
_LONGEST_REMEMBERED = 1024
_INFER, _STREAM = CallLabels("KServe", "REST", "ModelInfer"), CallLabels("KServe", "REST", "ModelInferStream")


class InferPath(NamedTuple):
    name: str
    version: str
    is_streamed: bool


def infer_target(raw_path: bytes) -> InferPath | None:
    return (_remembered_target if len(raw_path) < _LONGEST_REMEMBERED else _target)(raw_path)


def _target(raw_path: bytes) -> InferPath | None:
    match = _PATH.fullmatch(raw_path.decode("latin-1"))
    return InferPath(unquote(match[1]), unquote(match[2] or ""), bool(match[3])) if match else None


_remembered_target = lru_cache(maxsize=512)(_target)


class InferRoute:
    def __init__(self, service: Service) -> None:
        self._service, settings = service, service.settings
        self._decoder = RequestDecoder(settings.max_request_bytes)
        self._body_limit = SizeLimit(settings.max_request_bytes, "(--max_request_bytes)")
        self.json_limit = json_limit(settings)

    async def __call__(self, target: InferPath, headers: Headers, receive: Receive, send: Send) -> None:
        try:
            request, is_binary = await self._read(target, headers, receive)
            if target.is_streamed:
                request.call_labels, request.parameters = (
                    _STREAM,
                    {**request.parameters, WANTS_EMPTY_FINAL_RESPONSE: True},
                )
                await send_events(self._service.stream(request), send)
                return
            request.call_labels = _INFER
            reply = await _encode(await self._service.infer(request), is_binary, headers)
        except ClientDisconnect:
            return
        except Exception as error:
            reply = error_reply(error)
        await send_reply(reply, send)

    async def answer_small(self, target: InferPath, headers: Headers, body: bytes) -> HttpResponse:
        """For a body that is at hand, within every limit and not compressed."""
        try:
            try:
                request, is_binary = self._decode(target, body, _json_length(headers))
            except CorkageError:
                self._service.count_undecodable(target.name, target.version, _INFER)
                raise
            request.call_labels = _INFER
            return await _encode(await self._service.infer(request), is_binary, headers)
        except Exception as error:
            return error_reply(error)

    async def _read(self, target: InferPath, headers: Headers, receive: Receive) -> Decoded:
        try:
            json_length = _json_length(headers)
            with ByteReservation() as holding:
                limit = self.json_limit if json_length is None else self._body_limit
                body = await read_body(receive, headers, limit, holding, json_length or 0)
                if json_length and json_length <= len(body):
                    self.json_limit.check(json_length)
                is_small = (json_length or len(body)) < _LARGE_JSON_BYTES and len(body) < _LARGE_BODY_BYTES
                if is_small or json_length == 0:
                    return self._decode(target, body, json_length)
                return await asyncio.to_thread(self._decode, target, body, json_length)
        except CorkageError:
            self._service.count_undecodable(target.name, target.version, _STREAM if target.is_streamed else _INFER)
            raise

    def _decode(self, target: InferPath, body: Body, json_length: int | None) -> Decoded:
        name, version, _ = target
        if json_length == 0:
            ports = self._service.model_metadata(name, version, None)[1]["inputs"]
            return self._decoder.decode_bare_tensor(name, version, body, ports)
        return self._decoder.decode(name, version, body, json_length)


def _json_length(headers: Headers) -> int | None:
    if (given := headers.get(_HEADER_LENGTH)) is None:
        return None
    if not given.isdigit() or len(given) > 18:
        actual = short_repr(given.decode("latin-1"))
        raise InvalidRequest(f"Invalid {HEADER_LENGTH} - Expected: a number of bytes; Actual: {actual}")
    return int(given)


async def _encode(response: InferResponse, is_binary: IsBinary, headers: Headers) -> HttpResponse:
    as_json = 0
    for tensor in response.outputs:
        if not (is_binary and is_binary(tensor.name)):
            as_json += tensor.nbytes
    if as_json < _LARGE_OUTPUT_BYTES:
        text, tensors = encode_response(response, is_binary)
    else:
        text, tensors = await asyncio.to_thread(encode_response, response, is_binary)
    reply_headers = [JSON] if tensors is None else [_BINARY, (_HEADER_LENGTH, b"%d" % len(text))]
    pieces: Pieces = [text] if tensors is None else [text, *tensors]
    if (accepted := headers.get(b"accept-encoding")) and (coding := wanted_coding(accepted[:_LONGEST_REMEMBERED])):
        reply_headers.append((b"content-encoding", coding))
        pieces = [await asyncio.to_thread(compress, pieces, coding)]
    return 200, reply_headers, pieces
