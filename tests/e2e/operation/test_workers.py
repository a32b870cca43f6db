"""From outside, several workers are one server."""

import os
import signal
import socket
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import pytest

from harness import models
from harness.calls import grpc_raw, head, infer_path
from harness.configurable_server import ConfigurableServer
from harness.handlers import handler
from harness.pipelines import node, pipeline
from harness.server import ROOT, Server, run_corkage, wait_until
from harness.traffic import ZEROS, Traffic

WHOSE = "return [Tensor('y', np.int64([os.getppid()]))]"
# The preface, and an empty frame of settings.
HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    flags = ["--workers", 2, "--metrics_enable", "--allow_model_control", "--allow_shared_memory"]
    running = ConfigurableServer(
        folder := tmp_path_factory.mktemp("workers"), *flags, "--file_system_poll_wait_seconds", 0
    )
    running.whose = {"base_path": handler(folder / "whose.py", WHOSE)}
    with running.server:
        yield running


def workers(server):
    return server.children_running("corkage.workers.worker")


def infer(client, model, x=ZEROS["x"]):
    return client.post(infer_path(model), json={"inputs": [head("x", x) | {"data": x.tolist()}]})


def first_value(client, model, x=ZEROS["x"]):
    return infer(client, model, x).json()["outputs"][0]["data"][0]


def one_client_each(server):
    """A connection to each worker, by its process id."""
    clients = {}

    def has_both():
        client = httpx.Client(base_url=server.http.base_url, trust_env=False, timeout=60)
        if clients.setdefault(first_value(client, "whose"), client) is not client:
            client.close()
        return len(clients) == 2

    wait_until(has_both)
    return clients


def replace_worker(server, pid):
    before = server.log.count("is serving")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: server.log.count("is serving") > before)


def test_a_change_has_reached_every_worker_when_its_call_returns(site, tmp_path):
    site.serve(whose=site.whose)
    one, other = one_client_each(site.server).values()
    for amount in range(1, 6):
        site.configure(whose=site.whose, m={"base_path": models.adder(tmp_path / f"{amount}.onnx", amount)})
        assert one.post("/v1/config/reload").status_code == 201
        assert (first_value(other, "m"), first_value(one, "m")) == (amount, amount)
        assert other.post("/v2/repository/models/m/unload").status_code == 200
        assert (infer(one, "m").status_code, infer(other, "m").status_code) == (404, 404)
        assert other.post("/v2/repository/models/m/load").status_code == 200
        assert first_value(one, "m") == amount
    site.configure(whose=site.whose, m={"base_path": tmp_path / "5.onnx", "target_device": "NPU"})
    assert one.post("/v1/config/reload").status_code == 412
    assert other.get("/v1/config").json() == one.get("/v1/config").json()
    assert first_value(other, "m") == 5


def test_every_worker_knows_how_graphs_took_a_change_when_its_call_returns(site, tmp_path):
    inner = pipeline("inner", node("n", "used", x="request.x"), y="n.y")
    outer = pipeline("outer", node("n", "inner", x="request.x"), y="n.y")
    lists, used = {"pipeline_config_list": [outer, inner]}, {"base_path": models.adder(tmp_path / "m.onnx", 1)}
    assert site.serve(lists, whose=site.whose, used=used).status_code == 201
    clients = one_client_each(site.server).values()

    def states():
        reports = [client.get("/v1/config").json() for client in clients]
        return {each[name]["model_version_status"][0]["state"] for each in reports for name in ("inner", "outer")}

    for _ in range(5):
        assert (site.serve(lists, whose=site.whose).status_code, states()) == (412, {"LOADING"})
        assert (site.serve(lists, whose=site.whose, used=used).status_code, states()) == (201, {"AVAILABLE"})


def test_swaps_lose_no_request(site, tmp_path):
    models.adder(tmp_path / "1/m.onnx", 1)
    site.serve(m={"base_path": tmp_path})
    with Traffic(site.server, "m", 8) as traffic:
        for version in range(2, 8):
            models.adder(tmp_path / f"{version}/m.onnx", version)
            site.server.reload()
            traffic.wait_for(version, version)
    assert all(version == value for version, value in traffic.answers)


