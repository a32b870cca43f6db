"""A client's mistake gets a 4xx that says what was expected, and the server goes on."""

import json

import grpc
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness.calls import (
    BOTH_PROTOCOLS,
    call_grpc,
    flat_json,
    from_raw,
    grpc_request,
    head,
    infer_path,
    post,
    read_rest,
    refusal,
)
from harness.documents import assert_same_values
from harness.searches import tries

ROW = np.float32([[1, 2, 3, 4]])
PAIR = np.float32([[1, 2]])


@pytest.fixture(autouse=True)
def the_next_request_works(server):
    yield
    assert flat_json(server, "add", {"x": ROW})["y"].tolist() == [[2, 3, 4, 5]]


@pytest.mark.parametrize(
    ("datatype", "data", "expected"),
    [
        ("UINT8", [300], "300"),
        ("UINT8", [-1], "-1"),
        ("UINT64", [-1], "-1"),
        ("INT8", [128], "128"),
        ("INT32", [1.5], "1.5"),
        ("INT64", [2**63], "9223372036854775808"),
        ("UINT64", [2**64], "integers from 0 to 18446744073709551615"),
        ("INT32", [float("nan")], "nan"),
        ("FP32", [1e39], "does not fit FP32"),
        ("FP16", [65520], "does not fit FP16"),
        ("FP32", [1, "2"], "Expected: numbers for FP32; Actual: '2'"),
        ("FP32", [1, None], "Actual: null"),
        ("FP32", [1, True], "Actual: true"),
        ("FP32", [{"b64": "AAAA"}], "Expected: numbers"),
        ("FP32", [[1, 2], [3]], "ragged"),
        ("FP32", [[1, 2], []], "ragged"),
        ("FP32", [[1], 2], "ragged"),
        ("BOOL", [1], "true or false"),
        ("BYTES", [1], "strings"),
    ],
)
@pytest.mark.parametrize("repeats", [1, 2000], ids=["small", "bulk"])
def test_values_that_do_not_fit(server, datatype, data, expected, repeats):
    entry = {"name": "x", "datatype": datatype, "shape": [repeats, len(data)], "data": data * repeats}
    reply = post(server, datatype, {"inputs": [entry]})
    assert reply.status_code == 400
    assert expected in reply.json()["error"]
    assert reply.json()["error"].endswith("input name: x")


@pytest.mark.parametrize(
    ("change", "status", "expected"),
    [
        ({"shape": "2"}, 400, "an array of whole numbers"),
        ({"shape": [2.0, 2]}, 400, "an array of whole numbers"),
        ({"shape": [True, 4]}, 400, "an array of whole numbers"),
        ({"shape": [-1]}, 400, "no negative size"),
        ({"shape": [2**32, 2**32]}, 400, "overflows"),
        ({"shape": [0, 2**62, 2**62]}, 400, "overflows"),
        ({"shape": [1] * 100}, 400, "at most 32 axes"),
        ({"shape": [2**30, 4]}, 413, "needs 17179869184 bytes"),
        ({"shape": [2**40, 0], "data": []}, 413, "--max_request_bytes"),
        ({"shape": [2, 2], "data": [1, 2, 3]}, 400, "Expected: 4 for shape (2,2); Actual: 3"),
        ({"datatype": "float32"}, 400, "one of BOOL"),
        ({"datatype": None}, 400, "'datatype' of input 'x' as a string"),
        ({"name": 7}, 400, "'name' of an input as a string"),
        ({"data": 3}, 400, "data as an array"),
        ({"data": None}, 400, "Actual: neither"),
        ({"parameters": {"binary_data_size": 16}}, 400, "Actual: both"),
        ({"parameters": {"shared_memory_region": "r"}}, 400, "shared_memory_region"),
    ],
)
def test_malformed_inputs(server, change, status, expected):
    entry = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]} | change
    reply = post(server, "add", {"inputs": [entry]})
    assert reply.status_code == status, reply.text
    assert expected in reply.json()["error"]


