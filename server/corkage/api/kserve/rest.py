"""KServe's inference over REST: `POST .../infer`, and `.../infer_stream` with server-sent events."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response

from corkage.api.inbox import Inbox
from corkage.api.inference import receive_request, stream_inference
from corkage.api.kserve import schemas
from corkage.api.kserve.json_codec import HEADER_LENGTH
from corkage.api.plain.codec import InferCodec
from corkage.api.transport.http.exchange import EVENT_HEADERS, HttpExchange
from corkage.api.transport.http.model_paths import Model, labelled, per_model
from corkage.api.transport.http.router import Route, in_a_task
from corkage.api.transport.http.statuses import error_event
from corkage.api.transport.messages import Pieces
from corkage.core.service import Service
from corkage.servables.interface import WANTS_EMPTY_FINAL_RESPONSE
from corkage.telemetry.counters import CallLabels

_MODEL = r"(?s)/v2/models/(.*?)(?:/versions/([^/]+))?"
_STREAM = CallLabels("KServe", "REST", "ModelInferStream")


def inference_routes(service: Service, inbox: Inbox) -> list[Route]:
    records = service.registry.records

    def infer(exchange: HttpExchange, name: str, version: str) -> None:
        if name not in records:
            name, version = labelled(records, name, version)
        inbox.add(InferCodec(exchange, name, version))

    async def infer_stream(exchange: HttpExchange, name: str, version: str) -> None:
        codec, has_started = InferCodec(exchange, *labelled(records, name, version)), False
        codec.is_streaming = True

        async def send_event(pieces: Pieces) -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                await exchange.start(200, EVENT_HEADERS)
            await exchange.write([b"data: ", *pieces, b"\n\n"])

        try:
            with service.call(_STREAM, exchange.memory) as call:
                request = await receive_request(service, call, codec)
                request.parameters = {**request.parameters, WANTS_EMPTY_FINAL_RESPONSE: True}
                await stream_inference(call, codec, request, send_event)
        except Exception as error:
            # Until the first event, a failure can still have a status of its own.
            if not has_started:
                raise
            await exchange.write([error_event(exchange.admission.failure(error))])
        await exchange.end()

    return [
        Route(re.compile(_MODEL + "/infer"), infer),
        Route(re.compile(_MODEL + "/infer_stream"), in_a_task(infer_stream)),
    ]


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
