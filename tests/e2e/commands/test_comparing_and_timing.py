"""`corkage compare` and `corkage status MODEL`."""

import json

import numpy as np
import pytest

from harness import models, pipelines
from harness.calls import grpc_raw
from harness.handlers import handler
from harness.peers import peer_server
from harness.server import Server, free_ports, wait_until, write_config
from harness.traffic import ZEROS, amount

ROWS = {"clear": [9, 0, 0, 0], "close": [1, 0, 0, 0.75], "last": [0, 0, 0, 1]}
FILES = [f"{name}.npy" for name in ROWS]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comparing")
    for name, row in ROWS.items():
        np.save(folder / name, np.float32([row]))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    for version, added in {1: 0, 2: 2**-20, 3: [0, 0, 0, 0.5]}.items():
        models.adder(folder / f"m/{version}/model.onnx", added)
    handler(folder / "nap.py", 'time.sleep(0.02)\nreturn [Tensor("y", np.asarray(inputs[0]))]')
    entries = {
        "m": {"base_path": "m", "version_labels": {"stable": 1, "canary": 2}, "routing": {"weights": {"1": 3, "2": 1}}},
        "shadowed": {"base_path": "m", "routing": {"shadow": 3}},
        "doubles": {"base_path": models.identity(folder / "doubles.onnx", "FP64")},
        "narrow": {"base_path": models.identity(folder / "narrow.onnx", shape=(None, 3))},
        "text": {"base_path": models.identity(folder / "text.onnx", "BYTES", [None])},
        "tiny": {"base_path": models.adder(folder / "tiny.onnx", shape=[None, 10])},
        "off": {"base_path": models.adder(folder / "off.onnx", 1.01, shape=[None, 10])},
        "dense": {"base_path": models.ir_dense(folder / "dense.xml", width=4), "plugin_config": {"PERF_COUNT": True}},
        "asleep": {"base_path": "m", "load": "on_demand"},
        "nap": {"base_path": "nap.py"},
    }
    nodes = pipelines.node("quick", "dense", x="request.x"), pipelines.node("slow", "nap.py", x="quick.y")
    chain = pipelines.pipeline("chain", *nodes, y="slow.y")
    config = write_config(folder / "config.json", entries, pipeline_config_list=[chain])
    with Server("--config_path", config, "--metrics_enable") as running:
        yield running


@pytest.fixture
def corkage(printed_by):
    def run(*arguments, code=0):
        out, err = printed_by(arguments, code)
        return json.loads(out) if "--json" in arguments else " ".join((out + err).split())

    return run


def test_versions_that_differ_only_by_rounding_agree(corkage, url):
    arguments = "compare", url, "m", *FILES, "--model_version", "stable", "--other_version", "canary"
    assert "y 3 of 3 9.54e-07 100.00%" in (shown := corkage(*arguments))
    assert shown.endswith("They agree on all 3 requests.")
    sides = corkage(*arguments, "--repeat", 4, "--json")["sides"]
    assert [(side["versions"], side["calls"]) for side in sides] == [(["1"], 12), (["2"], 12)]
    assert all(0 < side["median_ms"] <= side["p95_ms"] <= side["slowest_ms"] for side in sides)
    corkage(*arguments, "--tolerance", 0, code=1)


def test_the_worst_case_comes_first_and_the_limits_decide(corkage, url):
    arguments = "compare", url, "m", *FILES, "--model_version", 1, "--other_version", 3
    report = corkage(*arguments, "--json", code=1)
    assert [case["request"] for case in report["worst"]] == ["close.npy", "last.npy", "clear.npy"]
    assert "another top class in 1 of 1 rows" in report["worst"][0]["finding"]
    (output,) = report["outputs"]
    assert (output["agreeing"], output["largest_difference"], output["same_top_class"]) == (0, 0.5, 2 / 3)
    corkage(*arguments, "--tolerance", 0.5)
    corkage(*arguments, "--min_top_class", 0.6)
    assert "keeps its top class in 66.67% of rows" in corkage(*arguments, "--min_top_class", 0.9, code=1)


