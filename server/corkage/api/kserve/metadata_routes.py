"""KServe's metadata routes, and ours for devices."""

from typing import Any

from fastapi import APIRouter

from corkage.api.kserve import schemas
from corkage.api.transport.http.model_paths import Model, per_model
from corkage.core.service import Service
from corkage.telemetry.counters import CallLabels


def model_routes(service: Service) -> APIRouter:
    router = APIRouter()
    route = per_model(router, "/v2/models")

    @router.get("/v2", response_model=schemas.ServerMetadata)
    async def server_metadata() -> Any:
        return service.server_metadata()

    @router.get("/v2/devices")
    async def devices() -> dict[str, Any]:
        """Each device with its properties."""
        return await service.devices()

    @router.get("/v2/models/stats")
    async def all_statistics() -> dict[str, Any]:
        """Triton's statistics, for every model."""
        return await service.statistics()

    @route("GET", "/stats")
    async def model_statistics(model: Model) -> dict[str, Any]:
        """Triton's statistics, for one version or for each."""
        return await service.statistics(*model)

    @route("GET", "/ready")
    async def model_ready(model: Model) -> dict[str, str | bool]:
        service.require_model_ready(*model, CallLabels("KServe", "REST", "ModelReady"))
        return {"name": model.name, "ready": True}

    @route("GET", "/config")
    async def model_config(model: Model) -> dict[str, Any]:
        """The model in the form of Triton's ModelConfig."""
        return await service.model_config(*model)

    @route("GET", "/runtime")
    async def model_runtime(model: Model) -> dict[str, Any]:
        """The backend, devices, properties and ports in effect, read back from the engine."""
        return await service.model_runtime(*model)

    @route("GET", "", response_model=schemas.ModelMetadataJson, response_model_exclude_none=True)
    async def model_metadata(model: Model) -> Any:
        return (await service.model_metadata(*model, CallLabels("KServe", "REST", "ModelMetadata")))[1]

    return router
