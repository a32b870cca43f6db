"""Routes that name a model, with or without a version or a label."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Protocol, TypeVar
from urllib.parse import unquote

from fastapi import APIRouter, Depends, Request

from corkage.serving.records import Records
from corkage.serving.resolution import split_label
from corkage.serving.routing import OptionalLabel, VersionLabel

Endpoint = TypeVar("Endpoint", bound=Callable[..., Any])

# Its groups are the name and the version.
MODEL_PATH = r"(?s)/v2/models/(.*?)(?:/versions/([^/]+))?"


class ModelPath(NamedTuple):
    name: str
    version: str


def labelled(records: Records, name: str, version: str) -> ModelPath:
    """Reads `<name>/labels/<label>` on KServe's routes. A name may hold slashes, so only the records can tell."""
    if version:
        return ModelPath(name, version)
    name, label = split_label(records, name, "/labels/")
    return ModelPath(name, label and VersionLabel(label))


async def _model_path(name: str, request: Request) -> ModelPath:
    if label := request.path_params.get("label"):
        return ModelPath(unquote(name), OptionalLabel(unquote(label)))
    return labelled(request.app.state.records, unquote(name), unquote(request.path_params.get("version", "")))


async def _version(version: str) -> None:
    """Puts the parameter into the OpenAPI document, for only the routes that have it."""


Model = Annotated[ModelPath, Depends(_model_path)]


class RouteDecorator(Protocol):
    def __call__(self, method: str, suffix: str, **options: Any) -> Callable[[Endpoint], Endpoint]: ...


def per_model(router: APIRouter, prefix: str, *, takes_any_label: bool = False) -> RouteDecorator:
    """With `takes_any_label`, a model that has no labels takes each for its default version, as in OVMS."""
    model = prefix + "/{name:path}"
    forms: dict[str, dict[str, Any]] = {model + "/versions/{version}": {"dependencies": [Depends(_version)]}}
    forms |= {model + "/labels/{label}": {"include_in_schema": False}} if takes_any_label else {}
    forms[model] = {}

    def route(method: str, suffix: str, **options: Any) -> Callable[[Endpoint], Endpoint]:
        def register(endpoint: Endpoint) -> Endpoint:
            for path, own in forms.items():
                router.add_api_route(path + suffix, endpoint, methods=[method], **(options | own))
            return endpoint

        return register

    return route
