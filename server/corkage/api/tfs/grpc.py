"""The methods of tensorflow.serving.PredictionService and ModelService."""

from collections.abc import Awaitable

from google.protobuf.json_format import ParseDict

from corkage.api.inbox import Inbox
from corkage.api.tfs import messages
from corkage.api.tfs.proto_codec import PredictCodec, version_of
from corkage.api.tfs.signatures import API, SIGNATURES_TYPE, signatures
from corkage.api.transport.grpc.methods import GrpcExchange, Method, Methods, unary
from corkage.api.transport.messages import Pieces
from corkage.core.service import Service
from corkage.errors import InvalidRequest, short_repr
from corkage.telemetry.counters import CallLabels

_STATUS = CallLabels(API, "gRPC", "GetModelStatus")


def prediction_methods(service: Service, inbox: Inbox) -> Methods:
    def predict(exchange: GrpcExchange) -> Awaitable[Pieces]:
        return exchange.answered_by(inbox.add, PredictCodec(exchange))

    async def metadata(request: messages.GetModelMetadataRequest) -> messages.GetModelMetadataResponse:
        if (fields := list(request.metadata_field)) != ["signature_def"]:
            raise InvalidRequest(f"Invalid metadata_field - Expected: ['signature_def']; Actual: {short_repr(fields)}")
        version, described = await signatures(service, request.model_spec.name, version_of(request.model_spec), "gRPC")
        response = messages.GetModelMetadataResponse()
        response.model_spec.name, response.model_spec.version.value = request.model_spec.name, int(version)
        packed = response.metadata["signature_def"]
        packed.type_url = SIGNATURES_TYPE
        packed.value = ParseDict(described, messages.SignatureDefMap()).SerializeToString()
        return response

    return {
        "Predict": Method(predict, carries_tensors=True),
        "GetModelMetadata": unary(messages.GetModelMetadataRequest, metadata),
    }


def status_methods(service: Service) -> Methods:
    async def status(request: messages.GetModelStatusRequest) -> messages.GetModelStatusResponse:
        versions = service.version_statuses(request.model_spec.name, version_of(request.model_spec), _STATUS)
        return ParseDict({"model_version_status": versions}, messages.GetModelStatusResponse())

    return {"GetModelStatus": unary(messages.GetModelStatusRequest, status)}
