import pytest
from tritonclient.grpc.service_pb2 import ModelInferRequest

from corkage.api.transport.grpc.parsing_cost import parse_within
from corkage.errors import InvalidRequest, TooLarge
from corkage.tensors.decoding import DecodeBudget
from corkage_client.wire.raw_contents import field_header


def within(number, content):
    return field_header(number, len(content)) + content


@pytest.mark.parametrize(
    "message",
    [
        b"\x2a\x00" * 300_000,
        b"\x7b\x7c" + b"\x2a\x00" * 300_000,
        within(5, within(3, bytes(5_000_000))),
        within(5, within(5, within(3, bytes(5_000_000)))),
    ],
    ids=["inputs", "inputs after an unknown group", "axes", "packed values"],
)
def test_what_would_take_too_much_is_refused_at_any_depth(message):
    with pytest.raises(TooLarge):
        parse_within(ModelInferRequest, message, DecodeBudget(2**20))


def test_an_ordinary_message_is_charged_and_a_broken_one_is_named():
    request, charged = ModelInferRequest(model_name="m"), []
    request.inputs.add().contents.int64_contents.extend(range(10**5))
    message = request.SerializeToString()
    assert parse_within(ModelInferRequest, message, DecodeBudget(2**20, charged.append)) == request
    assert sum(charged) >= 8 * 10**5
    with pytest.raises(InvalidRequest, match="not a ModelInferRequest"):
        parse_within(ModelInferRequest, message[:-1] + b"\xff", DecodeBudget(2**20))
