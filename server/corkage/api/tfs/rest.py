"""The routes under /v1/models."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Request, Response

from corkage.api.sizing import offload_if_large
from corkage.api.tfs.json_codec import decode_request, encode_response
from corkage.api.tfs.signatures import API, SIGNATURES_TYPE, signatures
from corkage.api.transport.http.bodies import json_limit, read_body
from corkage.api.transport.http.model_paths import Model, per_model
from corkage.api.transport.http.replies import SlicedJson
from corkage.core.service import Service
from corkage.errors import CorkageError, NotFound
from corkage.runtime.byte_budget import ByteReservation
from corkage.servables.interface import InferRequest
from corkage.telemetry.counters import CallLabels

_PREDICT, _STATUS = CallLabels(API, "REST", "Predict"), CallLabels(API, "REST", "GetModelStatus")
_BODY = {"type": "object", "properties": {"instances": {"type": "array", "items": {}}, "inputs": {}}}
# Converting this much takes about a millisecond.
_LARGE_BYTES = 2**16


def tfs_routes(service: Service) -> APIRouter:
    router, started_at = APIRouter(), int(time.time())
    route = per_model(router, "/v1/models", with_labels=True)

    def as_openai_model(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started_at, "owned_by": "corkage"}

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        """KServe v1's list, and in `data` the one that OVMS gives here. Their keys do not collide."""
        names = sorted(name for name, record in service.registry.records.items() if record.versions)
        return {"models": names, "object": "list", "data": list(map(as_openai_model, names))}

    @route("POST", ":predict", openapi_extra={"requestBody": {"content": {"application/json": {"schema": _BODY}}}})
    async def predict(model: Model, request: Request) -> Response:
        """`instances` gives rows and gets `predictions`. `inputs` gives columns and gets `outputs`."""
        settings = service.settings
        try:
            with ByteReservation() as holding:
                body = await read_body(request.receive, dict(request.scope["headers"]), json_limit(settings), holding)
            arguments = bytes(body), service.registry.find(*model).info.inputs, settings.max_request_bytes
            inputs, by_rows, signature = await offload_if_large(len(body), _LARGE_BYTES, decode_request, *arguments)
        except CorkageError:
            service.count_undecodable(*model, _PREDICT)
            raise
        del body, arguments
        call = InferRequest(*model, inputs, call_labels=_PREDICT, signature_name=signature)
        outputs = (await service.infer(call)).outputs
        if sum(tensor.nbytes for tensor in outputs) < _LARGE_BYTES:
            return SlicedJson(encode_response(outputs, by_rows))
        return SlicedJson(await asyncio.to_thread(encode_response, outputs, by_rows))

    @route("POST", ":classify", include_in_schema=False)
    @route("POST", ":regress", include_in_schema=False)
    @route("POST", ":explain", include_in_schema=False)
    async def other_verbs() -> None:
        raise NotFound(":classify, :regress and :explain are not supported; use :predict")

    @route("GET", "/metadata")
    async def signature_metadata(model: Model) -> dict[str, Any]:
        version, described = signatures(service, *model, "REST")
        return {
            "modelSpec": {"name": model.name, "signatureName": "", "version": version},
            "metadata": {"signature_def": {"@type": SIGNATURES_TYPE, **described}},
        }

    @route("GET", "")
    async def model_status(model: Model) -> dict[str, Any]:
        """TensorFlow Serving's status, with the keys that KServe v1 and OVMS give here."""
        versions = service.version_statuses(*model, _STATUS)
        is_ready = any(version["state"] == "AVAILABLE" for version in versions)
        return {"model_version_status": versions, "name": model.name, "ready": is_ready, **as_openai_model(model.name)}

    return router
