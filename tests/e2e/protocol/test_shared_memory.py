import asyncio
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from corkage_client import AsyncClient, Client, Forbidden, InvalidRequest
from harness import models
from harness.calls import assert_same_bits, grpc_request, post, strings
from harness.handlers import handler
from harness.server import Server, wait_until, write_config

X = np.float32([[1, 2, 3, 4]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def server(folder):
    config = {
        "add": {"base_path": models.adder(folder / "add.onnx")},
        "pair": {"base_path": models.sum_and_difference(folder / "pair.onnx")},
        "text": {"base_path": models.identity(folder / "text.onnx", "BYTES", [None])},
        "held": {"base_path": handler(folder / "h.py", "meet('held', 'go')\nreturn [Tensor('y', inputs[0])]")},
        "undeclared": {"base_path": handler(folder / "u.py", "return inputs")},
    }
    with Server("--config_path", write_config(folder / "config.json", config), "--allow_shared_memory") as running:
        yield running


@pytest.fixture
def memory(server):
    """128 bytes, with X at 16. The region `r` is all but the first 16."""
    path = Path(f"/dev/shm/test-{uuid.uuid4()}")
    path.write_bytes(bytes(16) + X.tobytes() + bytes(96))
    assert register(server, "r", f"/{path.name}", 16, 112).status_code == 200
    yield path
    server.http.post("/v2/systemsharedmemory/unregister")
    path.unlink()


def register(server, name, key, offset, size):
    body = {"key": key, "offset": offset, "byte_size": size}
    return server.http.post(f"/v2/systemsharedmemory/region/{name}/register", json=body)


def place(offset=0, size=16, region="r"):
    return {"shared_memory_region": region, "shared_memory_offset": offset, "shared_memory_byte_size": size}


def call(server, source, target, model="add"):
    entry = {"name": "x", "datatype": "FP32", "shape": [1, 4], "parameters": source}
    return post(server, model, {"inputs": [entry], "outputs": [{"name": "y", "parameters": target}]})


@pytest.mark.parametrize("protocol", [tritonclient.http, tritonclient.grpc])
def test_tritonclient(server, memory, protocol):
    address = server.rest_address if protocol is tritonclient.http else server.grpc_address
    with protocol.InferenceServerClient(address) as client:
        client.register_system_shared_memory("mine", f"/{memory.name}", 128)
        assert memory.name in str(client.get_system_shared_memory_status("mine"))
        a, b = (protocol.InferInput(name, [2, 2], "FP32") for name in "ab")
        a.set_shared_memory("mine", 16, 16)
        b.set_data_from_numpy(np.ones((2, 2), "f"))
        shared, inline = protocol.InferRequestedOutput("sum"), protocol.InferRequestedOutput("difference")
        shared.set_shared_memory("mine", 64, 64)
        result = client.infer("pair", [a, b], outputs=[shared, inline])
        assert result.as_numpy("difference").ravel().tolist() == [0, 1, 2, 3]
        assert np.frombuffer(memory.read_bytes()[64:], "f").tolist() == [2, 3, 4, 5] + [0] * 12
        client.unregister_system_shared_memory("mine")
        with pytest.raises(InferenceServerException, match="'mine' is not registered"):
            client.infer("pair", [a, b])
    assert [region["name"] for region in server.get("/v2/systemsharedmemory/status")] == ["r"]


def test_on_a_stream(server, memory):
    request = grpc_request("add", {"x": X}, ["y"])
    del request.raw_input_contents[:]
    for tensor, offset in ((request.inputs[0], 0), (request.outputs[0], 16)):
        tensor.parameters["shared_memory_region"].string_param = "r"
        tensor.parameters["shared_memory_offset"].int64_param = offset
        tensor.parameters["shared_memory_byte_size"].int64_param = 16
    (reply,) = server.stub.ModelStreamInfer(iter([request]))
    assert (reply.error_message, list(reply.infer_response.raw_output_contents)) == ("", [b""])
    assert memory.read_bytes()[32:48] == (X + 1).tobytes()


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (place(100), place(16), "within the 112 bytes"),
        (place(), place(100), "within the 112 bytes"),
        (place(2**63), place(16), "within the 112 bytes"),
        (place(-16), place(16), "a whole number"),
        (place(size=12), place(16), "Expected: 16 bytes"),
        (place(), place(16, 15), "at least 16"),
        (place(region="other"), place(16), "not registered"),
        ({"shared_memory_byte_size": 16}, place(16), "together with"),
    ],
)
def test_a_wrong_place_is_refused_and_nothing_is_written(server, memory, source, target, message):
    before, reply = memory.read_bytes(), call(server, source, target)
    assert reply.status_code == 400, reply.text
    assert message in reply.text
    assert memory.read_bytes() == before, reply.text


