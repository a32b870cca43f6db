"""Routes that name a model, with or without a version."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])


class ModelPath(NamedTuple):
    name: str
    version: str


async def _model_path(name: str, request: Request) -> ModelPath:
    return ModelPath(unquote(name), unquote(request.path_params.get("version", "")))


async def _version(version: str) -> None:
    """Puts the parameter into the OpenAPI document, for only the routes that have it."""


Model = Annotated[ModelPath, Depends(_model_path)]


class RouteDecorator(Protocol):
    def __call__(self, method: str, suffix: str, **options: Any) -> Callable[[Endpoint], Endpoint]: ...


def per_model(router: APIRouter, prefix: str, *, with_labels: bool = False) -> RouteDecorator:
    """A label stands for the default version, as in OVMS."""
    model = prefix + "/{name:path}"
    forms: dict[str, dict[str, Any]] = {model + "/versions/{version}": {"dependencies": [Depends(_version)]}}
    forms |= {model + "/labels/{label}": {"include_in_schema": False}} if with_labels else {}
    forms[model] = {}

    def route(method: str, suffix: str, **options: Any) -> Callable[[Endpoint], Endpoint]:
        def register(endpoint: Endpoint) -> Endpoint:
            for path, own in forms.items():
                router.add_api_route(path + suffix, endpoint, methods=[method], **(options | own))
            return endpoint

        return register

    return route
