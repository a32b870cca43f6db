"""corkage.v1.Introspection."""

import json

from corkage.api.transport.grpc.methods import Methods, unary
from corkage.core.service import Service
from corkage_client.wire.introspection import DevicesRequest, Document, ModelRuntimeRequest


def introspection_methods(service: Service) -> Methods:
    async def devices(_: DevicesRequest) -> Document:
        return Document(json=json.dumps(await service.devices()))

    async def model_runtime(request: ModelRuntimeRequest) -> Document:
        return Document(json=json.dumps(await service.model_runtime(request.name, request.version)))

    return {"Devices": unary(DevicesRequest, devices), "ModelRuntime": unary(ModelRuntimeRequest, model_runtime)}
