"""The routes under /v1/models."""

import re
from typing import Any

from fastapi import APIRouter

from corkage.api.inbox import Inbox
from corkage.api.openai.models import model_list, model_object
from corkage.api.tfs.json_codec import PredictJsonCodec
from corkage.api.tfs.signatures import API, SIGNATURES_TYPE, signatures
from corkage.api.transport.http.exchange import HttpExchange
from corkage.api.transport.http.model_paths import Model, per_model
from corkage.api.transport.http.router import Route
from corkage.core.service import Service
from corkage.errors import NotKnown
from corkage.serving.routing import OptionalLabel
from corkage.telemetry.counters import CallLabels

_STATUS = CallLabels(API, "REST", "GetModelStatus")
_BODY = {"type": "object", "properties": {"instances": {"type": "array", "items": {}}, "inputs": {}}}
_PREDICT_PATH = re.compile(r"(?s)/v1/models/(.*?)(?:/versions/([^/]+)|/labels/([^/]+))?:predict")


def predict_route(inbox: Inbox) -> Route:
    def predict(exchange: HttpExchange, name: str, version: str, label: str) -> None:
        inbox.add(PredictJsonCodec(exchange, name, version or (label and OptionalLabel(label))))

    return Route(_PREDICT_PATH, predict)


def tfs_routes(service: Service) -> APIRouter:
    route = per_model(router := APIRouter(), "/v1/models", takes_any_label=True)

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """KServe v1's list, and in `data` the one that OVMS gives here. Their keys do not collide."""
        listed = model_list(service)
        return {"models": [model["id"] for model in listed["data"]], **listed}

    @route("POST", ":predict", openapi_extra={"requestBody": {"content": {"application/json": {"schema": _BODY}}}})
    async def predict(model: Model) -> Any:
        """`instances` gives rows and gets `predictions`. `inputs` gives columns and gets `outputs`."""
        # This only puts `predict_route` into the OpenAPI document.

    @route("POST", ":classify", include_in_schema=False)
    @route("POST", ":regress", include_in_schema=False)
    @route("POST", ":explain", include_in_schema=False)
    async def other_verbs() -> None:
        raise NotKnown(":classify, :regress and :explain are not supported; use :predict")

    @route("GET", "/metadata")
    async def signature_metadata(model: Model) -> dict[str, Any]:
        version, described = await signatures(service, *model, "REST")
        return {
            "modelSpec": {"name": model.name, "signatureName": "", "version": version},
            "metadata": {"signature_def": {"@type": SIGNATURES_TYPE, **described}},
        }

    @route("GET", "")
    async def model_status(model: Model) -> dict[str, Any]:
        """TensorFlow Serving's status, with the keys that KServe v1 and OVMS give here."""
        versions = service.version_statuses(*model, _STATUS)
        is_ready = any(version["state"] == "AVAILABLE" for version in versions)
        return {"model_version_status": versions, "name": model.name, "ready": is_ready, **model_object(model.name)}

    return router
