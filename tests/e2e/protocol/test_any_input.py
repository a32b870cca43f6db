"""Seeded searches for a tensor that changes on its way, and for an input that gives a 5xx, a hang or a crash."""

import json
import math
import socket
import struct
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from ovmsclient.tfs_compat.protos.tensorflow_serving.apis.predict_pb2 import PredictResponse
from tritonclient.grpc.service_pb2 import ModelInferResponse

from harness import models
from harness.calls import (
    CONTENTS,
    DTYPES,
    EVERY_TRANSPORT,
    HEADER_LENGTH,
    Refused,
    assert_same_bits,
    flat_json,
    from_raw,
    grpc_raw,
    grpc_request,
    grpc_typed,
    head,
    infer_path,
    nested_json,
    read_grpc,
    read_rest,
    strings,
    to_raw,
)
from harness.documents import assert_same_values
from harness.searches import tries
from harness.server import Server
from harness.tfs import FIELDS, TFS_TRANSPORTS, post_predict, predict_request, tfs_columns, tfs_rows, tfs_typed

TRANSPORTS = [*EVERY_TRANSPORT, *TFS_TRANSPORTS]
# These pass each float through a Python float, which does not keep every NaN's bits.
AS_NUMBERS = {flat_json, nested_json, grpc_typed, tfs_typed, tfs_rows, tfs_columns}
SAMPLES = {
    "FP32": np.ones((2, 2), "f"),
    "BYTES": strings("ab", "", "c", "ż").reshape(2, 2),
    "BOOL": np.eye(2, dtype=bool),
}


def random_tensor(random, datatype, calls):
    shape = random.integers(1, 4, 2)
    if datatype == "BYTES":
        is_text = {flat_json, nested_json} & calls
        pieces = ["", "\0", "ż", '"\\', "😀", "a"] if is_text else [b"", b"\0", b"\xff\xfe", b"a\0\0"]
        return strings(*(pieces[index] for index in random.integers(len(pieces), size=shape.prod()))).reshape(shape)
    dtype = np.dtype(DTYPES[datatype])
    array = random.integers(2 if datatype == "BOOL" else 256, size=shape.prod() * dtype.itemsize, dtype=np.uint8).view(
        dtype
    )
    if AS_NUMBERS & calls:
        with np.errstate(invalid="ignore"):
            array[array != array] = 0
    return array.reshape(shape)


@pytest.mark.parametrize("datatype", DTYPES)
def test_any_bits_survive_every_pair_of_transports(server, datatype):
    random = np.random.default_rng(0)
    usable = [call for call in TRANSPORTS if call is not grpc_typed or datatype not in ("FP16", "BF16")]
    for first in usable:
        for second in usable:
            x = random_tensor(random, datatype, {first, second})
            assert_same_bits(second(server, datatype, {"x": first(server, datatype, {"x": x})["y"]})["y"], x)


@st.composite
def damaged(draw, whole):
    data = bytearray(whole)
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        extreme = st.sampled_from([b"", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"-", b"9" * 20, b"\0", b"[", b"e9"])
        data[start : start + draw(st.integers(0, 4))] = draw(extreme | st.binary(max_size=2))
    return bytes(data)


@settings(max_examples=tries(400))
@given(st.sampled_from(list(SAMPLES)), st.sampled_from(["", "-openvino"]), st.data())
def test_a_damaged_binary_body(server, datatype, backend, data):
    raw = to_raw(SAMPLES[datatype])
    entry = head("x", SAMPLES[datatype]) | {"parameters": {"binary_data_size": len(raw)}}
    text = json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()
    text, raw = (data.draw(damaged(text)), raw) if data.draw(st.booleans()) else (text, data.draw(damaged(raw)))
    reply = server.http.post(
        infer_path(datatype + backend), content=text + raw, headers={HEADER_LENGTH: str(len(text))}
    )
    assert reply.status_code in (200, 400, 413), reply.text
    if reply.status_code == 200:
        (entry,) = json.loads(text)["inputs"]
        assert_same_bits(read_rest(reply)["y"], from_raw(raw, datatype, entry["shape"]))


def sent_in_kserve(request, datatype):
    ((entry,), raw) = request.inputs, request.raw_input_contents
    if raw:
        return from_raw(raw[0], datatype, entry.shape)
    return np.array(list(getattr(entry.contents, f"{CONTENTS[datatype]}_contents")), DTYPES[datatype]).reshape(
        entry.shape
    )


def held_by(proto, datatype):
    """As in TensorFlow, the last of too few values fills the rest."""
    shape = [dimension.size for dimension in proto.tensor_shape.dim]
    if proto.tensor_content:
        return from_raw(proto.tensor_content, datatype, shape)
    values = list(getattr(proto, f"{FIELDS[datatype]}_val"))
    return np.array(values + values[-1:] * (math.prod(shape) - len(values)), DTYPES[datatype]).reshape(shape)


