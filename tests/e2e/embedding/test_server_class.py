"""`corkage.Server`, within the test's own process and within a fresh one."""

import asyncio
import gc
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import numpy as np
import psutil
import pytest

import corkage
import corkage_client as sdk
from harness import models
from harness.handlers import handler
from harness.server import CORKAGE, ROOT, wait_until, without_templates, write_config

ZEROS = {"x": np.zeros((1, 4), "f")}


def adder(folder, amount, **flags):
    return corkage.Server(model_name="m", model_path=models.adder(folder / f"{amount}.onnx", amount), **flags)


def answer(url, model="m"):
    with sdk.Client(url) as client:
        return client.infer(model, ZEROS)["y"][0, 0]


@pytest.mark.parametrize("flags", [{}, {"grpc_transport": "grpcio"}, {"workers": 2}], ids=str)
def test_two_serve_at_once_on_free_loopback_ports_and_leave_nothing_behind(tmp_path, flags):
    children = set(psutil.Process().children())
    with adder(tmp_path, 1, **flags) as one, adder(tmp_path, 2, **flags) as two:
        urls = [one.url, one.grpc_url, two.url, two.grpc_url]
        assert [answer(url) for url in urls] == [1, 1, 2, 2]
    assert [urlsplit(url).hostname for url in urls] == ["127.0.0.1"] * 4
    for url in urls:
        socket.create_server(("127.0.0.1", urlsplit(url).port)).close()
    assert set(without_templates(psutil.Process().children())) <= children
    assert "corkage" not in [thread.name for thread in threading.enumerate()]
    gc.collect()
    assert [each for each in gc.get_objects() if type(each).__name__ == "Replica"] == []


def test_async_with_serves_both_kinds_of_client(tmp_path):
    async def use():
        async with adder(tmp_path, 3) as server:
            for url in (server.url, server.grpc_url):
                async with sdk.AsyncClient(url) as client:
                    assert (await client.infer("m", ZEROS))["y"][0, 0] == 3
            return answer(server.url)

    assert asyncio.run(use()) == 3


def test_each_has_its_own_budget_and_counts(tmp_path):
    held = handler(tmp_path / "h.py", "meet('held', 'go')\nreturn []")
    limits = {"max_bytes_in_flight": 1000, "metrics_enable": True}
    with (
        corkage.Server(model_name="m", model_path=held, **limits) as full,
        adder(tmp_path, 1, **limits) as other,
        sdk.Client(full.url, retries=0) as client,
        ThreadPoolExecutor() as pool,
    ):
        waiting = pool.submit(client.infer, "m", {"x": np.zeros(2000, "f")})
        wait_until((tmp_path / "held").exists)
        try:
            with pytest.raises(sdk.Unavailable, match="--max_bytes_in_flight"):
                client.infer("m", ZEROS)
            assert answer(other.url) == 1
        finally:
            (tmp_path / "go").touch()
        assert waiting.result() == {}
        pattern = r'(?m)^corkage_requests_refused_total{reason="bytes_in_flight"} (\d+)'
        assert [re.search(pattern, httpx.get(f"{each.url}/metrics").text)[1] for each in (full, other)] == ["1", "0"]


def test_keywords_take_python_values_and_a_server_can_start_again(tmp_path):
    flags = {"allowed_origins": ["http://a.example"], "dynamic_batching": {"max_batch_size": 4}, "port": None}
    server = adder(tmp_path, 1, **flags)
    for _ in range(2):
        reply = httpx.get(f"{server.start().url}/v2/models/m/runtime", headers={"origin": "http://a.example"})
        assert reply.json()["dynamic_batching"]["max_batch_size"] == 4
        assert reply.headers["access-control-allow-origin"] == "http://a.example"
        with pytest.raises(RuntimeError, match="has no such port"):
            assert server.grpc_url
        server.stop()
    with pytest.raises(RuntimeError, match="is not running"):
        assert server.url


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ({"rest_prot": 1}, "did you mean 'rest_port'"),
        ({"log_level": "DEBUG"}, 'configure the logger "corkage"'),
        ({"workers": 0}, "--workers"),
        ({"port": None, "rest_port": None}, "at least one"),
    ],
)
def test_a_wrong_keyword_is_named(tmp_path, flags, complaint):
    with pytest.raises(corkage.ConfigError, match=complaint):
        adder(tmp_path, 1, **flags)


def test_a_start_that_fails_raises_its_reason(tmp_path):
    (tmp_path / "m.onnx").write_text("no model")
    with pytest.raises(corkage.LoadError, match="not an ONNX model"):
        corkage.Server(model_name="m", model_path=tmp_path / "m.onnx").start()
    config = write_config(tmp_path / "config.json", {"m": {"base_path": "m.onnx"}})
    with pytest.raises(corkage.LoadError, match="not an ONNX model"):
        corkage.Server(config_path=config, strict_readiness=True).start()
    with adder(tmp_path, 1) as first, pytest.raises(corkage.ConfigError, match="Address already in use"):
        adder(tmp_path, 1, port=urlsplit(first.grpc_url).port).start()


HOST = """
import asyncio, gc, logging, resource, signal, sys
import cv2, numpy as np, PIL.Image

def state():
    loggers = {name: (each.level, each.handlers[:], each.propagate) for name in ("", "corkage", "uvicorn.error", "uvicorn.access") for each in [logging.getLogger(name)]}
    signals = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)]
    images = PIL.Image.MAX_IMAGE_PIXELS, cv2.getNumThreads(), cv2.utils.logging.getLogLevel()
    return loggers, signals, images, gc.get_freeze_count(), type(asyncio.get_event_loop_policy())

PIL.Image.MAX_IMAGE_PIXELS = 4
cv2.setNumThreads(3)
before = state()
import corkage, corkage_client
assert "openvino" not in sys.modules
server = corkage.Server(config_path=sys.argv[1], grpc_transport=sys.argv[2]).start()
picture = cv2.imencode(".png", np.full((8, 8, 3), 7, np.uint8))[1].tobytes()
for url in (server.url, server.grpc_url):
    print(corkage_client.Client(url).infer("pixels", {"x": [picture]})["y"].max())
assert state() == before, (state(), before)
"""  # noqa: E501


@pytest.mark.parametrize("transport", ["grpcio", "h2"])
def test_the_host_keeps_its_settings_stays_silent_and_can_exit_without_stopping(tmp_path, transport):
    pixels = models.identity(tmp_path / "pixels.onnx", "UINT8", [1, 8, 8, 3])
    config = {"pixels": {"base_path": pixels}, "echo": {"base_path": handler(tmp_path / "h/h.py", "return inputs")}}
    command = [sys.executable, "-c", HOST, write_config(tmp_path / "config.json", config), transport]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.stderr, result.stdout, result.returncode) == (
        "",
        "7\n7\n",
        0,
    )


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.real_start
def test_port_0_picks_free_ports_on_the_command_line(tmp_path, workers):
    flags = ["--model_name=m", f"--model_path={models.adder(tmp_path / 'm.onnx', 5)}", f"--workers={workers}"]
    flags += ["--port=0", "--rest_port=0", "--rest_bind_address=127.0.0.1", "--grpc_bind_address=127.0.0.1"]
    with subprocess.Popen([*CORKAGE, *flags], stderr=subprocess.PIPE, text=True, cwd=ROOT) as process:
        try:
            ready = next(line for line in process.stderr if "Ready with" in line)
            assert [answer(url) for url in re.findall(r"\w+://\S+", ready)] == [5, 5]
        finally:
            process.terminate()
