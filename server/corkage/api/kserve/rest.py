"""KServe's inference over REST: `POST .../infer`, and `.../infer_stream` with server-sent events."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response

from corkage.api.inbox import Inbox
from corkage.api.kserve import schemas
from corkage.api.kserve.event_codec import EventCodec
from corkage.api.kserve.json_codec import HEADER_LENGTH
from corkage.api.plain.codec import InferCodec
from corkage.api.transport.http.exchange import HttpExchange
from corkage.api.transport.http.model_paths import MODEL_PATH, Model, labelled, per_model
from corkage.api.transport.http.router import Route
from corkage.core.service import Service


def inference_routes(service: Service, inbox: Inbox) -> list[Route]:
    records = service.registry.records

    def route(verb: str, codec: type[InferCodec]) -> Route:
        def hand_in(exchange: HttpExchange, name: str, version: str) -> None:
            if name not in records:
                name, version = labelled(records, name, version)
            inbox.add(codec(exchange, name, version))

        return Route(re.compile(f"{MODEL_PATH}/{verb}"), hand_in)

    return [route("infer", InferCodec), route("infer_stream", EventCodec)]


def described_routes() -> APIRouter:
    """The two routes above once more, only so that FastAPI puts them into the OpenAPI document."""
    route = per_model(router := APIRouter(), "/v2/models")
    binary = {"content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}
    files = dict.fromkeys(["image/*", "text/plain"], binary["content"]["application/octet-stream"])
    form = {"multipart/form-data": {"schema": {"type": "object"}}}
    extra = {"requestBody": {"content": binary["content"] | files | form}}
    answer = schemas.InferenceResponse | schemas.PlainResponse

    @route("POST", "/infer", response_model=answer, responses={200: binary}, openapi_extra=extra)
    async def infer(
        model: Model,
        body: schemas.InferenceRequest | dict[str, Any] | list[Any],
        json_length: Annotated[int | None, Header(alias=HEADER_LENGTH, ge=0)] = None,
        top_k: Annotated[int | None, Query(ge=1, description="Gives this many of the best classes.")] = None,
        softmax: Annotated[bool | None, Query(description="Turns the scores into probabilities.")] = None,
        output: Annotated[str | None, Query(description="The output with the scores, if several could be.")] = None,
    ) -> Any:
        """Runs the model. With binary tensors after the JSON, the header gives the length of the JSON.

        A file, a form, values by input name, and a list of records get a plain response.
        """

    @route("POST", "/infer_stream", response_class=Response, responses={200: {"content": {"text/event-stream": {}}}})
    async def infer_stream(model: Model, body: schemas.InferenceRequest) -> None:
        """Server-sent events: an inference response in each, until one has `triton_final_response` true."""

    return router
