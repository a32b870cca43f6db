"""The methods of inference.GRPCInferenceService."""

from collections.abc import Awaitable

from corkage.api.inbox import Inbox
from corkage.api.kserve.grpc_stream import InferStream
from corkage.api.kserve.proto_codec import ProtoCodec
from corkage.api.transport.grpc.methods import GrpcExchange, Method, Methods, unary
from corkage.api.transport.messages import Pieces
from corkage.core.service import Service
from corkage.errors import InvalidRequest
from corkage.telemetry.counters import CallLabels
from corkage.tensors.shared_memory import Registration
from corkage_client.wire import inference as wire
from corkage_client.wire.properties import leaves

_READY = CallLabels("KServe", "gRPC", "ModelReady")
_METADATA = CallLabels("KServe", "gRPC", "ModelMetadata")


def kserve_methods(service: Service, inbox: Inbox) -> Methods:
    def infer(exchange: GrpcExchange) -> Awaitable[Pieces]:
        return exchange.answered_by(inbox.add, ProtoCodec(exchange))

    async def server_live(_: wire.ServerLiveRequest) -> wire.ServerLiveResponse:
        return wire.ServerLiveResponse(live=True)

    async def server_ready(_: wire.ServerReadyRequest) -> wire.ServerReadyResponse:
        return wire.ServerReadyResponse(ready=service.ready)

    async def server_metadata(_: wire.ServerMetadataRequest) -> wire.ServerMetadataResponse:
        return wire.ServerMetadataResponse(**service.server_metadata())

    async def model_ready(request: wire.ModelReadyRequest) -> wire.ModelReadyResponse:
        return wire.ModelReadyResponse(ready=service.is_model_ready(request.name, request.version, _READY))

    async def model_metadata(request: wire.ModelMetadataRequest) -> wire.ModelMetadataResponse:
        _, metadata = await service.model_metadata(request.name, request.version, _METADATA)
        properties = dict(leaves(metadata.pop("rt_info", {})))
        return wire.ModelMetadataResponse(**metadata, properties=properties)

    async def model_config(request: wire.ModelConfigRequest) -> wire.ModelConfigResponse:
        config = await service.model_config(request.name, request.version)
        return wire.ModelConfigResponse(config=wire.ModelConfig(**config))

    async def statistics(request: wire.ModelStatisticsRequest) -> wire.ModelStatisticsResponse:
        return wire.ModelStatisticsResponse(**await service.statistics(request.name, request.version))

    async def index(request: wire.RepositoryIndexRequest) -> wire.RepositoryIndexResponse:
        _require_default_repository(request.repository_name)
        rows = await service.repository_index(only_ready=request.ready)
        return wire.RepositoryIndexResponse(models=[wire.RepositoryIndexResponse.ModelIndex(**row) for row in rows])

    async def load(request: wire.RepositoryModelLoadRequest) -> wire.RepositoryModelLoadResponse:
        _require_default_repository(request.repository_name)
        await service.set_loaded(request.model_name, request.parameters, loaded=True)
        return wire.RepositoryModelLoadResponse()

    async def unload(request: wire.RepositoryModelUnloadRequest) -> wire.RepositoryModelUnloadResponse:
        _require_default_repository(request.repository_name)
        await service.set_loaded(request.model_name, request.parameters, loaded=False)
        return wire.RepositoryModelUnloadResponse()

    async def regions(request: wire.SystemSharedMemoryStatusRequest) -> wire.SystemSharedMemoryStatusResponse:
        row = wire.SystemSharedMemoryStatusResponse.RegionStatus
        rows = {each.name: row(**each._asdict()) for each in service.regions.status(request.name)}
        return wire.SystemSharedMemoryStatusResponse(regions=rows)

    async def register(request: wire.SystemSharedMemoryRegisterRequest) -> wire.SystemSharedMemoryRegisterResponse:
        await service.admin.register_region(Registration(request.name, request.key, request.offset, request.byte_size))
        return wire.SystemSharedMemoryRegisterResponse()

    async def unregister(
        request: wire.SystemSharedMemoryUnregisterRequest,
    ) -> wire.SystemSharedMemoryUnregisterResponse:
        await service.admin.unregister_region(request.name)
        return wire.SystemSharedMemoryUnregisterResponse()

    return {
        "ModelInfer": Method(infer, carries_tensors=True),
        "ModelStreamInfer": Method(
            lambda each: InferStream(service, each).run(), is_streaming=True, carries_tensors=True
        ),
        "ServerLive": unary(wire.ServerLiveRequest, server_live, needs_key=False),
        "ServerReady": unary(wire.ServerReadyRequest, server_ready, needs_key=False),
        "ServerMetadata": unary(wire.ServerMetadataRequest, server_metadata),
        "ModelReady": unary(wire.ModelReadyRequest, model_ready),
        "ModelMetadata": unary(wire.ModelMetadataRequest, model_metadata),
        "ModelConfig": unary(wire.ModelConfigRequest, model_config),
        "ModelStatistics": unary(wire.ModelStatisticsRequest, statistics),
        "RepositoryIndex": unary(wire.RepositoryIndexRequest, index),
        "RepositoryModelLoad": unary(wire.RepositoryModelLoadRequest, load),
        "RepositoryModelUnload": unary(wire.RepositoryModelUnloadRequest, unload),
        "SystemSharedMemoryStatus": unary(wire.SystemSharedMemoryStatusRequest, regions),
        "SystemSharedMemoryRegister": unary(wire.SystemSharedMemoryRegisterRequest, register),
        "SystemSharedMemoryUnregister": unary(wire.SystemSharedMemoryUnregisterRequest, unregister),
    }


def _require_default_repository(name: str) -> None:
    if name:
        raise InvalidRequest("Invalid repository_name - the server has one repository; leave the name empty")