@settings(max_examples=tries(400))
@given(st.sampled_from(list(SAMPLES)), st.booleans(), st.booleans(), st.data())
def test_a_damaged_grpc_message(server, datatype, typed, is_kserve, data):
    build, path = (
        (grpc_request, "/inference.GRPCInferenceService/ModelInfer")
        if is_kserve
        else (predict_request, "/tensorflow.serving.PredictionService/Predict")
    )
    request = build(datatype, {"x": SAMPLES[datatype]}, typed=typed)
    message = data.draw(damaged(request.SerializeToString()))
    try:
        reply = server.channel.unary_unary(path)(message, timeout=30)
    except grpc.RpcError as error:
        assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND", "RESOURCE_EXHAUSTED"), error
        return
    request.ParseFromString(message)
    if is_kserve:
        answer, sent = read_grpc(ModelInferResponse.FromString(reply))["y"], sent_in_kserve(request, datatype)
    else:
        protos = PredictResponse.FromString(reply).outputs["y"], *request.inputs.values()
        answer, sent = (held_by(proto, datatype) for proto in protos)
    assert_same_bits(answer, sent)


LENGTHS = st.sampled_from([0, 1, 2, 3, 2**31, 2**32 - 1]).map(struct.Struct("<I").pack)


@given(st.lists(LENGTHS | st.binary(max_size=3), max_size=8), st.integers(0, 3), st.sampled_from(["BYTES", "padded"]))
def test_any_framing_of_strings(server, pieces, count, model):
    request = grpc_request(model, {"x": strings(*[""] * count).reshape([1, count][model == "padded" :])})
    request.raw_input_contents[0] = raw = b"".join(pieces)
    try:
        reply = server.stub.ModelInfer(request, timeout=30)
    except grpc.RpcError as error:
        assert error.code().name == "INVALID_ARGUMENT", error
    else:
        assert model == "padded" or reply.raw_output_contents == [raw]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["x", "a", "b", "b64", "\ud800"]), inner)
    ),
    max_leaves=8,
)


@settings(max_examples=tries(400))
@given(st.sampled_from(["FP32", "INT8", "BYTES", "BOOL", "scalar", "pair", "padded"]), st.booleans(), VALUES)
@example("FP32", True, [{"x": [0.1, -2]}, {"x": [3, 1e30]}])
@example("BYTES", False, [["ż", {"b64": "/w=="}]])
def test_any_predict_document(server, model, by_rows, value):
    try:
        answer = post_predict(server, model, {"instances" if by_rows else "inputs": value})
    except Refused as refused:
        assert refused.status == 400, refused.text
    else:
        # Every other model copies its input.
        if model not in ("pair", "padded"):
            assert_same_values(answer, value)


def http_request(value, *headers):
    body = json.dumps({"inputs": [head("x", np.ones((1, 4), "f")) | {"data": [value] * 4}]})
    lines = [
        "POST /v2/models/add/infer HTTP/1.1",
        "host: localhost",
        f"content-length: {len(body)}",
        *headers,
        "",
        body,
    ]
    return "\r\n".join(lines).encode()


@given(
    st.lists(st.sampled_from(["a: b", "content-encoding: identity", "accept-encoding: identity"]), max_size=5),
    st.data(),
)
def test_pipelined_requests_cut_anywhere_are_answered_in_order(server, headers, data):
    sent = b"".join(map(http_request, range(9), [*headers, "connection: close"]))
    cut = data.draw(st.integers(0, len(sent)))
    with socket.create_connection(("127.0.0.1", server.rest_port), 30) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(sent[:cut]), connection.sendall(sent[cut:])
        replies = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK")[1:]
    answers = [json.loads(reply.partition(b"\r\n\r\n")[2])["outputs"][0]["data"][0] for reply in replies]
    assert answers == list(range(1, len(headers) + 2))


@given(damaged(http_request(1)))
def test_damaged_http(server, sent):
    with socket.create_connection(("127.0.0.1", server.rest_port), 30) as connection, suppress(ConnectionError):
        # The padding ends any head or short body that the damage has left open.
        connection.sendall(sent + b"\r\n" * 300 + http_request(1, "connection: close"))
        connection.settimeout(0.2)
        with suppress(TimeoutError):
            while reply := connection.recv(2**16):
                assert b"HTTP/1.1 5" not in reply
    assert grpc_raw(server, "add", {"x": np.ones((1, 4), "f")})
    assert "Traceback" not in server.log


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_schemathesis_finds_no_server_error(tmp_path):
    """Most names and versions are real, or it would get little but 404."""
    (tmp_path / "schemathesis.toml").write_text(
        '[dictionaries.models]\nvalues = ["add", "text"]\n[dictionaries.versions]\nvalues = ["1"]\n[parameters]\n'
        '"path.name" = { dictionary = "models", probability = 0.8 }\n'
        '"path.version" = { dictionary = "versions", probability = 0.8 }\n'
    )
    models.adder(tmp_path / "models/add.onnx"), models.identity(tmp_path / "models/text.onnx", "BYTES")
    flags = ["--model_repository_path", tmp_path / "models", "--allow_shared_memory", "--metrics_enable"]
    # The first round keeps the models loaded, and the second may unload them.
    for more in ([], ["--allow_model_control"]):
        with Server(*flags, *more) as server:
            command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.http.base_url}/openapi.json"]
            command += [
                "--checks=not_a_server_error",
                "--phases=fuzzing",
                "--max-examples=25",
                "--seed=0",
                "--mode=all",
            ]
            result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            assert result.returncode == 0, result.stdout[-4000:] + result.stderr
