"""MLflow's `POST /invocations`. The model's own process reads the body and writes the reply, with MLflow's code."""

import re
from collections.abc import Awaitable, Sequence
from typing import Any

from fastapi import APIRouter

from corkage.api.inbox import Inbox
from corkage.api.inference import Codec
from corkage.api.transport.http.exchange import JSON, HttpExchange
from corkage.api.transport.http.model_paths import MODEL_PATH, Model, labelled, per_model
from corkage.api.transport.http.router import Route
from corkage.api.transport.messages import Body, Pieces
from corkage.errors import InvalidRequest
from corkage.servables.interface import InferRequest, InferResponse
from corkage.servables.python.declarations import INVOCATION
from corkage.serving.records import Records
from corkage.telemetry.counters import CallLabels
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor


class InvocationCodec(Codec):
    labels = CallLabels("MLflow", "REST", "Invocations")
    exchange: HttpExchange

    def __init__(self, exchange: HttpExchange, name: str, version: str) -> None:
        self.exchange, self.model_name, self.model_version = exchange, name, version

    def read(self) -> Awaitable[Body]:
        return self.exchange.read(self.exchange.admission.json_limit)

    def parse(self, body: Body, budget: DecodeBudget) -> Tensor:
        budget.reserve(len(body))
        return Tensor.from_elements("body", [bytes(body)])

    def decode(self, parsed: Tensor, ports: Ports, budget: DecodeBudget) -> InferRequest:
        content_type = self.exchange.headers.get(b"content-type", b"").decode("latin-1")
        # curl calls whatever it posts a form, unless it is told otherwise.
        is_stated = content_type not in ("", "application/x-www-form-urlencoded")
        return InferRequest(
            self.model_name, [parsed], (), {INVOCATION: content_type if is_stated else "application/json"}
        )

    def encode(self, response: InferResponse, ids: Sequence[str]) -> list[Pieces]:
        return [[*response.outputs[0].elements()]]

    def send(self, reply: Pieces) -> None:
        self.exchange.respond_soon(200, [JSON], reply)


def invocation_routes(records: Records, inbox: Inbox) -> list[Route]:
    def of_model(exchange: HttpExchange, name: str, version: str) -> None:
        inbox.add(InvocationCodec(exchange, *labelled(records, name, version)))

    def of_the_only_one(exchange: HttpExchange) -> None:
        of_model(exchange, _only_model(records), "")

    return [
        Route(re.compile("/invocations"), of_the_only_one),
        Route(re.compile(f"{MODEL_PATH}/invocations"), of_model),
    ]


def _only_model(records: Records) -> str:
    """A model that is not loaded could be MLflow's too, and must not lose its callers to another."""
    names = [
        name
        for name, record in records.items()
        if record.is_desired and (not record.default or record.default.info.description.get("answers_invocations"))
    ]
    if len(names) != 1:
        raise InvalidRequest(
            f"Invalid request URL - /invocations needs exactly one model that may be MLflow's, and there are "
            f"{len(names)}; call /v2/models/NAME/invocations"
        )
    return names[0]


def described_routes() -> APIRouter:
    """The routes above once more, only so that FastAPI puts them into the OpenAPI document."""
    router = APIRouter()

    @per_model(router, "/v2/models")("POST", "/invocations")
    async def invocations(model: Model, body: dict[str, Any]) -> Any:
        """Calls an MLflow model as MLflow's own server would."""

    @router.post("/invocations")
    async def invocations_of_the_only_model(body: dict[str, Any]) -> Any:
        """The same, for the server's only MLflow model."""

    return router
