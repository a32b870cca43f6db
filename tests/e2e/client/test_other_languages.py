"""The example programs in Go and Node, and grpcurl, against a server with a key."""

import base64
import json
import os
import shutil
import subprocess
from contextlib import closing

import numpy as np
import onnxruntime
import pytest

from harness.buckets import Relay
from harness.control_plane import require
from harness.server import ROOT, Server, wait_until, write_config

CLIENTS = ROOT / "examples/clients"
FLOWERS = np.float32([[5.1, 3.5, 1.4, 0.2], [6.9, 3.1, 5.8, 2.3]])
KEY = "for-the-test"
SERVICE = "inference.GRPCInferenceService"


@pytest.fixture(scope="module", params=["grpcio", "h2"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("languages")
    (folder / "broken.onnx").write_text("not a model")
    config = {"iris": {"base_path": ROOT / "examples/iris.onnx"}, "broken": {"base_path": "broken.onnx"}}
    flags = ["--config_path", write_config(folder / "config.json", config), "--grpc_transport", request.param]
    with Server(*flags, "--access_log", env={"CORKAGE_API_KEY": KEY}) as running:
        yield running


@pytest.fixture(scope="module")
def probabilities():
    session = onnxruntime.InferenceSession(ROOT / "examples/iris.onnx", providers=["CPUExecutionProvider"])
    return session.run(["probabilities"], {"measurements": FLOWERS})[0]


@pytest.fixture(scope="module")
def printed(probabilities):
    rows = [" ".join(f"{value:.4f}" for value in row) for row in probabilities]
    return f"setosa [{rows[0]}]\nvirginica [{rows[1]}]\n"


@pytest.fixture(scope="module")
def go_program(tmp_path_factory):
    require("go")
    program, offline = tmp_path_factory.mktemp("go") / "iris", {"GOPROXY": "off", "GOTOOLCHAIN": "local"}
    for command in (["go", "vet"], ["go", "build", "-buildvcs=false", "-o", program]):
        subprocess.run(command, cwd=CLIENTS / "go", env=os.environ | offline, check=True)
    return program


@pytest.fixture(scope="module")
def node_program():
    if not shutil.which("node") or not (CLIENTS / "node/node_modules").is_dir():
        pytest.skip("needs Node, and `npm ci` in examples/clients/node")
    return ["node", CLIENTS / "node/iris.js"]


def run(*command, key=KEY, **options):
    environment = os.environ | {"CORKAGE_API_KEY": key}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=90, **options)


@pytest.mark.slow
def test_go_over_rest(server, go_program, printed):
    with closing(Relay(server.rest_port)) as relay:
        assert run(go_program, f"http://{relay.address}").stdout == printed
    assert b"Accept-Encoding: gzip\r\n" in relay.sent
    assert b"content-encoding" not in relay.received
    url = f"http://{server.rest_address}"
    assert run(go_program, url, key="wrong").stderr.startswith("401 Unauthorized (unauthenticated)")
    assert run(go_program, url, "team/absent").stderr.startswith("404 Not Found (not_found)")


def test_node_over_grpc(server, node_program, printed):
    assert run(*node_program, server.grpc_address).stdout == printed
    assert run(*node_program, server.grpc_address, key="wrong").stderr.endswith("(unauthenticated)\n")


def test_node_retries_by_the_policy(server, node_program):
    result = run(*node_program, server.grpc_address, "broken")
    assert (result.returncode, result.stderr[:15]) == (1, "14 UNAVAILABLE:")
    assert result.stderr.endswith("(not_loaded)\n")
    wait_until(lambda: server.log.count("ModelInfer UNAVAILABLE") == 5, "five attempts", 10)


def grpcurl(server, *arguments, messages=()):
    require("grpcurl")
    options = ["-plaintext", "-H", f"authorization: Bearer {KEY}", *(["-d", "@"] if messages else [])]
    return run("grpcurl", *options, server.grpc_address, *arguments, input="".join(map(json.dumps, messages)))


def test_grpcurl_finds_and_describes_every_service(server):
    services = grpcurl(server, "list").stdout.split()
    assert {SERVICE, "grpc.health.v1.Health", "tensorflow.serving.PredictionService"} <= set(services)
    assert grpcurl(server, "describe").stdout.count(" is a service:") == len(services)
    assert json.loads(grpcurl(server, "grpc.health.v1.Health/Check").stdout) == {"status": "SERVING"}


def test_grpcurl_infers_alone_and_on_a_stream(server, probabilities):
    contents = {"fp32_contents": FLOWERS.ravel().tolist()}
    inputs = [{"name": "measurements", "datatype": "FP32", "shape": [2, 4], "contents": contents}]
    request = {"model_name": "iris", "inputs": inputs}
    reply = json.loads(grpcurl(server, f"{SERVICE}/ModelInfer", messages=[request]).stdout)
    assert base64.b64decode(reply["rawOutputContents"][0]) == probabilities.tobytes()
    streamed = grpcurl(server, f"{SERVICE}/ModelStreamInfer", messages=[request] * 3).stdout
    assert streamed.count(reply["rawOutputContents"][0]) == 3
    assert "Code: NotFound" in grpcurl(server, f"{SERVICE}/ModelInfer", messages=[{"model_name": "absent"}]).stderr
