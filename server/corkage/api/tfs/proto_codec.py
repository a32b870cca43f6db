"""PredictRequest to tensors, and tensors to PredictResponse."""

import numpy as np

from corkage.api.tfs import messages
from corkage.api.tfs.signatures import DTYPES
from corkage.errors import InvalidRequest
from corkage.servables.interface import InferRequest, InferResponse, WantedOutput
from corkage.tensors import decoding
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES

_NUMBERS = {datatype: messages.DataType.Value(dtype) for datatype, dtype in DTYPES.items()}
_DATATYPES = {number: datatype for datatype, number in _NUMBERS.items()}
# Where the values are when `tensor_content` is empty, and the type that holds them there.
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


def version_of(spec: messages.ModelSpec) -> str:
    return str(spec.version.value) if spec.version.value else ""


def decode_request(message: messages.PredictRequest, max_bytes: int) -> InferRequest:
    decoding.check_tensor_count(max(len(message.inputs), len(message.output_filter)))
    budget, spec = decoding.DecodeBudget(max_bytes), message.model_spec
    inputs = [_tensor(name, proto, budget) for name, proto in sorted(message.inputs.items(), key=lambda x: x[0])]
    outputs = list(map(WantedOutput, message.output_filter))
    return InferRequest(spec.name, version_of(spec), inputs, outputs, signature_name=spec.signature_name)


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
    values = np.array(getattr(proto, field), holder)
    if field != "half_val":
        return decoding.tensor_from_numbers(name, datatype, shape, values)
    bits = decoding.tensor_from_numbers(name, "UINT16", shape, values)
    return Tensor.wrap(name, datatype, bits.array.view(NUMPY_TYPES[datatype]))


def encode_response(response: InferResponse) -> bytes:
    message = messages.PredictResponse()
    message.model_spec.name, message.model_spec.version.value = response.model_name, int(response.model_version)
    for tensor in response.outputs:
        if tensor.datatype not in _NUMBERS:
            raise beyond_tensorflow(tensor)
        proto = message.outputs[tensor.name]
        proto.dtype = _NUMBERS[tensor.datatype]
        proto.tensor_shape.SetInParent()
        for size in tensor.shape:
            proto.tensor_shape.dim.add(size=size)
        if tensor.datatype == "BYTES":
            proto.string_val.extend(elements_of(tensor))
        else:
            proto.tensor_content = bytes(tensor)
    return message.SerializeToString()


def elements_of(tensor: Tensor) -> list[bytes]:
    try:
        return tensor.elements()
    except ValueError:
        # Python code may give BYTES without their lengths.
        raise beyond_tensorflow(tensor) from None


def beyond_tensorflow(tensor: Tensor) -> InvalidRequest:
    return InvalidRequest(
        f"Output {tensor.name!r} is {tensor.datatype} in a form that this API cannot carry - use KServe v2"
    )
