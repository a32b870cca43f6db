"""The REST application: inference first, and FastAPI for all else."""

import re

from fastapi import APIRouter, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from corkage import __version__
from corkage.api.admin.health_routes import metrics_routes, probe_routes
from corkage.api.admin.repository_routes import repository_routes
from corkage.api.admin.shared_memory_routes import shared_memory_routes
from corkage.api.console.routes import console_routes
from corkage.api.kserve import schemas
from corkage.api.kserve.metadata_routes import model_routes
from corkage.api.kserve.rest import InferRoute, infer_target
from corkage.api.tfs.rest import tfs_routes
from corkage.api.transport.auth import ApiKey
from corkage.api.transport.http.guards import guarded, note_refused_origin
from corkage.api.transport.http.observation import with_observation
from corkage.api.transport.http.statuses import error_body, status_and_text
from corkage.core.service import Service
from corkage.errors import CorkageError, short_repr

_GENERATIVE = re.compile(r"/v3/|/v1/(chat|completions|responses|embeddings|rerank|tokenize|images|audio)\b")


class _RestApp:
    def __init__(self, service: Service) -> None:
        self._infer = InferRoute(service)
        self._control = _fastapi(
            console_routes(),
            probe_routes(service),
            metrics_routes(service),
            model_routes(service),
            repository_routes(service),
            shared_memory_routes(service),
            tfs_routes(service),
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        model = infer_target(scope["raw_path"])
        if model and scope["method"] == "POST":
            await self._infer(model, dict(scope["headers"]), receive, send)
        elif scope["method"] == "OPTIONS" and b"origin" in dict(scope["headers"]):
            note_refused_origin()
            await _error(405, "Unsupported method - see --allowed_origins")(scope, receive, send)
        elif model:
            await _error(405, "Unsupported method - Expected: POST", {"allow": "POST"})(scope, receive, send)
        else:
            # Routes match before decoding, so that a name may hold `%2F` followed by any word.
            path = scope["raw_path"].decode("latin-1").removesuffix("/") or "/"
            await self._control({**scope, "path": path}, receive, send)


def rest_app(service: Service, key: ApiKey | None) -> ASGIApp:
    return with_observation(guarded(_RestApp(service), service.settings, key), access_log=service.settings.access_log)


def probe_app(service: Service) -> ASGIApp:
    return _fastapi(probe_routes(service))


def _fastapi(*routers: APIRouter) -> FastAPI:
    app = FastAPI(
        title="Corkage",
        version=__version__,
        # The documentation pages would load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={status: {"model": schemas.Error} for status in ("4XX", "5XX")},
    )
    for router in routers:
        app.include_router(router)

    @app.exception_handler(CorkageError)
    async def domain_error(_: Request, error: Exception) -> Response:
        return _error(*status_and_text(error))

    @app.exception_handler(ClientDisconnect)
    async def client_left(_: Request, error: Exception) -> Response:
        return _error(400, "The request was cut off")

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> Response:
        if _GENERATIVE.match(request.scope["path"]):
            return _error(404, "OVMS's generative API is not supported; a Python handler can stream its answer")
        problem = "Unsupported method" if error.status_code == 405 else "Invalid request URL"
        text = f"{problem} - {request.method} {short_repr(request.scope['path'])}; /openapi.json lists the routes"
        return _error(error.status_code, text, dict(error.headers or {}))

    return app


def _error(status: int, text: str, headers: dict[str, str] | None = None) -> Response:
    return Response(error_body(text), status, headers, "application/json")
