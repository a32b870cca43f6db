"""corkage.v1.Introspection."""

import json

from corkage.api.transport.grpc.methods import Methods
from corkage.core.service import Service
from corkage_client.wire.introspection import DevicesRequest, Document, ModelRuntimeRequest


def introspection_methods(service: Service) -> Methods:
    async def devices(_: DevicesRequest) -> Document:
        return Document(json=json.dumps(await service.devices()))

    async def model_runtime(request: ModelRuntimeRequest) -> Document:
        return Document(json=json.dumps(await service.model_runtime(request.name, request.version)))

    methods = Methods()
    methods.add("Devices", DevicesRequest, devices)
    methods.add("ModelRuntime", ModelRuntimeRequest, model_runtime)
    return methods
