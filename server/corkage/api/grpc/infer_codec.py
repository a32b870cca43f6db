"""ModelInferRequest to tensors, and tensors to ModelInferResponse."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from google.protobuf.message import DecodeError

from corkage.errors import InvalidRequest, brief
from corkage.servables.interface import InferRequest, InferResponse, Parameters
from corkage.servables.parameters import refuse_unsupported, shared_place, wanted_output
from corkage.servables.shared_memory import SharedInput, SharedTensors
from corkage.tensors import decoding
from corkage.tensors.tensor import Tensor
from corkage_client.wire import inference
from corkage_client.wire.datatypes import CONTENTS_FIELDS, NUMPY_TYPES
from corkage_client.wire.parameters import read_parameters, write_parameters
from corkage_client.wire.raw_contents import RAW_INPUTS_FIELD, RAW_OUTPUTS_FIELD, parse_with_raw_fields, raw_fields

_WIDENED = {"int_contents": np.int32, "uint_contents": np.uint32}

RawContents = Sequence[bytes | memoryview]


def parse_request(data: bytes | memoryview) -> tuple[inference.ModelInferRequest, RawContents]:
    try:
        return parse_with_raw_fields(inference.ModelInferRequest, data, RAW_INPUTS_FIELD)
    except DecodeError:
        raise InvalidRequest("Invalid message - the bytes are not a ModelInferRequest") from None


def decode_request(message: inference.ModelInferRequest, raw: RawContents, max_bytes: int) -> InferRequest:
    entries, outputs = message.inputs, message.outputs
    decoding.check_tensor_count(max(len(entries), len(outputs)))
    places = [shared_place(_parameters(entry.parameters)) if entry.parameters else None for entry in entries]
    if raw and len(raw) != (expected := places.count(None)):
        raise InvalidRequest(
            f"Invalid number of raw_input_contents - Expected: {expected}, one for each input; Actual: {len(raw)}. "
            "Raw and typed contents cannot be mixed"
        )
    allowance, inputs, shared = decoding.Allowance(max_bytes), list[Tensor](), SharedTensors()
    for entry, place in zip(entries, places, strict=True):
        name, datatype = entry.name, entry.datatype
        shape = allowance.declare(name, datatype, entry.shape)
        if (raw or place) and entry.HasField("contents") and entry.contents.ListFields():
            other = "shared" if place else "raw"
            raise decoding.invalid_input(name, "Invalid message structure", f"it has both {other} and typed contents")
        if place:
            allowance.declare_shared(name, datatype, shape, place.size)
            shared.inputs.append(SharedInput(name, datatype, shape, place))
        elif raw:
            inputs.append(decoding.tensor_from_raw(name, datatype, shape, raw[len(inputs)]))
        else:
            inputs.append(_from_contents(name, datatype, shape, entry.contents))
    wanted = []
    for output in outputs:
        wanted.append(wanted_output(output.name, own := _parameters(output.parameters)))
        if place := shared_place(own):
            shared.outputs[output.name] = place
    parameters = _parameters(message.parameters) if message.parameters else {}
    request = InferRequest(message.model_name, message.model_version, inputs, wanted, parameters, message.id)
    request.shared = shared if shared.inputs or shared.outputs else None
    return request


def _from_contents(name: str, datatype: str, shape: tuple[int, ...], contents: inference.InferTensorContents) -> Tensor:
    field = CONTENTS_FIELDS.get(datatype)
    filled = [descriptor.name for descriptor, _ in contents.ListFields()]
    if field is None and not filled and not math.prod(shape):
        return decoding.tensor_from_raw(name, datatype, shape, b"")
    if field is None or filled not in ([field], []):
        detail = (
            f"Expected: {field or 'raw_input_contents'} for {brief(datatype)}; Actual: {', '.join(filled) or 'none'}"
        )
        raise decoding.invalid_input(name, "Invalid message structure", detail)
    values = getattr(contents, field)
    decoding.check_value_count(name, shape, len(values))
    if datatype == "BYTES":
        return Tensor.from_elements(name, values, shape)
    return decoding.tensor_from_numbers(
        name, datatype, shape, np.array(values, _WIDENED.get(field, NUMPY_TYPES[datatype]))
    )


def _parameters(given: Mapping[str, inference.InferParameter]) -> Parameters:
    parameters = read_parameters(given)
    refuse_unsupported(parameters)
    return parameters


def encode_response(response: InferResponse) -> list[bytes | memoryview]:
    """Pieces that make the message when joined."""
    message = inference.ModelInferResponse(
        model_name=response.model_name, model_version=response.model_version, id=response.id
    )
    contents = []
    for tensor in response.outputs:
        output = message.outputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
        if response.places and (place := response.places.get(tensor.name)):
            write_parameters(output.parameters, place.as_parameters())
            contents.append(memoryview(b""))
        else:
            contents.append(tensor.row_major_bytes())
    if response.parameters:
        write_parameters(message.parameters, response.parameters)
    return [message.SerializeToString(), *raw_fields(RAW_OUTPUTS_FIELD, contents)]
