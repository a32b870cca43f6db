"""KServe's gRPC calls."""

import json
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

from google.protobuf.message import Message

from corkage_client._errors import ServerFailure
from corkage_client._results import Outputs
from corkage_client._shared_memory import Sharing
from corkage_client.transports import Inference, ModelCall, RoundTrip, ServerCall, new_outputs
from corkage_client.values import array_from_raw, array_from_values
from corkage_client.wire import inference as wire
from corkage_client.wire import introspection
from corkage_client.wire.datatypes import CONTENTS_FIELDS
from corkage_client.wire.error_codes import ERROR_CODE
from corkage_client.wire.parameters import read_parameters, write_parameters
from corkage_client.wire.raw_contents import RAW_INPUTS_FIELD, RAW_OUTPUTS_FIELD, parse_with_raw_fields, raw_fields

_KSERVE, _CORKAGE = "/inference.GRPCInferenceService/", "/corkage.v1.Introspection/"
_METHODS = {"live": "ServerLive", "ready": "ServerReady", "server": "ServerMetadata", "index": "RepositoryIndex"}
_MODEL_METHODS = {
    "ready": "ModelReady",
    "metadata": "ModelMetadata",
    "config": "ModelConfig",
    "stats": "ModelStatistics",
    "load": "RepositoryModelLoad",
    "unload": "RepositoryModelUnload",
}
# Where REST answers with only one field of the message.
_FIELDS = {"live": "live", "ready": "ready", "index": "models", "config": "config"}


class GrpcCodec:
    def build_request(self, question: ServerCall) -> RoundTrip:
        if question == "devices":
            return RoundTrip((f"{_CORKAGE}Devices", b""), _document)
        return _kserve(_METHODS[question], _FIELDS.get(question))

    def ask_model(self, question: ModelCall, model: str, version: str) -> RoundTrip:
        if question == "runtime":
            request = introspection.ModelRuntimeRequest(name=model, version=version)
            return RoundTrip((f"{_CORKAGE}ModelRuntime", request.SerializeToString()), _document)
        fields = {"model_name": model} if question in ("load", "unload") else {"name": model, "version": version}
        return _kserve(_MODEL_METHODS[question], _FIELDS.get(question), **fields)

    def register(self, name: str, size: int) -> RoundTrip:
        return _kserve("SystemSharedMemoryRegister", None, name=name, key=f"/{name}", byte_size=size)

    def unregister(self, name: str) -> RoundTrip:
        return _kserve("SystemSharedMemoryUnregister", None, name=name)

    def infer(self, inference: Inference, *, binary: bool) -> RoundTrip:
        read = partial(_outputs, sharing=inference.sharing) if inference.sharing else _outputs
        return RoundTrip((f"{_KSERVE}ModelInfer", _serialised(inference)), read)

    def stream(self, inference: Inference, *, binary: bool) -> RoundTrip:
        return RoundTrip((f"{_KSERVE}ModelStreamInfer", _serialised(inference)), _streamed_outputs)


def _kserve(method: str, only: str | None, **fields: str | int) -> RoundTrip:
    def read(reply: bytes) -> Any:
        document = _as_json(getattr(wire, f"{method}Response").FromString(reply))
        return document[only] if only else document

    return RoundTrip((_KSERVE + method, getattr(wire, f"{method}Request")(**fields).SerializeToString()), read)


def _as_json(message: Message) -> dict[str, Any]:
    """As REST has it. Protobuf's own JSON would turn 64-bit integers into strings."""
    document: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value: Any = getattr(message, field.name)
        convert: Callable[[Any], Any] = _as_json if field.message_type else _enum_name(field.enum_type)
        if hasattr(value, "items"):
            document[field.name] = dict(value)
        elif hasattr(value, "extend"):
            document[field.name] = list(map(convert, value))
        elif not field.has_presence or message.HasField(field.name):
            document[field.name] = convert(value)
    return document


def _enum_name(enum: Any) -> Callable[[Any], Any]:
    return lambda value: enum.values_by_number[value].name if enum and value in enum.values_by_number else value


def _document(reply: bytes) -> Any:
    return json.loads(introspection.Document.FromString(reply).json)


def _serialised(inference: Inference) -> bytes:
    model, version, inputs, outputs, top_k, parameters, request_id, sharing = inference
    head = _head(model, version, tuple([each[:3] for each in inputs]), tuple(outputs), top_k)
    pieces: list[bytes | memoryview] = [_with_places(head, sharing) if sharing else head]
    if parameters or request_id:
        # Messages that follow one another are read as one.
        varying = wire.ModelInferRequest(id=request_id)
        write_parameters(varying.parameters, parameters)
        pieces.append(varying.SerializeToString())
    return b"".join(pieces + raw_fields(RAW_INPUTS_FIELD, [] if sharing else [each.content for each in inputs]))


def _with_places(head: bytes, sharing: Sharing) -> bytes:
    message = wire.ModelInferRequest.FromString(head)
    for entry, place in zip(message.inputs, sharing.inputs, strict=True):
        write_parameters(entry.parameters, place)
    for output in message.outputs:
        write_parameters(output.parameters, sharing.outputs[output.name])
    return message.SerializeToString()


@lru_cache(maxsize=256)
def _head(model: str, version: str, inputs: tuple[Any, ...], outputs: tuple[str, ...], top_k: int | None) -> bytes:
    """The part of a request that is the same from call to call."""
    message = wire.ModelInferRequest(model_name=model, model_version=version)
    for name, datatype, shape in inputs:
        message.inputs.add(name=name, datatype=datatype, shape=shape)
    for name in outputs:
        write_parameters(message.outputs.add(name=name).parameters, {"classification": top_k} if top_k else {})
    return message.SerializeToString()


def _outputs(reply: bytes, sharing: Sharing | None = None) -> Outputs:
    return _read_outputs(*parse_with_raw_fields(wire.ModelInferResponse.FromString, reply, RAW_OUTPUTS_FIELD), sharing)


def _streamed_outputs(reply: bytes) -> Outputs:
    message = wire.ModelStreamInferResponse.FromString(reply)
    if message.error_message:
        raise ServerFailure(
            message.error_message, code=message.infer_response.parameters[ERROR_CODE].string_param or None
        )
    return _read_outputs(message.infer_response, message.infer_response.raw_output_contents)


def _read_outputs(message: wire.ModelInferResponse, raw: Any, sharing: Sharing | None = None) -> Outputs:
    arrays = {}
    for index, output in enumerate(message.outputs):
        datatype, shape = output.datatype, tuple(output.shape)
        if sharing and output.name in sharing.outputs:
            arrays[output.name] = sharing.read(output.name, datatype, shape, read_parameters(output.parameters))
        elif raw:
            arrays[output.name] = array_from_raw(datatype, shape, raw[index])
        else:
            values = list(getattr(output.contents, CONTENTS_FIELDS[datatype]))
            arrays[output.name] = array_from_values(datatype, shape, values)
    parameters = read_parameters(message.parameters) if message.parameters else {}
    return new_outputs(arrays, message.model_version, message.id, parameters)
