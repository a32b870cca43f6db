"""Triton's routes for system shared memory."""

from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request, Response

from corkage.api.admin.control_calls import described, read_control_body, refuse_web_pages
from corkage.api.kserve import schemas
from corkage.core.service import Service
from corkage.tensors.shared_memory import Registration


def shared_memory_routes(service: Service) -> APIRouter:
    router, regions = APIRouter(prefix="/v2/systemsharedmemory"), service.regions
    change: dict[str, Any] = {"response_class": Response, "dependencies": [Depends(refuse_web_pages)]}

    @router.get("/status")
    async def all_regions() -> list[dict[str, Any]]:
        """Needs --allow_shared_memory, as all of these do."""
        return [each._asdict() for each in regions.status("")]

    @router.get("/region/{name}/status")
    async def one_region(name: str) -> list[dict[str, Any]]:
        return [each._asdict() for each in regions.status(unquote(name))]

    @router.post("/region/{name}/register", openapi_extra=described(schemas.RegisterRequest), **change)
    async def register_region(name: str, request: Request) -> None:
        body = await read_control_body(request, schemas.RegisterRequest)
        await service.admin.register_region(Registration(unquote(name), body.key, body.offset, body.byte_size))

    @router.post("/region/{name}/unregister", **change)
    async def unregister_region(name: str) -> None:
        await service.admin.unregister_region(unquote(name))

    @router.post("/unregister", **change)
    async def unregister_all() -> None:
        await service.admin.unregister_region("")

    return router
