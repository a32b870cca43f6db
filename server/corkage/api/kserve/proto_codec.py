"""ModelInferRequest to tensors, and tensors to ModelInferResponse."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from corkage.api.kserve.parameters import refuse_unsupported, shared_place, wanted_output
from corkage.api.message_codec import MessageCodec
from corkage.api.transport.grpc.parsing_cost import parse_within
from corkage.api.transport.messages import Body, Pieces
from corkage.errors import InvalidRequest, short_repr
from corkage.scheduling.members import bytes_of_each, shape_of_each
from corkage.servables.interface import InferRequest, InferResponse
from corkage.telemetry.counters import CallLabels
from corkage.tensors import decoding
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.parameters import Parameters, timeout_in
from corkage.tensors.ports import Ports
from corkage.tensors.shared_memory import SharedInput, SharedMemorySlice, SharedTensors
from corkage.tensors.tensor import Tensor
from corkage_client.wire import inference
from corkage_client.wire.datatypes import CONTENTS_FIELDS, NUMPY_TYPES
from corkage_client.wire.parameters import read_parameters, write_parameters
from corkage_client.wire.raw_contents import RAW_INPUTS_FIELD, RAW_OUTPUTS_FIELD, field_header, parse_with_raw_fields

_WIDENED = {"int_contents": np.int32, "uint_contents": np.uint32}

_Parsed = tuple[inference.ModelInferRequest, Sequence[bytes | memoryview]]


_ID_FIELD = 3
_MOST_CACHED_TEXT = 256


class ProtoCodec(MessageCodec):
    labels = CallLabels("KServe", "gRPC", "ModelInfer")

    def parse(self, body: Body, budget: DecodeBudget) -> _Parsed:
        message, raw = parse_with_raw_fields(
            partial(parse_within, inference.ModelInferRequest, budget=budget), body, RAW_INPUTS_FIELD
        )
        self.model_name, self.model_version, self.request_id = message.model_name, message.model_version, message.id
        return message, raw[:]

    def signature(self, parsed: _Parsed) -> Hashable:
        message, raw = parsed
        # These two have been taken out already.
        message.ClearField("raw_input_contents")
        if self.request_id:
            message.ClearField("id")
        if not raw:
            message = inference.ModelInferRequest()
            message.CopyFrom(parsed[0])
            for entry in message.inputs[:]:
                entry.ClearField("contents")
        return message.SerializeToString(), len(raw)

    def join(self, own: list[Tensor], members: list[Any], ports: Ports) -> list[Tensor]:
        if not members[0][1]:
            contents = zip(*[message.inputs[:] for message, _ in members], strict=True)
            return list(map(_joined_contents, own, contents))
        contents = zip(*[raw for _, raw in members], strict=True)
        return [decoding.joined_from_raw(tensor, list(each)) for tensor, each in zip(own, contents, strict=True)]

    def timeout_of(self, parsed: _Parsed) -> int:
        return timeout_in(read_parameters(parsed[0].parameters)) if parsed[0].parameters else 0

    def decode(self, parsed: _Parsed, ports: Ports, budget: DecodeBudget) -> InferRequest:
        (message, raw), request = parsed, InferRequest(self.model_name, [])
        decoding.check_tensor_count(max(len(message.inputs), len(message.outputs)))
        # A slice is several times quicker to go through than protobuf's own container.
        entries = message.inputs[:]
        places = [shared_place(_parameters(entry.parameters)) if entry.parameters else None for entry in entries]
        if raw and len(raw) != (expected := places.count(None)):
            raise InvalidRequest(
                f"Invalid number of raw_input_contents - Expected: {expected}, one for each input; "
                f"Actual: {len(raw)}. Raw and typed contents cannot be mixed"
            )
        for entry, place in zip(entries, places, strict=True):
            name, datatype = entry.name, entry.datatype
            shape = budget.declare(name, datatype, entry.shape)
            if (raw or place) and entry.HasField("contents") and entry.contents.ListFields():
                detail = f"it has both {'shared' if place else 'raw'} and typed contents"
                raise decoding.invalid_input(name, "Invalid message structure", detail)
            if place:
                budget.declare_shared(name, datatype, shape, place.size)
                request.shared = request.shared or SharedTensors()
                request.shared.inputs.append(SharedInput(name, datatype, shape, place))
            elif raw:
                request.inputs.append(decoding.tensor_from_raw(name, datatype, shape, raw[len(request.inputs)]))
            else:
                request.inputs.append(_from_contents(name, datatype, shape, entry.contents))
        request.outputs = wanted = []
        for output in message.outputs[:]:
            wanted.append(wanted_output(output.name, own := _parameters(output.parameters)))
            if place := shared_place(own):
                request.shared = request.shared or SharedTensors()
                request.shared.outputs[output.name] = place
        if message.parameters:
            request.parameters = _parameters(message.parameters)
        return request

    def encode(self, response: InferResponse, ids: Sequence[str]) -> list[Pieces]:
        members, places, outputs = len(ids), response.places or {}, []
        columns: list[Sequence[bytes | memoryview]] = []
        for tensor in response.outputs:
            outputs.append((tensor.name, tensor.datatype, shape_of_each(tensor, members), places.get(tensor.name)))
            contents = [memoryview(b"")] if tensor.name in places else bytes_of_each(tensor, members)
            if tensor.datatype == "BYTES":
                columns += [field_header(RAW_OUTPUTS_FIELD, each.nbytes) for each in contents], contents
            else:
                columns += [field_header(RAW_OUTPUTS_FIELD, contents[0].nbytes)] * members, contents
        # A handler may echo a client's names, which must not fill the cache.
        describe = (
            _description if sum([len(each[0]) for each in outputs]) < _MOST_CACHED_TEXT else _description.__wrapped__
        )
        shared = describe(response.model_name, response.model_version, *outputs)
        # A message's fields may come in any order, and two messages in a row are read as one.
        if response.parameters:
            write_parameters((more := inference.ModelInferResponse()).parameters, response.parameters)
            shared += more.SerializeToString()
        if any(ids):
            columns.append([field_header(_ID_FIELD, len(text)) + text for text in map(str.encode, ids)])
        return list(map(list, zip([shared] * members, *columns, strict=True)))


@lru_cache(maxsize=256)
def _description(
    model: str, version: str, *outputs: tuple[str, str, tuple[int, ...], SharedMemorySlice | None]
) -> bytes:
    """A response without its values, which is the same for most of a model's requests."""
    message = inference.ModelInferResponse(model_name=model, model_version=version)
    for name, datatype, shape, place in outputs:
        output = message.outputs.add(name=name, datatype=datatype, shape=shape)
        if place:
            write_parameters(output.parameters, place.as_parameters())
    return message.SerializeToString()


def _joined_contents(first: Tensor, entries: Sequence[inference.ModelInferRequest.InferInputTensor]) -> Tensor:
    whole, field = inference.InferTensorContents(), CONTENTS_FIELDS[first.datatype]
    for entry in entries:
        decoding.check_value_count(first.name, first.shape, len(getattr(contents := entry.contents, field)))
        whole.MergeFrom(contents)
    return _from_contents(first.name, first.datatype, (len(entries) * first.shape[0], *first.shape[1:]), whole)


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
        name, datatype, shape, decoding.array_of(values, _WIDENED.get(field, NUMPY_TYPES[datatype]))
    )


def _parameters(given: Mapping[str, inference.InferParameter]) -> Parameters:
    parameters = read_parameters(given)
    refuse_unsupported(parameters)
    return parameters
