import http.client
import select
import sys
import time
from contextlib import closing

import numpy as np
import psutil
import pytest

from harness import models
from harness.calls import BOTH_PROTOCOLS
from harness.server import Server, wait_until, write_config

SPEED = 2000
# Short timers stay as they are, since a loop that polls would otherwise spin.
WITH_FAST_CLOCK = f"""
import time, uvloop
monotonic, call_later = time.monotonic, uvloop.Loop.call_later
time.monotonic = lambda: monotonic() * {SPEED}
def call_sooner(loop, delay, *arguments, **options):
    return call_later(loop, delay if delay < 1 else delay / {SPEED}, *arguments, **options)
uvloop.Loop.call_later = call_sooner
from corkage.cli.main import main
main()
"""


@pytest.fixture(scope="module")
def hurried(tmp_path_factory):
    # A worker would be a new process, with the real clock.
    flags = ["--config_path", write_config(tmp_path_factory.mktemp("hurried") / "config.json", {}), "--workers", 1]
    command = [sys.executable, "-c", WITH_FAST_CLOCK]
    with Server(*flags, "--file_system_poll_wait_seconds", 0, command=command) as server:
        yield server


def is_closed_within(connection, seconds):
    """In seconds of the server's clock. A connection becomes readable when the server closes it."""
    return bool(select.select([connection.sock], [], [], seconds / SPEED)[0])


def test_a_connection_still_works_after_minutes_of_silence(hurried):
    with closing(http.client.HTTPConnection(hurried.rest_address)) as connection:
        connection.request("GET", "/v2")
        assert connection.getresponse().read()
        assert not is_closed_within(connection, 300)
        connection.request("GET", "/v2")
        assert connection.getresponse().status == 200


@pytest.mark.parametrize("requests", [0, 1])
def test_an_idle_connection_is_closed_only_after_an_hour(hurried, requests):
    with closing(http.client.HTTPConnection(hurried.rest_address)) as connection:
        since = time.monotonic()
        connection.connect()
        for _ in range(requests):
            connection.request("GET", "/v2")
            assert connection.getresponse().read()
        assert is_closed_within(connection, 24 * 3600)
        assert (time.monotonic() - since) * SPEED >= 3600
        assert connection.sock.recv(1) == b""


@pytest.mark.slow
def test_threads_and_files_level_off_over_ten_thousand_shapes(unpolled, tmp_path):
    path, server = models.identity(tmp_path / "m.onnx"), unpolled.server
    unpolled.serve(**{backend: {"base_path": path, "backend": backend} for backend in ("openvino", "onnxruntime")})
    process, random = psutil.Process(server.process.pid), np.random.default_rng(0)

    def call(count):
        for index in range(count):
            x = np.full(random.integers(1, 120, 2), index, "f")
            y = BOTH_PROTOCOLS[index % 2](server, random.choice(["openvino", "onnxruntime"]), {"x": x})["y"]
            assert np.array_equal(x, y)

    call(1000)
    threads, files = process.num_threads(), process.num_fds()
    call(9000)
    wait_until(lambda: process.num_threads() <= threads + 4 and process.num_fds() <= files)
