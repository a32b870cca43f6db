"""The routes of the OpenAI-style API."""

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Annotated, Any, NamedTuple
from urllib.parse import unquote

import orjson
from fastapi import APIRouter, Form, Response
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from corkage.api.inference import encoded
from corkage.api.openai import audio, completions, encoders, images, responses, schemas, text_schemas
from corkage.api.openai.errors import error_object
from corkage.api.openai.forms import parse_form
from corkage.api.openai.models import model_list, model_object
from corkage.api.openai.replies import Context, EventStream, FileReply, JsonReply, Reply
from corkage.api.transport.http.exchange import EVENT_HEADERS, JSON, MODEL_VERSION, HttpExchange, HttpResponse
from corkage.api.transport.http.router import Route, in_a_task
from corkage.api.transport.messages import Body, Pieces
from corkage.core.inference import Call
from corkage.core.service import Service
from corkage.errors import InvalidField, short_repr
from corkage.runtime.threads import offload_if_large
from corkage.serving.records import Records
from corkage.serving.resolution import resolve, split_label
from corkage.serving.routing import VersionLabel
from corkage.telemetry.counters import OPENAI_CALL, OPENAI_STREAM
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.json_parsing import parse_json

_ERRORS: dict[int | str, dict[str, Any]] = {status: {"model": schemas.ErrorReply} for status in ("4XX", "5XX")}
# Checking a body against its schema takes about this many times as long as decoding a tensor of its size.
_CHECKING_WORK = 8


class _Endpoint(NamedTuple):
    name: str
    request: type[schemas.Request]
    answer: Callable[[Context, Any], Awaitable[Reply]]
    summary: str
    # Without this, the reply is as OpenAI describes it.
    reply: type[schemas.OpenAiSchema] | None = None
    # Clients that are given /v3 as their base add a version of their own.
    prefixes: str = "/v1|/v3|/v3/v1"

    @property
    def takes_form(self) -> bool:
        return issubclass(self.request, schemas.FormRequest)


_ENDPOINTS = (
    _Endpoint("chat/completions", text_schemas.ChatRequest, completions.chat_completions, "Answer a chat"),
    _Endpoint("completions", text_schemas.CompletionRequest, completions.completions, "Continue a text"),
    _Endpoint("responses", text_schemas.ResponsesRequest, responses.responses, "Answer a chat, as a list of items"),
    _Endpoint("embeddings", schemas.EmbeddingsRequest, encoders.embeddings, "Embed texts", schemas.EmbeddingsReply),
    _Endpoint("tokenize", schemas.TokenizeRequest, encoders.tokenize, "Turn texts into ids", schemas.TokenizeReply),
    _Endpoint(
        "rerank",
        schemas.RerankRequest,
        encoders.rerank,
        "Order documents by how well they answer a query",
        schemas.RerankReply,
        # Cohere's two clients add /v1 and /v2 to whatever base they are given.
        prefixes="/v3|(?:/v1|/v3)?/v[12]",
    ),
    _Endpoint("audio/transcriptions", audio.TranscriptionRequest, audio.transcriptions, "Write speech down"),
    _Endpoint("audio/translations", audio.TranscriptionRequest, audio.translations, "Write speech down in English"),
    _Endpoint("audio/speech", audio.SpeechRequest, audio.speech, "Read a text aloud"),
    _Endpoint("images/generations", images.ImageRequest, images.generations, "Make images"),
    _Endpoint("images/edits", images.ImageEditRequest, images.generations, "Change an image"),
)


def task_routes(service: Service) -> list[Route]:
    return [
        Route(
            re.compile(f"(?:{endpoint.prefixes})/{endpoint.name}"),
            in_a_task(partial(_handle, service, endpoint)),
            needs_openai_key=True,
        )
        for endpoint in _ENDPOINTS
    ]


async def _handle(service: Service, endpoint: _Endpoint, exchange: HttpExchange) -> None:
    memory, admission = exchange.memory, exchange.admission
    with service.call(OPENAI_CALL, memory) as call:
        context = Context(call, service.settings, DecodeBudget(service.settings.max_request_bytes, memory.take))
        body = await exchange.read(admission.tensor_limit if endpoint.takes_form else admission.json_limit)
        content_type = exchange.headers.get(b"content-type", b"")
        work, records = _CHECKING_WORK * len(body), service.registry.records
        request = await offload_if_large(work, _parse, endpoint, content_type, body, context, records)
        del body
        if isinstance(reply := await endpoint.answer(context, request), EventStream):
            return await _stream(exchange, reply, context)
    if isinstance(reply, FileReply):
        headers = [(b"content-type", reply.media_type.encode()), _version_header(call)]
        return await exchange.respond(HttpResponse(200, headers, [reply.content]))
    pieces = await encoded(reply.about_bytes, memory, _encode, reply)
    return await exchange.respond(HttpResponse(200, [JSON, _version_header(call)], pieces))


