"""What every transport does around a method: find it, check the key, and observe the call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from corkage.api.admin import health_messages
from corkage.api.admin.grpc_health import health_methods
from corkage.api.admin.introspection import introspection_methods
from corkage.api.kserve.grpc import KServeMethods
from corkage.api.tfs import messages as tfs_messages
from corkage.api.tfs.grpc import prediction_methods, status_methods
from corkage.api.transport.auth import ApiKey
from corkage.api.transport.grpc import reflection
from corkage.api.transport.grpc.methods import Metadata, Streaming, Unary
from corkage.core.service import Service
from corkage.telemetry.calls import Call, observed
from corkage_client.wire import inference, introspection

_HEALTH = "grpc.health.v1.Health"


class Route(NamedTuple):
    """It has one method of the two."""

    unary: Unary | None
    streaming: Streaming | None
    key: ApiKey | None
    # Such a call is refused unread while the server holds too much.
    is_inference: bool


def all_routes(service: Service, key: ApiKey | None) -> dict[str, Route]:
    """By path."""
    described = [inference.DESCRIPTOR, introspection.DESCRIPTOR, health_messages.DESCRIPTOR, tfs_messages.DESCRIPTOR]
    services = {
        "inference.GRPCInferenceService": KServeMethods(service),
        "corkage.v1.Introspection": introspection_methods(service),
        "tensorflow.serving.PredictionService": prediction_methods(service),
        "tensorflow.serving.ModelService": status_methods(service),
        _HEALTH: health_methods(service),
        **dict.fromkeys(reflection.SERVICE_NAMES, reflection.reflection_methods(described)),
    }
    return {
        f"/{name}/{method}": Route(
            methods.unary.get(method),
            methods.streaming.get(method),
            # Probes carry no key.
            None if name == _HEALTH or method in ("ServerLive", "ServerReady") else key,
            method in ("ModelInfer", "Predict"),
        )
        for name, methods in services.items()
        for method in (*methods.unary, *methods.streaming)
    }


@contextmanager
def observed_call(path: str, client: str, metadata: Metadata, *, access_log: bool) -> Iterator[Call]:
    with observed(call := Call(client, "gRPC", path), metadata, access_log=access_log):
        yield call
