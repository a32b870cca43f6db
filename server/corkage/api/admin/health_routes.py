"""Liveness, readiness and metrics."""

from fastapi import APIRouter, Response

from corkage.core.service import Service
from corkage.errors import Overloaded

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


def probe_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/v2/health/live")
    async def server_live() -> dict[str, bool]:
        """200 while the process runs."""
        # OVMS sends no body here, but KServe's own client reads one.
        return {"live": True}

    @router.get("/v2/health/ready")
    async def server_ready() -> dict[str, bool]:
        """200 once every model has been tried, and until the server is told to stop."""
        if not service.ready:
            raise Overloaded("Server is not ready - it is loading its models or stopping")
        return {"ready": True}

    return router


def metrics_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """Prometheus's text format. Needs --metrics_enable."""
        return Response(await service.metrics(), media_type=_PROMETHEUS_TEXT)

    return router
