"""OVMS's config routes and KServe's repository routes."""

from typing import Any
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request, Response

from corkage.api.admin.control_calls import described, read_control_body, refuse_web_pages
from corkage.api.kserve import schemas
from corkage.api.transport.http.statuses import HttpError
from corkage.config.json_files import UnreadableFile
from corkage.core.service import Service
from corkage.errors import CorkageError, LoadError, UnreadableModel
from corkage.serving.records import all_failures
from corkage.storage.interface import StorageError

_RELOAD_FAILED = "Reloading config file failed."


def repository_routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/v1/config")
    async def config_status() -> dict[str, Any]:
        """The state of every version, with the reason for each failed load."""
        return service.config_status()

    @router.post(
        "/v1/config/reload",
        dependencies=[Depends(refuse_web_pages)],
        responses={201: {"description": "Something changed"}},
    )
    async def reload_config(response: Response) -> Any:
        """Applies changes to the config file and to storage now, and answers as `GET /v1/config` does."""
        try:
            changed = await service.admin.reload()
        except UnreadableFile as error:
            raise HttpError(500, error.code, f"Config file not found or cannot open. {error}") from None
        except CorkageError as error:
            raise HttpError(412, error.code, f"{_RELOAD_FAILED} {error}") from None
        if failures := all_failures(service.registry.records):
            # The log has these already, and would get them again if they were shortened only on their way out.
            reasons = "\n".join(f"{name}: {service.disclosure.document(str(failure))}" for name, failure in failures)
            raise HttpError(_reload_status(failures[0][1]), LoadError.code, f"{_RELOAD_FAILED} {reasons}")
        response.status_code = 201 if changed else 200
        return service.config_status()

    @router.post(
        "/v2/repository/index",
        response_model=list[schemas.IndexEntry],
        response_model_exclude_none=True,
        openapi_extra=described(schemas.IndexRequest),
    )
    async def repository_index(request: Request) -> Any:
        return await service.repository_index(only_ready=(await read_control_body(request, schemas.IndexRequest)).ready)

    control: dict[str, Any] = {"response_class": Response, "openapi_extra": described(schemas.LoadRequest)}
    control["dependencies"] = [Depends(refuse_web_pages)]

    @router.post("/v2/repository/models/{name:path}/load", **control)
    async def load_model(name: str, request: Request) -> None:
        """Needs --allow_model_control. Loads, or applies changes to, a model that the config or repository names."""
        body = await read_control_body(request, schemas.LoadRequest)
        await service.set_loaded(unquote(name), body.parameters, loaded=True)

    @router.post("/v2/repository/models/{name:path}/unload", **control)
    async def unload_model(name: str, request: Request) -> None:
        """Needs --allow_model_control."""
        body = await read_control_body(request, schemas.LoadRequest)
        await service.set_loaded(unquote(name), body.parameters, loaded=False)

    return router


def _reload_status(failure: LoadError) -> int:
    """OVMS has one status for a bad path, one for an unreadable file, and one for settings that cannot apply."""
    return 400 if isinstance(failure, StorageError) else 500 if isinstance(failure, UnreadableModel) else 412
