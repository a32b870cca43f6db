"""The methods of inference.GRPCInferenceService."""

from functools import partial

from corkage.api.kserve.grpc_stream import stream_infer
from corkage.api.kserve.proto_codec import RequestDecoder, encode_response, parse_request
from corkage.api.sizing import offload_if_large
from corkage.api.transport.grpc.methods import Methods, Pieces, Received
from corkage.core.service import Service
from corkage.errors import CorkageError, InvalidRequest
from corkage.telemetry.counters import CallLabels
from corkage.tensors.shared_memory import Registration
from corkage_client.wire import inference as wire
from corkage_client.wire.properties import leaves

# Copying or converting this much takes about a millisecond, which is long enough to keep it off the event loop.
_LARGE_BYTES = 2**22
_INFER, _METADATA, _READY = (
    CallLabels("KServe", "gRPC", name) for name in ("ModelInfer", "ModelMetadata", "ModelReady")
)


class KServeMethods(Methods):
    def __init__(self, service: Service) -> None:
        super().__init__()
        self._service, self._decoder = service, RequestDecoder(service.settings.max_request_bytes)
        self.unary["ModelInfer"] = self._infer
        self.streaming["ModelStreamInfer"] = partial(stream_infer, service, self._decoder)
        self.add("ServerLive", wire.ServerLiveRequest, self._server_live)
        self.add("ServerReady", wire.ServerReadyRequest, self._server_ready)
        self.add("ServerMetadata", wire.ServerMetadataRequest, self._server_metadata)
        self.add("ModelReady", wire.ModelReadyRequest, self._model_ready)
        self.add("ModelMetadata", wire.ModelMetadataRequest, self._model_metadata)
        self.add("ModelConfig", wire.ModelConfigRequest, self._model_config)
        self.add("ModelStatistics", wire.ModelStatisticsRequest, self._statistics)
        self.add("RepositoryIndex", wire.RepositoryIndexRequest, self._index)
        self.add("RepositoryModelLoad", wire.RepositoryModelLoadRequest, self._load)
        self.add("RepositoryModelUnload", wire.RepositoryModelUnloadRequest, self._unload)
        self.add("SystemSharedMemoryStatus", wire.SystemSharedMemoryStatusRequest, self._regions)
        self.add("SystemSharedMemoryRegister", wire.SystemSharedMemoryRegisterRequest, self._register)
        self.add("SystemSharedMemoryUnregister", wire.SystemSharedMemoryUnregisterRequest, self._unregister)

    async def _infer(self, data: Received) -> Pieces:
        size = len(data)
        message, raw = await offload_if_large(size, _LARGE_BYTES, parse_request, data)
        try:
            request = await offload_if_large(size, _LARGE_BYTES, self._decoder.decode, message, raw)
        except CorkageError:
            self._service.count_undecodable(message.model_name, message.model_version, _INFER)
            raise
        request.call_labels = _INFER
        return encode_response(await self._service.infer(request))

    async def _server_live(self, _: wire.ServerLiveRequest) -> wire.ServerLiveResponse:
        return wire.ServerLiveResponse(live=True)

    async def _server_ready(self, _: wire.ServerReadyRequest) -> wire.ServerReadyResponse:
        return wire.ServerReadyResponse(ready=self._service.ready)

    async def _server_metadata(self, _: wire.ServerMetadataRequest) -> wire.ServerMetadataResponse:
        return wire.ServerMetadataResponse(**self._service.server_metadata())

    async def _model_ready(self, request: wire.ModelReadyRequest) -> wire.ModelReadyResponse:
        return wire.ModelReadyResponse(ready=self._service.is_model_ready(request.name, request.version, _READY))

    async def _model_metadata(self, request: wire.ModelMetadataRequest) -> wire.ModelMetadataResponse:
        _, metadata = self._service.model_metadata(request.name, request.version, _METADATA)
        properties = dict(leaves(metadata.pop("rt_info", {})))
        return wire.ModelMetadataResponse(**metadata, properties=properties)

    async def _model_config(self, request: wire.ModelConfigRequest) -> wire.ModelConfigResponse:
        config = await self._service.model_config(request.name, request.version)
        return wire.ModelConfigResponse(config=wire.ModelConfig(**config))

    async def _statistics(self, request: wire.ModelStatisticsRequest) -> wire.ModelStatisticsResponse:
        return wire.ModelStatisticsResponse(**await self._service.statistics(request.name, request.version))

    async def _index(self, request: wire.RepositoryIndexRequest) -> wire.RepositoryIndexResponse:
        _require_default_repository(request.repository_name)
        rows = await self._service.repository_index(only_ready=request.ready)
        return wire.RepositoryIndexResponse(models=[wire.RepositoryIndexResponse.ModelIndex(**row) for row in rows])

    async def _load(self, request: wire.RepositoryModelLoadRequest) -> wire.RepositoryModelLoadResponse:
        _require_default_repository(request.repository_name)
        await self._service.set_loaded(request.model_name, request.parameters, loaded=True)
        return wire.RepositoryModelLoadResponse()

    async def _unload(self, request: wire.RepositoryModelUnloadRequest) -> wire.RepositoryModelUnloadResponse:
        _require_default_repository(request.repository_name)
        await self._service.set_loaded(request.model_name, request.parameters, loaded=False)
        return wire.RepositoryModelUnloadResponse()

    async def _regions(self, request: wire.SystemSharedMemoryStatusRequest) -> wire.SystemSharedMemoryStatusResponse:
        row = wire.SystemSharedMemoryStatusResponse.RegionStatus
        rows = {each.name: row(**each._asdict()) for each in self._service.regions.status(request.name)}
        return wire.SystemSharedMemoryStatusResponse(regions=rows)

    async def _register(
        self, request: wire.SystemSharedMemoryRegisterRequest
    ) -> wire.SystemSharedMemoryRegisterResponse:
        await self._service.admin.register_region(
            Registration(request.name, request.key, request.offset, request.byte_size)
        )
        return wire.SystemSharedMemoryRegisterResponse()

    async def _unregister(
        self, request: wire.SystemSharedMemoryUnregisterRequest
    ) -> wire.SystemSharedMemoryUnregisterResponse:
        await self._service.admin.unregister_region(request.name)
        return wire.SystemSharedMemoryUnregisterResponse()


def _require_default_repository(name: str) -> None:
    if name:
        raise InvalidRequest("Invalid repository_name - the server has one repository; leave the name empty")
