"""Every value comes back as it was sent, or is refused."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from harness.calls import (
    BOTH_PROTOCOLS,
    CONTENTS,
    DTYPES,
    EVERY_TRANSPORT,
    assert_same_bits,
    flat_json,
    grpc_raw,
    grpc_stream,
    grpc_typed,
    nested_json,
    post,
    refusal,
    rest_binary,
    strings,
    to_raw,
)

AWKWARD_BYTES = strings(b"a\0\0", b"\0b", b"", b"\xff\xfe", "żółć").reshape(1, 5)

ON_OPENVINO = [datatype for datatype in DTYPES if datatype != "FP64"]


def extremes(datatype):
    dtype = np.dtype(DTYPES[datatype])
    if datatype == "BYTES":
        return strings("a\0\0", "\0b", "", "żółć").reshape(2, 2)
    if datatype == "BOOL":
        return np.array([[True, False], [False, True]])
    if "INT" in datatype:
        return np.array([[np.iinfo(dtype).min, np.iinfo(dtype).max], [0, 1]], dtype)
    limits = ml_dtypes.finfo(dtype)
    return np.array([[limits.min, limits.max, limits.smallest_normal], [0.1, -0.0, 1 + limits.eps]], dtype)


def transports(datatype):
    return [call for call in EVERY_TRANSPORT if call is not grpc_typed or datatype in CONTENTS]


@pytest.mark.parametrize("datatype", DTYPES)
@pytest.mark.parametrize("backend", ["", "-onnxruntime"])
def test_extreme_values_survive_every_transport(server, datatype, backend):
    for call in transports(datatype):
        assert_same_bits(call(server, datatype + backend, {"x": extremes(datatype)})["y"], extremes(datatype))


@pytest.mark.parametrize("datatype", ON_OPENVINO)
def test_every_datatype_but_fp64_runs_on_openvino(server, datatype):
    x = extremes(datatype)
    if datatype in ("UINT32", "INT64", "UINT64"):
        x = np.array([[0, 1, 2**24]], DTYPES[datatype])
    for call in transports(datatype):
        assert_same_bits(call(server, f"{datatype}-openvino", {"x": x})["y"], x)


@pytest.mark.parametrize(
    ("datatype", "backend"),
    [*((each, "openvino") for each in ON_OPENVINO), *((each, "onnxruntime") for each in DTYPES)],
)
def test_empty_tensors(server, datatype, backend):
    for shape in ((0, 3), (2, 0)):
        x = np.empty(shape, DTYPES[datatype])
        for call in transports(datatype):
            assert_same_bits(call(server, f"{datatype}-{backend}", {"x": x})["y"], x)


@given(data=st.data(), call=st.sampled_from(EVERY_TRANSPORT))
def test_any_numbers_survive_any_transport(server, data, call):
    datatype = data.draw(st.sampled_from([name for name in DTYPES if name not in ("BF16", "BYTES")]))
    shape = arrays.array_shapes(min_dims=2, max_dims=2, min_side=0, max_side=40)
    x = data.draw(arrays.arrays(DTYPES[datatype], shape))
    if call not in transports(datatype):
        return
    y = call(server, datatype, {"x": x})["y"]
    if call in (flat_json, nested_json, grpc_typed) and "FP" in datatype:
        # As numbers, all NaNs are one.
        x, y = (np.where(np.isnan(each), each.dtype.type("nan"), each) for each in (x, y))
    assert_same_bits(y, x)


@pytest.mark.parametrize(
    ("datatype", "values"), [("FP16", [0.5, -2, 65504]), ("FP32", [1234567.5, 0.1, 3e-7]), ("FP64", [1.000000000001])]
)
@pytest.mark.parametrize("repeats", [1, 1000])
def test_json_numbers_keep_every_bit(server, datatype, values, repeats):
    data = values * repeats
    reply = post(
        server, datatype, {"inputs": [{"name": "x", "datatype": datatype, "shape": [1, len(data)], "data": data}]}
    )
    assert_same_bits(np.array(reply.json()["outputs"][0]["data"], DTYPES[datatype]), np.array(data, DTYPES[datatype]))


@pytest.mark.parametrize("repeats", [1, 1000])
def test_non_finite_floats_travel_in_json(server, repeats):
    x = np.float32([[np.nan, np.inf, -np.inf, 0.1]] * repeats)
    assert_same_bits(flat_json(server, "FP32", {"x": x})["y"], x)


def test_bf16_in_json_rounds_to_the_nearest(server):
    entry = {"name": "x", "datatype": "BF16", "shape": [1, 2], "data": [1.0, 0.3]}
    reply = post(server, "BF16-openvino", {"inputs": [entry], "parameters": {"binary_data_output": True}})
    assert reply.content.endswith(b"\x80\x3f\x9a\x3e")
    assert b'"datatype":"BF16"' in reply.content


@pytest.mark.parametrize("call", [rest_binary, grpc_raw, grpc_typed, grpc_stream])
def test_bytes_are_exact_on_binary_transports(server, call):
    assert_same_bits(call(server, "BYTES", {"x": AWKWARD_BYTES})["y"], AWKWARD_BYTES)


def test_bytes_that_are_not_text_are_refused_where_text_is_needed(server):
    entry = {"name": "x", "datatype": "BYTES", "shape": [1, 5]}
    reply = post(server, "BYTES", {"inputs": [entry]}, to_raw(AWKWARD_BYTES))
    assert reply.status_code == 400
    assert "not UTF-8" in reply.text
    assert "binary_data_output" in reply.text
    assert "element 3 is not" in refusal(grpc_raw, server, "BYTES-onnxruntime", {"x": AWKWARD_BYTES}).text


@pytest.mark.parametrize("call", EVERY_TRANSPORT)
@pytest.mark.parametrize("model", ["scalar", "scalar-openvino"])
def test_a_scalar_stays_a_scalar(server, call, model):
    assert_same_bits(call(server, model, {"x": np.array(3, np.int32)})["y"], np.array(3, np.int32))
    assert server.get(f"/v2/models/{model}")["inputs"][0]["shape"] == []


@pytest.mark.parametrize("call", [flat_json, grpc_raw])
def test_wide_integers_are_exact_or_refused(server, call):
    inputs = {"x": np.array([2**40 + 1])}
    assert call(server, "add_int64", inputs)["y"].tolist() == [2**40 + 2]
    refused = refusal(call, server, "add_int64-openvino", inputs)
    assert refused.status == 400
    assert '"backend": "onnxruntime"' in refused.text


@pytest.mark.parametrize("call", [flat_json, rest_binary, grpc_typed])
def test_strings_are_padded_for_a_uint8_matrix_and_cut_again(server, call):
    texts = strings("one", "", "żółć")
    assert_same_bits(call(server, "padded", {"x": texts})["y_string"], texts)
    assert server.get("/v2/models/padded")["outputs"][0]["datatype"] == "UINT8"
    assert call(server, "UINT8", {"x": strings("ab", "c")})["y"].tolist() == [[97, 98, 0], [99, 0, 0]]


def test_padding_is_refused_before_it_outgrows_the_limit(server):
    assert refusal(grpc_raw, server, "padded", {"x": strings("a" * 2**20, *[""] * 100)}).status == 413


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_eight_mebibytes(server, call, backend):
    x = np.random.default_rng(0).random((2, 2**20), np.float32)
    assert_same_bits(call(server, f"FP32-{backend}", {"x": x})["y"], x)
