import math
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from harness import models
from harness.calls import BOTH_PROTOCOLS, grpc_raw, grpc_request, grpc_stream, post, refusal, rest_binary
from harness.handlers import Stream, graph, handler, python_node
from harness.pipelines import node, pipeline
from harness.server import ROOT, Server, run_corkage, wait_until, write_config
from harness.traffic import ZEROS

AWKWARD = 'a"b\\c {ż}'
IRIS = ["--config_path", ROOT / "config.json"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("metrics")


@pytest.fixture(scope="module")
def server(folder):
    add = models.adder(folder / "add.onnx")
    handler(folder / "graph/n.py", "assert np.asarray(inputs[0]).min() >= 0\nreturn [Tensor('y', inputs[0])]")
    graph(folder / "graph", "OVMS_PY_TENSOR:x", "OVMS_PY_TENSOR:y", python_node("n", "IN:x", "OUT:y"))
    config = {name: {"base_path": add} for name in ("untouched", "counted", "inner", AWKWARD)} | {
        "batched": {"base_path": add, "dynamic_batching": {}},
        "held": {"base_path": handler(folder / "h.py", "meet('held', 'go')\nreturn inputs"), "max_queue_size": 2},
        "graph": {"base_path": "graph"},
        "broken": {"base_path": add, "target_device": "NPU"},
    }
    chain = pipeline("chain", node("a", "inner", x="request.x"), y="a.y")
    with Server(
        "--config_path", write_config(folder / "config.json", config, pipeline_config_list=[chain]), "--metrics_enable"
    ) as running:
        yield running


def label_sets(server, name):
    sets = {}
    for metric, labels, _ in server.series():
        if labels.get("name") == name and metric.startswith("ovms_"):
            sets.setdefault(re.sub("_(bucket|sum|count)$", "", metric), set()).add(" ".join(sorted({*labels} - {"le"})))
    return sets


def test_names_and_labels_are_those_of_ovms(server):
    calls = {"api interface method name version", "api interface method name"}
    requests = {"ovms_requests_success": calls, "ovms_requests_fail": calls}
    requests["ovms_request_time_us"] = {"interface name version"}
    assert label_sets(server, "chain") == requests
    own = ("inference_time_us", "wait_for_infer_req_time_us", "streams", "current_requests")
    assert label_sets(server, "untouched") == requests | {f"ovms_{each}": {"name version"} for each in own}
    own = ("requests_success", "requests_fail", "requests_accepted", "requests_rejected", "responses", "graph_error")
    assert label_sets(server, "graph") == {f"ovms_{each}": {"api interface method name"} for each in own} | {
        "ovms_current_graphs": {"name"},
        "ovms_graph_processing_time_us": {"method name"},
    }
    response = server.http.get("/metrics?ignored=1")
    assert response.headers["content-type"].startswith("text/plain")
    assert "# TYPE ovms_requests_success counter\n" in response.text
    line = 'ovms_requests_fail{api="KServe",interface="gRPC",method="ModelInfer",name="untouched",version="1"} 0\n'
    assert line in response.text


def test_the_buckets_are_those_of_ovms(server):
    buckets = [own for name, own, _ in server.series() if name == "ovms_inference_time_us_bucket"]
    bounds = [own["le"] for own in buckets if own["name"] == "untouched"]
    assert bounds[:4] == ["10", "18", "32", "58"]
    assert bounds == [*(str(math.floor(10 * 1.8**index)) for index in range(33)), "+Inf"]


def test_each_call_counts_under_its_interface_and_method(server):
    for call in (rest_binary, rest_binary, grpc_raw, grpc_stream):
        call(server, "counted", ZEROS)
    refusal(grpc_raw, server, "counted", {"x": np.zeros((1, 5), "f")})
    assert post(server, "counted", {"inputs": 3}).status_code == 400
    server.get("/v2/models/counted")
    server.stub.ModelReady(service_pb2.ModelReadyRequest(name="counted"))
    assert server.http.get("/v2/models/counted/versions/9/ready").status_code == 404

    assert {
        (metric.removeprefix("ovms_requests_"), labels["interface"], labels["method"]): value
        for metric, labels, value in server.series()
        if value and metric.startswith("ovms_requests_") and labels["name"] == "counted"
    } == {
        ("success", "REST", "ModelInfer"): 2,
        ("success", "gRPC", "ModelInfer"): 1,
        ("success", "gRPC", "ModelInferStream"): 1,
        ("fail", "gRPC", "ModelInfer"): 1,
        ("fail", "REST", "ModelInfer"): 1,
        ("success", "REST", "ModelMetadata"): 1,
        ("success", "gRPC", "ModelReady"): 1,
        ("fail", "REST", "ModelReady"): 1,
    }
    assert server.metric("ovms_request_time_us_bucket", name="counted", interface="REST", le="+Inf") == 2
    assert server.metric("ovms_inference_time_us_count", name="counted") == 4
    whole, inference = (server.metric(f"ovms_{kind}_time_us_sum", name="counted") for kind in ("request", "inference"))
    assert whole > inference > 0


def test_a_graph_counts_what_enters_what_leaves_and_what_fails(server):
    def counts(method):
        kinds = ("requests_accepted", "requests_rejected", "responses", "graph_error")
        return [server.metric(f"ovms_{kind}", name="graph", method=method) for kind in kinds]

    rest_binary(server, "graph", ZEROS)
    refusal(grpc_raw, server, "graph", {"other": ZEROS["x"]})
    refusal(grpc_raw, server, "graph", {"x": ZEROS["x"] - 1})
    assert counts("ModelInfer") == [2, 1, 1, 1]
    with Stream(server) as stream:
        for inputs in (ZEROS, {"other": ZEROS["x"]}, ZEROS):
            stream.send(grpc_request("graph", inputs))
            stream.next()
        assert server.metric("ovms_current_graphs", name="graph") == 1
        stream.rest()
    assert counts("ModelInferStream") == [2, 1, 2, 0]
    assert server.metric("ovms_graph_processing_time_us_count", name="graph", method="ModelInferStream") == 1
    assert server.metric("ovms_current_graphs", name="graph") == 0


def test_the_queue_and_its_refusals(server, folder):
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(grpc_raw, server, "held", ZEROS)]
        wait_until((folder / "held").exists)
        assert refusal(grpc_raw, server, "held", ZEROS, parameters={"timeout": 1}).status == 503
        calls += [pool.submit(grpc_raw, server, "held", ZEROS) for _ in range(2)]
        wait_until(lambda: server.metric("corkage_queue_depth", name="held") == 2)
        assert refusal(grpc_raw, server, "held", ZEROS).status == 503
        assert server.metric("ovms_current_requests", name="held") == 3
        assert server.metric("corkage_bytes_in_flight") == 3 * grpc_request("held", ZEROS).ByteSize()
        (folder / "go").touch()
    assert all(call.result() for call in calls)
    assert [server.metric("corkage_requests_refused_total", reason=why) for why in ("queue_full", "timeout")] == [1, 1]
    assert server.metric("corkage_bytes_in_flight") == server.metric("corkage_queue_depth") == 0


