"""ModelInferRequest to tensors, and tensors to ModelInferResponse."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from google.protobuf.message import DecodeError

from corkage.api.kserve.outlines import BoundedCache, RequestSignature
from corkage.api.kserve.parameters import refuse_unsupported, shared_place, wanted_output
from corkage.api.transport.grpc.methods import Pieces, Received
from corkage.errors import InvalidRequest, short_repr
from corkage.servables.interface import InferRequest, InferResponse
from corkage.tensors import decoding
from corkage.tensors.parameters import Parameters
from corkage.tensors.shared_memory import SharedInput, SharedMemorySlice, SharedTensors
from corkage.tensors.tensor import Tensor, TensorSignature, signature_of
from corkage_client.wire import inference
from corkage_client.wire.datatypes import CONTENTS_FIELDS, NUMPY_TYPES
from corkage_client.wire.parameters import read_parameters, write_parameters
from corkage_client.wire.raw_contents import RAW_INPUTS_FIELD, RAW_OUTPUTS_FIELD, field_header, parse_with_raw_fields

_WIDENED = {"int_contents": np.int32, "uint_contents": np.uint32}

RawContents = Sequence[bytes | memoryview]
# Each input's labels, and its place among the message's inputs.
_Outline = RequestSignature[tuple[str, str, tuple[int, ...], int]]


def parse_request(data: Received) -> tuple[inference.ModelInferRequest, RawContents]:
    try:
        return parse_with_raw_fields(inference.ModelInferRequest, data, RAW_INPUTS_FIELD)
    except DecodeError:
        raise InvalidRequest("Invalid message - the bytes are not a ModelInferRequest") from None


class RequestDecoder:
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._outlines: BoundedCache[_Outline] = BoundedCache()

    def decode(self, message: inference.ModelInferRequest, raw: RawContents) -> InferRequest:
        """Takes the id and the raw contents out of the message."""
        request_id, raw = message.id, raw[:]
        if raw:
            message.ClearField("raw_input_contents")
            if request_id:
                message.ClearField("id")
            key = message.SerializeToString(), len(raw)
            outline = self._outlines.get(key) or self._outlines.keep(
                key, len(key[0]), lambda: self._outline(message, len(raw))
            )
            inputs = [
                decoding.tensor_from_raw(name, datatype, shape, content)
                for (name, datatype, shape, _), content in zip(outline.inputs, raw, strict=False)
            ]
        else:
            outline = self._outline(message, 0)
            inputs = [
                _from_contents(name, datatype, shape, message.inputs[index].contents)
                for name, datatype, shape, index in outline.inputs
            ]
        name, version = message.model_name, message.model_version
        return InferRequest(name, version, inputs, outline.outputs, outline.parameters, request_id, outline.shared)

    def _outline(self, message: inference.ModelInferRequest, raw_count: int) -> _Outline:
        entries, outputs = message.inputs, message.outputs
        decoding.check_tensor_count(max(len(entries), len(outputs)))
        places = [shared_place(_parameters(entry.parameters)) if entry.parameters else None for entry in entries]
        if raw_count and raw_count != (expected := places.count(None)):
            raise InvalidRequest(
                f"Invalid number of raw_input_contents - Expected: {expected}, one for each input; "
                f"Actual: {raw_count}. Raw and typed contents cannot be mixed"
            )
        budget, inputs, wanted, shared = decoding.DecodeBudget(self._max_bytes), [], [], SharedTensors()
        for index, (entry, place) in enumerate(zip(entries, places, strict=True)):
            name, datatype = entry.name, entry.datatype
            shape = budget.declare(name, datatype, entry.shape)
            if (raw_count or place) and entry.HasField("contents") and entry.contents.ListFields():
                detail = f"it has both {'shared' if place else 'raw'} and typed contents"
                raise decoding.invalid_input(name, "Invalid message structure", detail)
            if place:
                budget.declare_shared(name, datatype, shape, place.size)
                shared.inputs.append(SharedInput(name, datatype, shape, place))
            else:
                inputs.append((name, datatype, shape, index))
        for output in outputs:
            wanted.append(wanted_output(output.name, own := _parameters(output.parameters)))
            if place := shared_place(own):
                shared.outputs[output.name] = place
        parameters = _parameters(message.parameters) if message.parameters else {}
        return RequestSignature(inputs, wanted, parameters, shared if shared.inputs or shared.outputs else None)


def _from_contents(name: str, datatype: str, shape: tuple[int, ...], contents: inference.InferTensorContents) -> Tensor:
    field = CONTENTS_FIELDS.get(datatype)
    filled = [descriptor.name for descriptor, _ in contents.ListFields()]
    if field is None and not filled and not math.prod(shape):
        return decoding.tensor_from_raw(name, datatype, shape, b"")
    if field is None or filled not in ([field], []):
        detail = f"Expected: {field or 'raw_input_contents'} for {short_repr(datatype)}; "
        f"Actual: {', '.join(filled) or 'none'}"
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


def encode_response(response: InferResponse) -> Pieces:
    """Messages that follow one another are read as one, so each part that recurs is serialised only once."""
    pieces: Pieces = [_start(response.model_name, response.model_version)]
    if response.id or response.parameters:
        varying = inference.ModelInferResponse(id=response.id)
        write_parameters(varying.parameters, response.parameters or {})
        pieces.append(varying.SerializeToString())
    for tensor in response.outputs:
        place = response.places.get(tensor.name) if response.places else None
        content = b"" if place else tensor.row_major_bytes()
        pieces += _output_start(signature_of(tensor), place, len(content)), content
    return pieces


@lru_cache(maxsize=512)
def _start(model: str, version: str) -> bytes:
    return inference.ModelInferResponse(model_name=model, model_version=version).SerializeToString()


@lru_cache(maxsize=512)
def _output_start(labels: TensorSignature, place: SharedMemorySlice | None, size: int) -> bytes:
    """All of an output but its raw contents."""
    (name, datatype, shape), message = labels, inference.ModelInferResponse()
    output = message.outputs.add(name=name, datatype=datatype, shape=shape)
    write_parameters(output.parameters, place.as_parameters() if place else {})
    return message.SerializeToString() + field_header(RAW_OUTPUTS_FIELD, size)
