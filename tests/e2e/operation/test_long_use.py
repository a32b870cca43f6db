import http.client
import select

import numpy as np
import psutil
import pytest

from harness import models
from harness.calls import BOTH_PROTOCOLS
from harness.server import wait_until

pytestmark = pytest.mark.slow


def test_a_connection_is_still_open_after_a_minute_of_silence(unpolled):
    connection = http.client.HTTPConnection(unpolled.server.rest_address)
    connection.request("GET", "/v2")
    assert connection.getresponse().read()
    # It would become readable if the server closed it.
    assert select.select([connection.sock], [], [], 62)[0] == []
    connection.request("GET", "/v2")
    assert connection.getresponse().status == 200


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
