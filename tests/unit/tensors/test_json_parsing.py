"""Converting long arrays piece by piece gives what parsing the whole document gives."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corkage import InvalidRequest
from corkage.errors import TooLarge
from corkage.tensors import json_parsing
from corkage.tensors.decoding import DecodeBudget

TOKENS = [
    "0",
    "1",
    "-1",
    "300",
    "1.0",
    "2.5",
    "1e40",
    "NaN",
    "true",
    "null",
    "",
    " ",
    "[1]",
    '"a"',
    "18446744073709551615",
]


def outcome(text, datatype, count):
    try:
        document = json_parsing.parse_inference_request(text, budget := DecodeBudget(2**20))
        data = document["inputs"][0]["data"]
        return bytes(json_parsing.tensor_from_data("x", datatype, (count,), data, budget)), document.get("other")
    except InvalidRequest:
        return "refused"


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(TOKENS), min_size=1, max_size=3, unique=True).flatmap(
        lambda chosen: st.lists(st.sampled_from(["1", *chosen]), max_size=12)
    ),
    st.sampled_from(["FP32", "FP16", "BF16", "UINT8", "INT64", "UINT64", "BOOL", "BYTES"]),
    st.sampled_from([0, 0, 0, 1, -1]),
    st.sampled_from(["0", '{"data": [1, 2, 3, 4, 5, 6]}', json.dumps('"data": [1, 2, 3, 4, 5, 6]')]),
)
def test_any_array(tokens, datatype, surplus, other):
    text = f'{{"inputs": [{{"data" : [{",".join(tokens)}]}}], "other": {other}}}'.encode()
    whole = outcome(text, datatype, count := max(0, len(tokens) + surplus))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_parsing, "LONG_BYTES", 4)
        patch.setattr(json_parsing, "_CHUNK_BYTES", 3)
        assert outcome(text, datatype, count) == whole


@pytest.mark.parametrize("item", [b"{}", b"[]", b"0", b'""', b"null"])
def test_objects_are_counted_before_they_are_made(item):
    with pytest.raises(TooLarge, match="Parsing the JSON would take"):
        json_parsing.parse_inference_request(b'{"inputs":[%b' % ((item + b",") * 10**6), DecodeBudget(2**20))
