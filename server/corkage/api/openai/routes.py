"""The routes of the OpenAI-style API."""

import re
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

import orjson
from fastapi import APIRouter
from pydantic import ValidationError

from corkage.api.inference import encode_reply
from corkage.api.openai import answers, schemas
from corkage.api.openai.models import model_list, model_object
from corkage.api.transport.http.exchange import JSON, HttpExchange, HttpResponse
from corkage.api.transport.http.router import Route
from corkage.api.transport.messages import Body, Pieces
from corkage.core.inference import Call
from corkage.core.service import Service
from corkage.errors import InvalidField, short_repr
from corkage.runtime.threads import offload_if_large
from corkage.telemetry.counters import OPENAI_CALL
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.json_parsing import parse_json

_ERRORS: dict[int | str, dict[str, Any]] = {status: {"model": schemas.ErrorReply} for status in ("4XX", "5XX")}


class _Endpoint(NamedTuple):
    name: str
    request: type[schemas.Request]
    answer: Callable[[Call, Any], Awaitable[answers.Reply]]
    reply: type[schemas.Schema]
    summary: str
    # Clients that are given /v3 as their base add a version of their own.
    prefixes: str = "/v1|/v3|/v3/v1"


_ENDPOINTS = (
    _Endpoint("embeddings", schemas.EmbeddingsRequest, answers.embeddings, schemas.EmbeddingsReply, "Embed texts"),
    _Endpoint("tokenize", schemas.TokenizeRequest, answers.tokenize, schemas.TokenizeReply, "Turn texts into ids"),
    _Endpoint(
        "rerank",
        schemas.RerankRequest,
        answers.rerank,
        schemas.RerankReply,
        "Order documents by how well they answer a query",
        # Cohere's two clients add /v1 and /v2 to whatever base they are given.
        prefixes="/v3|(?:/v1|/v3)?/v[12]",
    ),
)


def task_routes(service: Service) -> list[Route]:
    def route(endpoint: _Endpoint) -> Route:
        async def handle(exchange: HttpExchange) -> None:
            memory = exchange.memory
            with service.call(OPENAI_CALL, memory) as call:
                body = await exchange.read(exchange.admission.json_limit)
                budget = DecodeBudget(service.settings.max_request_bytes, memory.take)
                request = await offload_if_large(len(body), _parse, endpoint, body, budget, call)
                reply = await endpoint.answer(call, request)
            pieces = await encode_reply(_encode, reply, reply.about_bytes, memory)
            await exchange.respond(HttpResponse(200, [JSON], pieces))

        path = re.compile(f"(?:{endpoint.prefixes})/{endpoint.name}")
        return Route(path, handle, cancel_on_disconnect=True, needs_openai_key=True)

    return list(map(route, _ENDPOINTS))


def _parse(endpoint: _Endpoint, body: Body, budget: DecodeBudget, call: Call) -> schemas.Request:
    """Tells the call its model first, so that a request with a bad field counts as that model's failure."""
    document = parse_json(body, budget)
    if isinstance(document, dict) and isinstance(name := document.get("model"), str):
        # As in OVMS, an empty name stands for the model that is named after the route.
        call.name = name or endpoint.name
    try:
        return endpoint.request.model_validate(document)
    except ValidationError as failure:
        error = failure.errors()[0]
        field = str(error["loc"][0]) if error["loc"] else None
        if error["type"] == "missing":
            raise InvalidField(f"Invalid request - {field} is required", field) from None
        expected = re.sub(r"^(Value error, |Input should be )", "", error["msg"])
        expected = "a JSON object" if error["type"] == "model_type" else expected
        detail = f"Expected: {expected}; Actual: {short_repr(error['input'])}"
        raise InvalidField(f"Invalid {field or 'request'} - {detail}", field) from None


def _encode(reply: answers.Reply) -> Pieces:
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
        return model_object(service.registry.find(unquote(name)).settings.name)

    return router


def described_routes() -> APIRouter:
    """The routes of `task_routes` once more, only so that FastAPI puts them into the OpenAPI document."""
    router = APIRouter(responses=_ERRORS)
    for endpoint in _ENDPOINTS:

        async def described(body: endpoint.request) -> None: ...  # type: ignore[name-defined]

        for prefix in ("/v1", "/v3"):
            describe = router.post(f"{prefix}/{endpoint.name}", summary=endpoint.summary, response_model=endpoint.reply)
            describe(described)
    return router