@pytest.mark.parametrize(
    "body",
    [
        *[b"", b"{", b"[]", b"null", b"{}", b'{"inputs": {}}', b'{"inputs": [1]}', b'{"inputs": []}', b"\xff\xfe"],
        *[b'{"inputs": [], "id": 1}', b'{"inputs": [], "outputs": [{}]}', b'{"inputs": [], "parameters": {"a": []}}'],
        *[b"[" * 100000, b"[" * 100000 + b"NaN", b'{"inputs": [], "id": "\\ud800", "a": NaN}'],
        b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [NaN, 1e999, 0, 0]}]}',
    ],
    ids=lambda body: repr(body[:40]),
)
def test_malformed_bodies(server, body):
    reply = server.http.post(infer_path("add"), content=body)
    assert reply.status_code == 400
    assert reply.json()["error"].startswith("Invalid")


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
@pytest.mark.parametrize(
    ("model", "inputs", "options", "status", "expected"),
    [
        ("add", {"x": ROW.astype(np.float64)}, {}, 400, "Invalid input precision - Expected: FP32; Actual: FP64"),
        ("add", {"x": PAIR}, {}, 400, "Invalid input shape - Expected: (-1,4); Actual: (1,2); input name: x"),
        ("add", {"x": ROW[0]}, {}, 400, "Invalid number of shape dimensions"),
        ("described", {"x": np.ones((5, 2), "f")}, {}, 400, "Invalid input batch size - Expected: (1:4,2)"),
        ("add", {"X": ROW}, {}, 400, "Missing input with specific name - Expected: x; there is no input 'X' (did"),
        ("add", {"x": ROW, "z": ROW}, {}, 400, "Invalid number of inputs"),
        ("pair", {"a": PAIR}, {}, 400, "missing: b"),
        ("pair", {"a": np.ones((2, 2), "f"), "b": np.ones((3, 2), "f")}, {}, 400, "cannot run on these inputs"),
        ("pair-openvino", {"a": np.ones((2, 2), "f"), "b": np.ones((3, 2), "f")}, {}, 400, "cannot run on these"),
        ("lookup", {"x": np.array([7])}, {}, 400, "out of data bounds"),
        ("batched", {"x": np.ones((9, 5), "f")}, {}, 400, "Invalid input shape"),
        ("add", {"x": ROW}, {"outputs": ["z"]}, 400, "Invalid output name - Expected: y; Actual: 'z'"),
        ("add", {"x": ROW}, {"outputs": ["y", "y"]}, 400, "requested twice"),
        ("add", {"x": ROW}, {"parameters": {"sequence_id": 5}}, 400, "stateful sequences are not supported"),
        ("add", {"x": ROW}, {"parameters": {"priority": "high"}}, 400, "Invalid parameter priority"),
        ("add", {"x": ROW}, {"version": "latest"}, 400, "Expected: a number"),
        ("add", {"x": ROW}, {"version": 2}, 404, "'add' serves version 1"),
        ("addd", {"x": ROW}, {}, 404, "did you mean 'add'?"),
        ("ż" * 5000, {"x": ROW}, {}, 404, "name is not found"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_requests_that_do_not_suit_the_model(server, call, model, inputs, options, status, expected):
    refused = refusal(call, server, model, inputs, **options)
    assert refused.status == status, refused
    assert expected in refused.text


def test_a_null_list_of_outputs_hides_no_ragged_nesting(server):
    entry = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [[1, 1, 1], 1]}
    assert "ragged" in post(server, "add", {"inputs": [entry], "outputs": None, "id": " " * 3000}).text


def test_an_input_named_twice(server):
    entry = {"name": "a", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    reply = post(server, "pair", {"inputs": [entry, entry]})
    assert reply.status_code == 400, reply.text
    assert "given twice" in reply.text


def edited(model, x, typed, edit):
    request = grpc_request(model, {"x": x}, typed=typed)
    edit(request, request.inputs[0])
    return request


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (edited("add", ROW, False, lambda r, _: r.raw_input_contents.append(b"")), "Expected: 1, one for each"),
        (edited("add", ROW, False, lambda _, x: x.contents.fp32_contents.append(1)), "both raw and typed"),
        (edited("add", ROW, False, lambda _, x: x.shape.append(2)), "Expected: 32 bytes for FP32 (1,4,2); Actual: 16"),
        (edited("add", ROW, False, lambda _, x: x.shape.append(-1)), "no negative size"),
        (edited("add", ROW, False, lambda _, x: x.shape.extend([2**32, 2**32])), "overflows"),
        (edited("add", ROW, True, lambda _, x: x.contents.fp32_contents.append(1)), "Expected: 4 for shape"),
        (edited("add", ROW, True, lambda _, x: setattr(x, "datatype", "FP64")), "Expected: fp64_contents"),
        (edited("FP16", ROW, True, lambda _, x: setattr(x, "datatype", "FP16")), "Expected: raw_input_contents"),
        (edited("INT8", np.int32([[200]]), True, lambda _, x: setattr(x, "datatype", "INT8")), "200 does not fit INT8"),
        (edited("BOOL", np.uint8([[2]]), False, lambda _, x: setattr(x, "datatype", "BOOL")), "0 or 1"),
        (edited("BYTES", np.uint32([[9]]), False, lambda _, x: setattr(x, "datatype", "BYTES")), "says 9 bytes"),
        (edited("BYTES", np.uint8([[9]]), False, lambda _, x: setattr(x, "datatype", "BYTES")), "ends after 0"),
        (edited("BYTES", np.uint64([[0]]), False, lambda _, x: setattr(x, "datatype", "BYTES")), "4 more bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_grpc_tensors(server, request_, expected):
    refused = refusal(call_grpc, server, request_)
    assert refused.status == 400, refused
    assert expected in refused.text


@pytest.mark.parametrize("size", [3, 2**17])
def test_bytes_that_are_not_a_message(server, size):
    with pytest.raises(grpc.RpcError) as raised:
        server.channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(b"\xff" * size)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
def test_a_request_past_the_cap(server, call):
    assert refusal(call, server, "UINT8", {"x": np.zeros((33, 2**20), np.uint8)}).status == 413


def test_json_past_its_cap_is_pointed_to_binary_data(server):
    reply = server.http.post(infer_path("add"), content=b" " * (8 * 2**20 + 1))
    assert reply.status_code == 413, reply.text
    assert "binary data" in reply.text


def test_too_many_tensors(server):
    assert post(server, "add", {"inputs": [{}] * 5000}).status_code == 413


SCALARS = st.none() | st.booleans() | st.integers(-2, 2**65) | st.floats() | st.text(max_size=4)
JUNK = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=2), inner))
PARAMETERS = JUNK | st.dictionaries(
    st.sampled_from(["binary_data_size", "binary_data", "binary_data_output", "priority", "timeout"]), JUNK
)
INPUTS = st.fixed_dictionaries(
    {
        "name": st.just("x") | JUNK,
        "datatype": st.sampled_from([*["FP32"] * 3, "BYTES", "INT8", "BOOL", "UINT4"]) | JUNK,
        "shape": st.lists(st.integers(0, 2), max_size=3) | JUNK,
    },
    optional={"data": st.lists(SCALARS, max_size=4) | JUNK, "parameters": PARAMETERS},
)
OUTPUTS = st.fixed_dictionaries({"name": st.just("y") | JUNK}, optional={"parameters": PARAMETERS})


@settings(max_examples=tries(300))
@given(
    document=st.fixed_dictionaries(
        {"inputs": st.lists(INPUTS, max_size=2), "padding": st.sampled_from(["", "." * 3000])},
        optional={"id": JUNK, "parameters": PARAMETERS, "outputs": st.lists(OUTPUTS, max_size=2) | JUNK},
    ),
    tail=st.none() | st.binary(max_size=16),
    model=st.sampled_from(["FP32", "BYTES", "padded"]),
)
@example(document={"inputs": [head("x", PAIR) | {"data": [0.1, 2**65]}]}, tail=None, model="FP32")
@example(document={"inputs": [head("x", np.empty((2, 1), object)) | {"data": ["ż", ""]}]}, tail=b"", model="BYTES")
@example(document={"inputs": [head("x", np.empty((2, 1), object)) | {"data": ["a", "b"]}]}, tail=None, model="padded")
def test_no_document_gives_a_server_error(server, document, tail, model):
    reply = post(server, model, document, tail)
    assert reply.status_code in (200, 400, 413), (json.dumps(document), reply.text)
    if reply.status_code == 200:
        ((entry,), (answer,)) = document["inputs"], read_rest(reply).values()
        assert list(answer.shape) == entry["shape"]
        sent = entry["data"] if "data" in entry else from_raw(tail or b"", entry["datatype"], answer.shape).tolist()
        assert_same_values(answer.tolist(), sent)