def _version_header(call: Call) -> tuple[bytes, bytes]:
    assert call.replica
    return MODEL_VERSION.encode(), b"%d" % call.replica.loaded.version


async def _stream(exchange: HttpExchange, stream: EventStream, context: Context) -> None:
    async with aclosing(stream.events) as events:
        first = await anext(events)
        await exchange.start(200, [*EVENT_HEADERS, _version_header(context.call)])
        await exchange.write([first])
        try:
            async for each in events:
                await exchange.write([each])
        except Exception as error:
            context.call.finish(error)
            await exchange.write([stream.failure(error_object(exchange.admission.failure(error)))])
    await exchange.end()


def _parse(endpoint: _Endpoint, content_type: bytes, body: Body, context: Context, records: Records) -> schemas.Request:
    """Tells the call its model first, so that a request with a bad field counts as that model's failure."""
    call, budget = context.call, context.budget
    document = parse_form(content_type, body, budget) if endpoint.takes_form else parse_json(body, budget)
    if isinstance(document, dict) and isinstance(name := document.get("model"), str):
        # As in OVMS, an empty name stands for the model that is named after the route.
        call.name, call.version = _name_and_version(records, name or endpoint.name)
    try:
        request = endpoint.request.model_validate(document)
    except ValidationError as failure:
        raise _invalid_field(failure.errors()[0]) from None
    call.labels = OPENAI_STREAM if getattr(request, "stream", False) else OPENAI_CALL
    return request


def _invalid_field(error: ErrorDetails) -> InvalidField:
    field = str(error["loc"][0])[:200] if error["loc"] else None
    place = "".join(f"[{each}]" if isinstance(each, int) else f".{each[:200]}" for each in error["loc"])[1:]
    if error["type"] == "missing":
        return InvalidField(f"Invalid request - {place} is required", field)
    if error["type"] == "extra_forbidden":
        return InvalidField(f"Invalid request - the field {short_repr(field)} is not supported", field)
    expected = re.sub(r"^(Value error, (expected )?|Input should be |\w+ should (have )?)", "", error["msg"])
    expected = "a JSON object" if error["type"] == "model_type" else expected
    return InvalidField(
        f"Invalid {place or 'request'} - Expected: {expected}; Actual: {short_repr(error['input'])}", field
    )


def _encode(reply: JsonReply) -> Pieces:
    return [orjson.dumps(reply.document(), option=orjson.OPT_SERIALIZE_NUMPY)]


def model_routes(service: Service) -> APIRouter:
    """TensorFlow Serving's routes answer these calls under /v1."""
    router = APIRouter(responses=_ERRORS)

    @router.get("/v3/models")
    @router.get("/v3/v1/models", include_in_schema=False)
    async def list_openai_models() -> dict[str, Any]:
        return model_list(service)

    @router.get("/v3/models/{name:path}")
    @router.get("/v3/v1/models/{name:path}", include_in_schema=False)
    async def openai_model(name: str) -> dict[str, Any]:
        records = service.registry.records
        resolve(records, *_name_and_version(records, unquote(name)))
        return model_object(unquote(name))

    return router


def _name_and_version(records: Records, model: str) -> tuple[str, str]:
    name, tag = split_label(records, model, ":")
    return name, tag if tag.isascii() and tag.isdigit() else VersionLabel(tag)


def described_routes() -> APIRouter:
    """The routes of `task_routes` once more, only so that FastAPI puts them into the OpenAPI document."""
    router = APIRouter(responses=_ERRORS)
    for endpoint in _ENDPOINTS:
        kind: Any = (
            Annotated[endpoint.request, Form(media_type="multipart/form-data")]
            if endpoint.takes_form
            else endpoint.request
        )

        async def described(body: kind) -> None: ...

        reply: dict[str, Any] = {"response_model": endpoint.reply} if endpoint.reply else {"response_class": Response}
        for prefix in ("/v1", "/v3"):
            router.post(f"{prefix}/{endpoint.name}", summary=endpoint.summary, **reply)(described)
    return router
