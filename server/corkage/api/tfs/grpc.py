"""The methods of tensorflow.serving.PredictionService and ModelService."""

from google.protobuf.json_format import ParseDict

from corkage.api.sizing import offload_if_large
from corkage.api.tfs import messages
from corkage.api.tfs.proto_codec import decode_request, encode_response, version_of
from corkage.api.tfs.signatures import API, SIGNATURES_TYPE, signatures
from corkage.api.transport.grpc.methods import Methods, Pieces, Received, parse
from corkage.core.service import Service
from corkage.errors import CorkageError, InvalidRequest, short_repr
from corkage.telemetry.counters import CallLabels

_PREDICT, _STATUS = CallLabels(API, "gRPC", "Predict"), CallLabels(API, "gRPC", "GetModelStatus")
# Converting this much takes about a millisecond.
_LARGE_BYTES = 2**20


def prediction_methods(service: Service) -> Methods:
    async def predict(data: Received) -> Pieces:
        message = await offload_if_large(len(data), _LARGE_BYTES, parse, messages.PredictRequest, data)
        try:
            request = await offload_if_large(
                len(data), _LARGE_BYTES, decode_request, message, service.settings.max_request_bytes
            )
        except CorkageError:
            service.count_undecodable(message.model_spec.name, version_of(message.model_spec), _PREDICT)
            raise
        del message
        request.call_labels = _PREDICT
        return [encode_response(await service.infer(request))]

    async def metadata(request: messages.GetModelMetadataRequest) -> messages.GetModelMetadataResponse:
        if (fields := list(request.metadata_field)) != ["signature_def"]:
            raise InvalidRequest(f"Invalid metadata_field - Expected: ['signature_def']; Actual: {short_repr(fields)}")
        version, described = signatures(service, request.model_spec.name, version_of(request.model_spec), "gRPC")
        response = messages.GetModelMetadataResponse()
        response.model_spec.name, response.model_spec.version.value = request.model_spec.name, int(version)
        packed = response.metadata["signature_def"]
        packed.type_url = SIGNATURES_TYPE
        packed.value = ParseDict(described, messages.SignatureDefMap()).SerializeToString()
        return response

    methods = Methods(unary={"Predict": predict})
    methods.add("GetModelMetadata", messages.GetModelMetadataRequest, metadata)
    return methods


def status_methods(service: Service) -> Methods:
    async def status(request: messages.GetModelStatusRequest) -> messages.GetModelStatusResponse:
        versions = service.version_statuses(request.model_spec.name, version_of(request.model_spec), _STATUS)
        return ParseDict({"model_version_status": versions}, messages.GetModelStatusResponse())

    methods = Methods()
    methods.add("GetModelStatus", messages.GetModelStatusRequest, status)
    return methods
