"""PredictRequest to tensors, and tensors to PredictResponse."""

from collections.abc import Hashable, Sequence

from corkage.api.message_codec import MessageCodec
from corkage.api.nested_json import elements_of, needs_kserve
from corkage.api.tfs import messages
from corkage.api.tfs.signatures import API, DTYPES
from corkage.api.transport.grpc.parsing_cost import parse_within
from corkage.api.transport.messages import Body, Pieces
from corkage.scheduling.members import share_of
from corkage.servables.interface import InferRequest, InferResponse, WantedOutput
from corkage.serving.routing import OptionalLabel
from corkage.telemetry.counters import CallLabels
from corkage.tensors import decoding
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES
from corkage_client.wire.raw_contents import field_header

_NUMBERS = {datatype: messages.DataType.Value(dtype) for datatype, dtype in DTYPES.items()}
_DATATYPES = {number: datatype for datatype, number in _NUMBERS.items()}
# When `tensor_content` is empty, the values are in this field, which holds them in this type.
_FIELDS = {
    **dict.fromkeys(["INT8", "INT16", "INT32", "UINT8", "UINT16"], ("int_val", "int32")),
    **dict.fromkeys(["FP16", "BF16"], ("half_val", "int32")),
    "BOOL": ("bool_val", "bool"),
    "FP32": ("float_val", "float32"),
    "FP64": ("double_val", "float64"),
    "INT64": ("int64_val", "int64"),
    "UINT32": ("uint32_val", "uint32"),
    "UINT64": ("uint64_val", "uint64"),
}
# TensorFlow Serving's clients read the `_val` fields and OVMS's read `tensor_content`, so a reply has both. Past this
# many values it has only the latter, or it might pass the 4 MiB that a gRPC client takes by default.
_MOST_VALUES_IN_BOTH_FORMS = 2**17


def version_of(spec: messages.ModelSpec) -> str:
    return str(spec.version.value) if spec.version.value else spec.version_label and OptionalLabel(spec.version_label)


class PredictCodec(MessageCodec):
    labels = CallLabels(API, "gRPC", "Predict")

    def parse(self, body: Body, budget: decoding.DecodeBudget) -> messages.PredictRequest:
        message = parse_within(messages.PredictRequest, body, budget)
        self.model_name, self.model_version = message.model_spec.name, version_of(message.model_spec)
        return message

    def signature(self, parsed: messages.PredictRequest) -> Hashable:
        shapes = [parsed.inputs[name].tensor_shape.SerializeToString() for name in sorted(parsed.inputs)]
        return parsed.model_spec.signature_name, tuple(parsed.output_filter), tuple(shapes)

    def decode(self, parsed: messages.PredictRequest, ports: Ports, budget: decoding.DecodeBudget) -> InferRequest:
        decoding.check_tensor_count(max(len(parsed.inputs), len(parsed.output_filter)))
        inputs = [_tensor(name, parsed.inputs[name], budget) for name in sorted(parsed.inputs)]
        outputs = list(map(WantedOutput, parsed.output_filter))
        return InferRequest(self.model_name, inputs, outputs, signature_name=parsed.model_spec.signature_name)

    def encoding_bytes(self, response: InferResponse) -> int:
        # Each tensor is copied into the message, and the message is then serialised.
        return 2 * super().encoding_bytes(response)

    def encode(self, response: InferResponse, ids: Sequence[str]) -> list[Pieces]:
        shares = [share_of(response.outputs, len(ids), member) for member in range(len(ids))]
        return [[_response(response, outputs)] for outputs in shares]


def _tensor(name: str, proto: messages.TensorProto, budget: decoding.DecodeBudget) -> Tensor:
    if not (datatype := _DATATYPES.get(proto.dtype)):
        detail = f"Expected: one of {', '.join(DTYPES.values())}; Actual: dtype {proto.dtype}"
        raise decoding.invalid_input(name, "Invalid input precision", detail)
    shape = budget.declare(name, datatype, [dimension.size for dimension in proto.tensor_shape.dim])
    if datatype == "BYTES":
        decoding.check_value_count(name, shape, len(proto.string_val))
        return Tensor.from_elements(name, proto.string_val, shape)
    if content := proto.tensor_content:
        return decoding.tensor_from_raw(name, datatype, shape, content)
    field, holder = _FIELDS[datatype]
    values = decoding.array_of(getattr(proto, field), holder)
    if field != "half_val":
        return decoding.tensor_from_numbers(name, datatype, shape, values)
    bits = decoding.tensor_from_numbers(name, "UINT16", shape, values)
    return Tensor.wrap(name, datatype, bits.array.view(NUMPY_TYPES[datatype]))


def _response(response: InferResponse, outputs: list[Tensor]) -> bytes:
    message = messages.PredictResponse()
    message.model_spec.name, message.model_spec.version.value = response.model_name, int(response.model_version)
    has_both_forms = sum([tensor.array.size for tensor in outputs]) <= _MOST_VALUES_IN_BOTH_FORMS
    for tensor in outputs:
        if tensor.datatype not in _NUMBERS:
            raise needs_kserve(tensor)
        proto = message.outputs[tensor.name]
        proto.dtype = _NUMBERS[tensor.datatype]
        proto.tensor_shape.SetInParent()
        for size in tensor.shape:
            proto.tensor_shape.dim.add(size=size)
        if tensor.datatype == "BYTES":
            proto.string_val.extend(elements_of(tensor))
        else:
            proto.tensor_content = bytes(tensor)
            if has_both_forms:
                _add_values(proto, tensor)
    return message.SerializeToString()


def _add_values(proto: messages.TensorProto, tensor: Tensor) -> None:
    field, values = _FIELDS[tensor.datatype][0], tensor.array.ravel()
    if field in ("float_val", "double_val"):
        # A packed field of floats is their very bytes, which spares making an object of each.
        proto.MergeFromString(
            field_header(proto.DESCRIPTOR.fields_by_name[field].number, values.nbytes) + bytes(tensor)
        )
    else:
        getattr(proto, field).extend((values.view("uint16") if field == "half_val" else values).tolist())
