"""Every HTTP route and gRPC method that the server has."""

import re

from fastapi import APIRouter, FastAPI, Request
from starlette.exceptions import HTTPException

from corkage import __version__
from corkage.api import mlflow
from corkage.api.admin import health_messages
from corkage.api.admin.grpc_health import health_methods
from corkage.api.admin.health_routes import metrics_routes, probe_routes
from corkage.api.admin.introspection import introspection_methods
from corkage.api.admin.repository_routes import repository_routes
from corkage.api.admin.shared_memory_routes import shared_memory_routes
from corkage.api.console.routes import console_routes
from corkage.api.inbox import Inbox
from corkage.api.kserve import rest as kserve_rest
from corkage.api.kserve import schemas
from corkage.api.kserve.grpc import kserve_methods
from corkage.api.kserve.json_codec import HEADER_LENGTH
from corkage.api.kserve.metadata_routes import model_routes
from corkage.api.openai import routes as openai_routes
from corkage.api.openai.errors import error_for_path
from corkage.api.tfs import messages as tfs_messages
from corkage.api.tfs import rest as tfs_rest
from corkage.api.tfs.grpc import prediction_methods, status_methods
from corkage.api.transport.admission import Admission
from corkage.api.transport.grpc import reflection
from corkage.api.transport.grpc.methods import Method
from corkage.api.transport.http.cors import Cors
from corkage.api.transport.http.exchange import MODEL_VERSION
from corkage.api.transport.http.router import Router
from corkage.api.transport.http.statuses import HttpError
from corkage.core.service import Service
from corkage.errors import UnknownMethod, short_repr
from corkage_client.wire import inference, introspection
from corkage_client.wire.error_codes import ERROR_CODE

_NEED_NO_KEY = re.compile(r"/|/v2/health/(live|ready)|/console/.*", re.DOTALL)


def rest_router(service: Service, admission: Admission, inbox: Inbox) -> Router:
    others = _fastapi(
        console_routes(service),
        probe_routes(service),
        metrics_routes(service),
        kserve_rest.described_routes(),
        mlflow.described_routes(),
        model_routes(service),
        repository_routes(service),
        shared_memory_routes(service),
        tfs_rest.tfs_routes(service),
        openai_routes.model_routes(service),
        openai_routes.described_routes(),
    )
    others.state.records = service.registry.records
    routes = [*kserve_rest.inference_routes(service, inbox), tfs_rest.predict_route(inbox)]
    routes += openai_routes.task_routes(service)
    routes += mlflow.invocation_routes(service.registry.records, inbox)
    exposed = [HEADER_LENGTH, ERROR_CODE, MODEL_VERSION]
    cors = Cors(admission, exposed) if service.settings.allowed_origins else None
    return Router(routes, others, admission, _NEED_NO_KEY, error_for_path, cors)


def probe_router(service: Service, admission: Admission) -> Router:
    return Router([], _fastapi(probe_routes(service)), admission, re.compile(".*", re.DOTALL))


def grpc_methods(service: Service, inbox: Inbox) -> dict[str, Method]:
    """Each method by its path."""
    described = [inference.DESCRIPTOR, introspection.DESCRIPTOR, health_messages.DESCRIPTOR, tfs_messages.DESCRIPTOR]
    services = {
        "inference.GRPCInferenceService": kserve_methods(service, inbox),
        "corkage.v1.Introspection": introspection_methods(service),
        "tensorflow.serving.PredictionService": prediction_methods(service, inbox),
        "tensorflow.serving.ModelService": status_methods(service),
        "grpc.health.v1.Health": health_methods(service),
        **dict.fromkeys(reflection.SERVICE_NAMES, reflection.reflection_methods(described)),
    }
    return {f"/{name}/{method}": each for name, methods in services.items() for method, each in methods.items()}


def _fastapi(*routers: APIRouter) -> FastAPI:
    app = FastAPI(
        title="Corkage",
        version=__version__,
        # The documentation pages would load their scripts from the internet.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={status: {"model": schemas.ErrorJson} for status in ("4XX", "5XX")},
    )
    for router in routers:
        app.include_router(router)

    @app.exception_handler(HTTPException)
    async def routing_error(request: Request, error: HTTPException) -> None:
        problem = "Unsupported method" if error.status_code == 405 else "Invalid request URL"
        text = f"{problem} - {request.method} {short_repr(request.scope['path'])}; /openapi.json lists the routes"
        headers = {name: value.replace("GET", "GET, HEAD") for name, value in (error.headers or {}).items()}
        raise HttpError(error.status_code, UnknownMethod.code, text, headers)

    return app