def test_a_registration_reaches_only_what_lies_in_dev_shm(server, memory, tmp_path):
    (tmp_path / "secret").write_bytes(bytes(16))
    link, pipe = memory.with_suffix(".link"), memory.with_suffix(".pipe")
    link.symlink_to(tmp_path / "secret")
    os.mkfifo(pipe)
    keys = [f"../..{tmp_path}/secret", f"{tmp_path}/secret", link.name, pipe.name, "..", "", "missing", "a\0b"]
    replies = [register(server, "new", key, 0, 0) for key in keys]
    link.unlink(), pipe.unlink()
    replies += [register(server, "new", memory.name, *span) for span in ((0, 129), (128, 1), (-1, 1), (2**64, 0))]
    replies.append(register(server, "r", memory.name, 0, 1))
    assert {reply.status_code for reply in replies} == {400}
    assert server.http.post("/v2/systemsharedmemory/unregister", headers={"origin": "http://a"}).status_code == 403


@pytest.mark.parametrize(("harm", "message"), [("shrink", "has shrunk"), ("unregister", "not registered")])
def test_a_region_that_is_taken_away_in_mid_request(server, memory, folder, harm, message):
    for name in ("held", "go"):
        (folder / name).unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(call, server, place(), place(16), "held")
        wait_until((folder / "held").exists)
        os.truncate(memory, 0) if harm == "shrink" else server.http.post("/v2/systemsharedmemory/region/r/unregister")
        before = memory.read_bytes()
        (folder / "go").touch()
    assert reply.result().status_code == 400, reply.result().text
    assert message in reply.result().text
    assert memory.read_bytes() == before
    assert message in call(server, place(), place(16)).text


def test_an_output_never_goes_to_a_region_that_has_taken_over_the_name(server, memory, folder):
    for name in ("held", "go"):
        (folder / name).unlink(missing_ok=True)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(call, server, place(), place(16), "held")
        wait_until((folder / "held").exists)
        server.http.post("/v2/systemsharedmemory/region/r/unregister")
        register(server, "r", memory.name, 64, 64)
        before = memory.read_bytes()
        (folder / "go").touch()
    assert (reply.result().status_code, memory.read_bytes()) == (400, before)


@pytest.mark.parametrize("shares", [False, True])
def test_processes_that_fork_from_one_client_get_their_own_answers(server, shares):
    script = f"""
import multiprocessing, corkage_client
client = corkage_client.Client("http://{server.rest_address}", shared_memory={shares}, timeout=20)
def call(n):
    return int(client.infer("add", [[n] * 4])["y"][0, 0])
call(0)
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(call, range(300), 1) == list(range(1, 301))
assert call(5) == 6
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
    server.http.post("/v2/systemsharedmemory/unregister")


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_sdk_uses_it_on_request_and_leaves_nothing(server, scheme):
    url = f"{scheme}://{server.rest_address if scheme == 'http' else server.grpc_address}"
    large = np.random.default_rng(0).random((2**20, 4), "f")
    with Client(url, shared_memory=True) as client:
        assert_same_bits(client.infer("add", large)["y"], large + 1)
        (region,) = server.get("/v2/systemsharedmemory/status")
        assert not Path(f"/dev/shm{region['key']}").exists()
        assert_same_bits(client.infer("text", [b"a\0", b"", "ż"])["y"], strings(b"a\0", b"", "ż"))
        assert client.infer("pair", {"a": [[3, 3]], "b": [[1, 2]]})["difference"].tolist() == [[2, 1]]
        assert_same_bits(client.infer("undeclared", {"x": X})["x"], X)
        assert [each["y"][0, 0] for each in client.map("add", [X * n for n in range(40)])] == list(range(1, 41))
        with pytest.raises(InvalidRequest, match="Invalid input shape"):
            client.infer("add", X[:, :3])
        # As after a restart.
        server.http.post("/v2/systemsharedmemory/unregister")
        assert client.infer("add", X, top_k=1)["y"].tolist() == [b"5.000000:3"]

    async def use():
        async with AsyncClient(url, shared_memory=True) as client:
            return await asyncio.gather(*(client.infer("add", X * n) for n in range(3)))

    assert [each["y"][0, 3] for each in asyncio.run(use())] == [1, 5, 9]
    assert server.get("/v2/systemsharedmemory/status") == []


def test_it_is_off_unless_allowed(unpolled, tmp_path):
    unpolled.serve(add={"base_path": models.adder(tmp_path / "m.onnx")})
    assert call(unpolled.server, place(), place(16)).status_code == 403
    assert "system_shared_memory" not in unpolled.server.get("/v2")["extensions"]
    client = Client(f"grpc://{unpolled.server.grpc_address}", shared_memory=True)
    with client, pytest.raises(Forbidden, match="--allow_shared_memory"):
        client.infer("add", X)
