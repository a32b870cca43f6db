"""Converting long arrays piece by piece gives what parsing the whole document gives."""

import json
from itertools import cycle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corkage import InvalidRequest
from corkage.api.nested_json import tensor_from_nested
from corkage.errors import TooLarge
from corkage.tensors import json_parsing
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.element_types import BY_DATATYPE
from corkage.tensors.ports import Port
from corkage.tensors.shapes import ANY_SHAPE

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


def nested(shape, values):
    return f"[{', '.join(nested(shape[1:], values) for _ in range(shape[0]))}]" if shape else next(values)


@settings(max_examples=400)
@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=4),
    st.lists(
        st.sampled_from(["1", "2", "-3", "2.5e0", str(2**53 + 1)]) | st.sampled_from(TOKENS), min_size=1, max_size=3
    ),
    st.lists(
        st.tuples(st.integers(0), st.sampled_from(["", "[", "]", ",", "1", "],[", "[]"]), st.integers(0, 2)), max_size=1
    ),
    st.sampled_from(["FP32", "FP16", "UINT8", "INT64", "UINT64", "BOOL", "BYTES", None]),
    st.sampled_from(
        ["%s", '{"x": %s}', '{"inputs": {"x": %s}}', '{"inputs": [{"data": %s}]}', '{"a": "\\": %s", "x": 1}']
    ),
)
def test_any_nested_array_in_any_protocol(shape, tokens, slips, datatype, frame):
    text = nested(shape, cycle(tokens))
    for place, inserted, removed in slips:
        text = text[: place % len(text)] + inserted + text[place % len(text) + removed :]
    port = datatype and Port(0, "x", BY_DATATYPE[datatype], ANY_SHAPE)

    def converted():
        try:
            document = json_parsing.parse_inference_request((frame % text).encode(), budget := DecodeBudget(2**20))
            if "data" in frame:
                data = document["inputs"][0]["data"]
                tensor = json_parsing.tensor_from_data("x", datatype or "FP64", tuple(shape), data, budget)
            else:
                values = document if frame == "%s" else document.get("inputs", document)["x"]
                tensor = tensor_from_nested("x", values, port, budget)
            return tensor.datatype, tensor.shape, bytes(tensor), document.get("a") if '"a"' in frame else None
        except InvalidRequest:
            return "refused"

    whole = converted()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_parsing, "LONG_BYTES", 2)
        assert converted() == whole


@pytest.mark.parametrize("shape", [(20_000,), (1, 3, 80, 90), (5000, 1, 2)])
def test_long_nested_numbers_become_no_objects(shape):
    values = np.arange(np.prod(shape)).reshape(shape) / 2
    text = json.dumps({"x": values.tolist()}, indent=1).encode()
    assert np.array_equal(json_parsing.parse_inference_request(text, DecodeBudget(2**20))["x"].values, values)
