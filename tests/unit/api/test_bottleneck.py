from collections import Counter

import numpy as np
import pytest

import corkage
from corkage.api.transport.grpc import bottleneck
from corkage_client import Client
from harness import models
from harness.server import wait_until


@pytest.mark.parametrize(
    ("calls", "blamed"),
    [
        ({("gRPC", "a"): 1500, ("gRPC", "b"): 4000, ("REST", "a"): 3000}, "b"),
        ({("gRPC", "a"): 1500}, None),
        ({("gRPC", "a"): 4000, ("REST", "b"): 9000}, None),
        ({}, None),
    ],
)
def test_grpcio_is_blamed_only_for_many_calls_that_are_most_of_all(calls, blamed):
    assert bottleneck.limited_model(Counter(calls), seconds=2) == blamed


def test_a_server_says_so_once(tmp_path, monkeypatch, caplog):
    """Any call counts as overload here, since a test cannot know how fast its machine is."""
    for name, value in {"_INTERVAL_SECONDS": 0.01, "_BUSY_LOOP": 0, "_MANY_CALLS_PER_SECOND": 0}.items():
        monkeypatch.setattr(bottleneck, name, value)

    def reports_after_a_call():
        client.infer("m", np.zeros((1, 4), "f"))
        return caplog.text.count("The gRPC transport limits 'm'")

    path = models.adder(tmp_path / "m.onnx")
    with (
        corkage.Server(model_name="m", model_path=path, grpc_transport="grpcio") as server,
        Client(server.grpc_url) as client,
    ):
        wait_until(reports_after_a_call)
        assert {reports_after_a_call() for _ in range(200)} == {1}
