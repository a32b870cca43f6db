"""The client speaks plain KServe v2, so it works with Triton and MLServer."""

import numpy as np
import pytest

import corkage_client as sdk
from harness.peers import PEERS, peer_server


@pytest.fixture(scope="module", params=PEERS)
def peer(request, tmp_path_factory):
    with peer_server(request.param, tmp_path_factory.mktemp(request.param)) as ports:
        yield request.param, ports


def test_calls(peer, kind, scheme):
    name, ports = peer
    x = np.random.default_rng(0).random((3, 10), "f")
    with kind(f"{scheme}://127.0.0.1:{ports[scheme]}") as client:
        assert client.is_live() is True
        assert client.is_ready() is True
        # MLServer answers that over gRPC with the code UNKNOWN.
        if (name, scheme) != ("mlserver", "grpc"):
            assert not client.is_ready("unknown")
        assert client.server_metadata()["name"] == name
        assert client.model_metadata("tiny").name == "tiny"
        assert [(status.name, status.state) for status in client.status()] == [("tiny", "READY")]
        for outputs in client.map("tiny", [{"x": x}] * 3):
            assert np.array_equal(outputs["y"], x + 1)
        with pytest.raises((sdk.NotFound, sdk.InvalidRequest), match="unknown"):
            client.infer("unknown", {"x": x})
        with pytest.raises(sdk.NotFound):
            client.devices()
        assert [best.label for (best,) in client.classify("tiny", {"x": x}, top_k=1)] == list(map(str, x.argmax(1)))
        if name == "triton":
            table = client.infer_table("tiny", [{"x": row} for row in x.tolist()])
            assert [row["y_9"] for row in table] == (x[:, 9] + 1).tolist()
            assert client.infer("tiny", [list(range(10))], top_k=1)["y"].tolist() == [[b"10.000000:9"]]
            assert client.statistics("tiny")[0]["inference_count"] >= 9
            assert client.model_config("tiny")["max_batch_size"] == 64
            if scheme == "grpc":
                assert [outputs["y"].shape for outputs in client.stream("tiny", x)] == [(3, 10)]