def test_other_types_failures_and_text(corkage, url, server):
    assert "is FP64 (1,4) and not FP32 (1,4)" in corkage(
        "compare", url, "m", *FILES, "--other_model", "doubles", code=1
    )
    assert "3 of 3 requests failed" in corkage("compare", url, "m", *FILES, "--other_model", "narrow", code=1)
    text = "compare", url, "text", "--text", "żółć", "--other_url", f"http://localhost:{server.rest_port}"
    assert "They agree" in corkage(*text)
    assert "no output holds the scores" in corkage(*text, "--min_top_class", 1, code=1)


def test_what_cannot_be_compared(corkage, url):
    assert "both sides are the same" in corkage("compare", url, "m", *FILES, code=64)
    assert "no label 'beta'" in corkage("compare", url, "m", *FILES, "--other_version", "beta", code=2)
    assert "gone.npy" in corkage("compare", url, "m", "gone.npy", "--other_version", 1, code=2)
    nobody = f"http://127.0.0.1:{free_ports(1)[0]}"
    assert "Cannot connect" in corkage("compare", url, "m", *FILES, "--other_url", nobody, code=2)


def test_the_other_server_gets_only_its_own_key(corkage, server, folder, monkeypatch):
    with Server("--model_name", "m", "--model_path", folder / "m/1", env={"CORKAGE_API_KEY": "secret"}) as guarded:
        sides = f"http://{server.rest_address}", "m", *FILES, "--other_url", f"grpc://{guarded.grpc_address}"
        monkeypatch.setenv("CORKAGE_API_KEY", "secret")
        assert "API key" in corkage("compare", *sides, code=2)
        monkeypatch.setenv("CORKAGE_OTHER_API_KEY", "secret")
        assert "They agree" in corkage("compare", *sides)


def test_against_triton(corkage, server, folder, tmp_path):
    np.save(folder / "ten", np.random.default_rng(0).random((3, 10), "f"))
    with peer_server("triton", tmp_path) as ports:
        for scheme, ours in {"http": f"grpc://{server.grpc_address}", "grpc": f"http://{server.rest_address}"}.items():
            tritons = f"{scheme}://127.0.0.1:{ports[scheme]}"
            assert "They agree" in corkage("compare", tritons, "tiny", "ten.npy", "--other_url", ours)
            wrong = corkage("compare", ours, "off", "ten.npy", "--other_url", tritons, "--other_model", "tiny", code=1)
            assert "'y' differs by 0.01" in wrong
            assert "1 READY" in corkage("status", tritons, "tiny")


def test_status_shows_the_slowest_node_and_operations_first(corkage, url, server):
    for _ in range(3):
        grpc_raw(server, "chain", ZEROS)
    (version,) = corkage("status", url, "chain", "--json")["versions"]
    slow, quick = version["nodes"]
    assert [(node["name"], node["runs"]) for node in (slow, quick)] == [("slow", "nap.py"), ("quick", "dense")]
    assert slow["calls"] == quick["calls"] == version["answered"]
    assert slow["run_ms"] >= 20
    times = [operation["microseconds"] for operation in version["operations"]]
    assert (times, version["operations"][0]["model"]) == (sorted(times, reverse=True), "dense")
    assert server.metric("corkage_node_run_time_us_sum", name="chain", node="slow") >= 20_000 * slow["calls"]
    assert server.metric("corkage_node_queue_time_us_count", name="chain", node="quick") == quick["calls"]
    assert "slow nap.py" in (shown := corkage("status", url, "chain"))
    assert "FullyConnected" in shown

    amount(server, "nap")
    assert corkage("status", url, "nap", "--json")["versions"][0]["run_ms"] >= 20


def test_status_shows_routing_the_shadow_and_what_is_not_loaded(corkage, url, server):
    assert "1 READY stable 75%" in (shown := corkage("status", url, "m"))
    assert "2 READY canary 25%" in shown
    amount(server, "shadowed")
    wait_until(lambda: server.runtime("shadowed")["shadow"]["compared"])
    assert "Largest difference 0.5" in corkage("status", url, "shadowed")
    assert "3 READY, not loaded 100%" in corkage("status", url, "asleep")
    assert "asleep 3 READY not loaded" in corkage("status", url)
    assert "no model 'chian'" in corkage("status", url, "chian", code=1)