def test_counts_add_up_and_outlast_a_worker(site, tmp_path):
    server = site.server
    site.serve(whose=site.whose, counted={"base_path": models.adder(tmp_path / "m.onnx")})
    clients = one_client_each(server)
    for times, client in enumerate(clients.values(), 2):
        assert [first_value(client, "counted") for _ in range(times)] == [1] * times
    for client in clients.values():
        assert client.get("/v2/models/counted/stats").json()["model_stats"][0]["inference_count"] == 5
    assert server.metric("ovms_requests_success", name="counted") == 5
    assert server.metric("ovms_streams", name="whose") == 2
    site.serve(whose=site.whose)
    replace_worker(server, min(clients))
    for client in one_client_each(server).values():
        assert 'method="ModelInfer",name="counted",version="1"} 5\n' in client.get("/metrics").text
        assert 'ovms_streams{name="whose",version="1"} 2\n' in client.get("/metrics").text


def test_a_replacement_serves_what_the_others_do_even_if_the_files_are_gone(site, tmp_path):
    server, x, memory = site.server, np.ones((1, 64), "f"), Path(f"/dev/shm/test-{uuid.uuid4()}")
    inner = pipeline("inner", node("n", "dense", x="request.x"), y="n.y")
    outer = pipeline("a-outer", node("n", "inner", x="request.x"), y="n.y")
    config = {"whose": site.whose, "dense": {"base_path": models.ir_dense(tmp_path / "m.xml")}}
    assert site.serve({"pipeline_config_list": [outer, inner]}, **config).status_code == 201
    memory.write_bytes(x.tobytes())
    server.http.post("/v2/systemsharedmemory/region/r/register", json={"key": memory.name, "byte_size": x.nbytes})
    memory.unlink()
    (tmp_path / "m.bin").write_bytes(b"")

    old = one_client_each(server)
    replace_worker(server, max(old))
    new = one_client_each(server)
    assert len(new.keys() - old.keys()) == 1
    shared = head("x", x) | {"parameters": {"shared_memory_region": "r", "shared_memory_byte_size": x.nbytes}}
    for pid, client in new.items():
        answer = client.post(infer_path("a-outer"), json={"inputs": [shared]}).json()["outputs"][0]["data"]
        np.testing.assert_allclose(answer, models.dense_answer(x)[0], rtol=0.05, atol=0.05)
        threads = client.get("/v2/models/dense/runtime").json()["properties"]["INFERENCE_NUM_THREADS"]
        assert threads <= max(1, client.get("/v2/devices").json()["usable_cores"] // 2)
        assert [each.path for each in psutil.Process(pid).memory_maps() if each.path.endswith("m.bin")]


def test_a_worker_that_joins_during_a_load_keeps_the_old_version_until_it_has_the_new(site, tmp_path):
    server, held = site.server, "def initialize(self, _):\n    meet(f'at-{os.getppid()}', f'go-{os.getppid()}')"
    site.serve(whose=site.whose, m={"base_path": handler(tmp_path / "old/h.py", WHOSE)})
    survivor, victim = one_client_each(server)
    before, errors = server.log.count("is serving"), server.log.count("ended with")
    os.kill(victim, signal.SIGKILL)
    wait_until(lambda: server.log.count("ended with") > errors)
    site.configure(whose=site.whose, m={"base_path": handler(tmp_path / "new/h.py", WHOSE, held)})
    with ThreadPoolExecutor() as pool:
        reload = pool.submit(httpx.post, f"{server.http.base_url}/v1/config/reload", timeout=60, trust_env=False)
        wait_until(lambda: server.log.count("is serving") > before)
        clients = one_client_each(server)
        (newcomer,) = clients.keys() - {survivor}
        (tmp_path / f"new/go-{survivor}").touch()
        wait_until((tmp_path / f"new/at-{newcomer}").exists)
        assert [infer(client, "m").status_code for client in clients.values()] == [200, 200]
        (tmp_path / f"new/go-{newcomer}").touch()
    assert reload.result().status_code == 201


@pytest.mark.parametrize("transport", ["grpcio", "h2"])
@pytest.mark.slow
def test_no_connection_is_lost_while_a_replacement_opens_the_ports(tmp_path, transport):
    def is_answered():
        with socket.create_connection(("127.0.0.1", server.grpc_port), timeout=30) as connection:
            connection.sendall(HTTP2_GREETING)
            return connection.recv(1) != b""

    path = handler(tmp_path / "h.py", WHOSE, "def initialize(self, _):\n    meet('held', 'go')")
    (tmp_path / "go").touch()
    with Server("--model_name", "m", "--model_path", path, "--workers", 2, "--grpc_transport", transport) as server:
        # The replacement opens no port until it has loaded the handler, which the loop below lets it do.
        (tmp_path / "go").unlink()
        (tmp_path / "held").unlink()
        workers(server)[0].kill()
        wait_until((tmp_path / "held").exists, "the replacement to load the handler")
        rounds = 0
        while "is serving" not in server.log:
            assert all(is_answered() for _ in range(20))
            rounds += 1
            (tmp_path / "go").touch()
        assert rounds > 0


# A worker's start counts as silence too, so the limit has to leave time for that on a busy machine.
HUNG_SECONDS = 8
IMPATIENT = f"""
import corkage.workers.handle as handle
handle._HUNG_SECONDS = {HUNG_SECONDS}
from corkage.cli.main import main
main()
"""


@pytest.mark.slow
def test_a_hung_worker_is_replaced():
    command = [sys.executable, "-c", IMPATIENT]
    with Server("--config_path", ROOT / "config.json", "--workers", 2, command=command) as server:
        hung, sound = workers(server)
        hung.suspend()
        wait_until(lambda: "is serving" in server.log)
        assert f"Ending worker {hung.pid}, which has not answered for {HUNG_SECONDS} s" in server.log
        assert hung not in workers(server)
        assert sound in workers(server)
        assert len(workers(server)) == 2


def test_a_hung_worker_does_not_hold_up_the_stop_and_no_copy_is_left(tmp_path):
    with Server("--config_path", ROOT / "config.json", "--workers", 2, env={"TMPDIR": str(tmp_path)}) as server:
        assert list(tmp_path.glob("corkage-*"))
        workers(server)[0].suspend()
        assert server.stop() == 0
    assert list(tmp_path.glob("corkage-*")) == []


def test_the_ports_stay_taken_without_workers_and_the_server_ends_if_none_can_serve(tmp_path):
    with Server("--config_path", ROOT / "config.json", "--workers", 2, env={"TMPDIR": str(tmp_path)}) as server:
        next(tmp_path.glob("corkage-*/iris.onnx")).unlink()
        for worker in workers(server):
            worker.kill()
        wait_until(lambda: server.log.count("starting another") >= 2)
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", server.rest_port))
        assert server.process.wait(60) == 1
        assert "No worker is left" in server.log


def test_every_worker_is_replaced(site):
    site.serve(whose=site.whose)
    server, before = site.server, site.server.log.count("is serving")
    for worker in workers(server):
        worker.kill()
    wait_until(lambda: server.log.count("is serving") == before + 2)
    assert set(one_client_each(server)) == {worker.pid for worker in workers(server)}
    assert "ended with signal 9" in server.log


@pytest.mark.real_start
def test_ready_means_all_and_a_killed_supervisor_leaves_no_orphan(tmp_path):
    wait = "def initialize(self, _):\n    meet(f'at-{os.getppid()}', f'go-{os.getppid()}')"
    flags = ["--model_name", "whose", "--model_path", handler(tmp_path / "h.py", WHOSE, wait), "--workers", 2]
    with Server(*flags, wait=False, env={"TMPDIR": str(tmp_path)}) as server:
        wait_until(lambda: len(list(tmp_path.glob("at-*"))) == 2)
        first, second = workers(server)
        (tmp_path / f"go-{first.pid}").touch()
        url = f"{server.http.base_url}/v2/health/ready"
        assert {httpx.get(url, trust_env=False).status_code for _ in range(20)} == {503}
        (tmp_path / f"go-{second.pid}").touch()
        wait_until(lambda: "Ready with 1 of 1" in server.log)
        assert {httpx.get(url, trust_env=False).status_code for _ in range(20)} == {200}
        assert grpc_raw(server, "whose", ZEROS)["y"][0] in (first.pid, second.pid)

        result = run_corkage("--config_path", ROOT / "config.json", *server.flags[2:][2:])
        assert result.returncode == 1, result.stderr
        assert f"port {server.rest_port}" in result.stderr
        descendants = server.children()
        assert len(descendants) == 4
        server.process.kill()
        wait_until(lambda: all(not each.is_running() or each.status() == "zombie" for each in descendants))