def test_batch_sizes_loads_and_the_process(server):
    grpc_raw(server, "batched", {"x": np.zeros((3, 4), "f")})
    assert [server.metric("corkage_batch_size_bucket", name="batched", le=le) for le in ("2", "4")] == [0, 1]
    assert server.metric("corkage_batch_size_sum", name="batched") == 3
    assert server.metric("corkage_load_failures_total", name="broken") >= 1
    assert [server.metric("corkage_model_ready", name=name) for name in ("broken", AWKWARD)] == [0, 1]
    assert server.metric("process_resident_memory_bytes") > 2**25


def test_invented_names_and_versions_add_no_series(server):
    before = len(server.series())
    for index in range(500):
        for call in BOTH_PROTOCOLS:
            refusal(call, server, f"invented-{index}{call.__name__}", ZEROS)
    for index in range(2, 30):
        refusal(rest_binary, server, "untouched", ZEROS, version=index)
        server.http.get(f"/v2/models/invented-{index}/ready")
    assert len(server.series()) == before


def test_config_json_turns_them_on_and_a_list_replaces_the_default(tmp_path):
    listed = ["ovms_infer_req_queue_size", "ovms_infer_req_active"]
    config = {"m": {"base_path": models.adder(tmp_path / "m.onnx"), "nireq": 3}}
    path = write_config(tmp_path / "c.json", config, monitoring={"metrics": {"enable": True, "metrics_list": listed}})
    with Server("--config_path", path) as server:
        assert [(name, value) for name, _, value in server.series()] == [(listed[0], 3), (listed[1], 0)]
    assert "keep one" in run_corkage("--config_path", path, "--metrics_enable").stderr
    assert "need --rest_port" in run_corkage("--config_path", path, "--port", 1).stderr
    write_config(path, config, monitoring={"metrics": {"enable": True, "metrics_list": ["ovms_stream"]}})
    assert "did you mean 'ovms_streams'" in run_corkage("--config_path", path).stderr


def test_they_are_off_unless_asked_for(polled):
    response = polled.server.http.get("/metrics")
    assert response.status_code == 400, response.text
    assert "--metrics_enable" in response.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metrics_enable", "--port", 1], "needs --rest_port"),
        (["--metrics_list", "ovms_streams"], "needs --metrics_enable"),
        (["--metrics_enable", "--metrics_list", "ovms_streams, nope"], "--metrics_list: there is no metric 'nope'"),
    ],
)
def test_wrong_flags(flags, message):
    result = run_corkage(*IRIS, *flags)
    assert result.returncode == 64, result.stderr
    assert message in result.stderr


def test_a_graphs_counters_keep_what_its_retired_versions_counted(tmp_path):
    def publish(version):
        handler(tmp_path / f"{version}/n.py", "return [Tensor('y', inputs[0])]")
        graph(tmp_path / str(version), "x", "y", python_node("n", "IN:x", "OUT:y"))

    publish(1)
    with Server("--model_name", "g", "--model_path", tmp_path, "--metrics_enable") as server:
        grpc_raw(server, "g", ZEROS)
        for version in range(2, 7):
            publish(version)
            server.reload()
        assert (server.states("g")[6], server.metric("ovms_requests_accepted")) == ("AVAILABLE", 1)
