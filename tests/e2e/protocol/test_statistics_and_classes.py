import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http

from harness import models
from harness.calls import grpc_raw, grpc_request, grpc_stream, head, post, refusal
from harness.handlers import Stream, graph, model_node
from harness.server import Server, write_config


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("classes")


@pytest.fixture(scope="module")
def server(folder):
    labelled = models.identity(folder / "labelled/m.onnx", metadata={"model_info labels": "not these"})
    labelled.with_name("labels.txt").write_text("tabby cat\n\nżółw: a turtle\n", "utf-8-sig", newline="\r\n")
    config = {
        "file": {"base_path": labelled},
        "batched": {"base_path": labelled, "dynamic_batching": {}},
        "info": {"base_path": models.identity(folder / "info.onnx", "UINT8", metadata={"model_info labels": "a b c"})},
        "text": {"base_path": models.identity(folder / "text.onnx", "BYTES")},
        "counted": {"base_path": models.adder(folder / "add.onnx"), "dynamic_batching": {}},
        "inner": {"base_path": folder / "add.onnx"},
        "graph": {"base_path": graph(folder / "graph", "x", "y", model_node("n", "inner", "x:x", "y:y"))},
    }
    flags = ["--config_path", write_config(folder / "config.json", config), "--file_system_poll_wait_seconds", 0]
    with Server(*flags) as running:
        yield running


@pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc])
@pytest.mark.parametrize(
    ("model", "x", "count", "expected"),
    [
        (
            "file",
            np.float32([[0.25, np.nan, 0.5, 0.25]]),
            3,
            ["0.500000:2:żółw: a turtle", "0.250000:0:tabby cat", "0.250000:3"],
        ),
        ("batched", np.float32([[1, 2]]), 9, [["2.000000:1:", "1.000000:0:tabby cat"]]),
        ("info", np.uint8([[0, 255, 3], [9, 0, 0]]), 1, [["255:1:b"], ["9:0:a"]]),
    ],
)
def test_classification(server, module, model, x, count, expected):
    tensor = module.InferInput("x", x.shape, head("x", x)["datatype"])
    tensor.set_data_from_numpy(x)
    with module.InferenceServerClient(
        server.rest_address if module is tritonclient.http else server.grpc_address
    ) as client:
        classes = client.infer(model, [tensor], outputs=[module.InferRequestedOutput("y", class_count=count)]).as_numpy(
            "y"
        )
    assert np.vectorize(bytes.decode)(classes).tolist() == expected


@pytest.mark.parametrize(
    ("model", "datatype", "value", "count"),
    [("file", "FP32", 1, -1), ("file", "FP32", 1, "2"), ("text", "BYTES", "a", 1)],
)
def test_classes_that_cannot_be_given(server, model, datatype, value, count):
    inputs = [{"name": "x", "datatype": datatype, "shape": [1, 1], "data": [value]}]
    reply = post(server, model, {"inputs": inputs, "outputs": [{"name": "y", "parameters": {"classification": count}}]})
    assert reply.status_code == 400, reply.text
    assert "Invalid parameter classification" in reply.text


def test_statistics_count_requests_rows_and_runs_across_a_reload(server, folder):
    grpc_raw(server, "counted", {"x": np.ones((3, 4), "f")})
    refusal(grpc_raw, server, "counted", {"x": np.ones((3, 5), "f")})
    models.adder(folder / "add.onnx", 2)
    assert server.reload().status_code == 201
    for _ in range(2):
        grpc_stream(server, "counted", {"x": np.ones((1, 4), "f")})

    (stats,) = tritonclient.http.InferenceServerClient(server.rest_address).get_inference_statistics("counted")[
        "model_stats"
    ]
    assert (stats["version"], stats["inference_count"], stats["execution_count"]) == ("1", 5, 3)
    counts = {name: each["count"] for name, each in stats["inference_stats"].items()}
    assert counts == {"fail": 1, "cache_hit": 0, "cache_miss": 0} | dict.fromkeys(
        ["success", "queue", "compute_input", "compute_infer", "compute_output"], 3
    )
    assert [(each["batch_size"], each["compute_infer"]["count"]) for each in stats["batch_stats"]] == [(1, 2), (3, 1)]
    assert 0 < stats["inference_stats"]["compute_infer"]["ns"] < stats["inference_stats"]["success"]["ns"]

    client = tritonclient.grpc.InferenceServerClient(server.grpc_address)
    (message,) = client.get_inference_statistics("counted", "1").model_stats
    assert (message.last_inference, message.inference_stats.queue.ns) == (
        stats["last_inference"],
        stats["inference_stats"]["queue"]["ns"],
    )
    names = [each["name"] for each in server.get("/v2/models/stats")["model_stats"]]
    assert (
        names == [each.name for each in client.get_inference_statistics().model_stats] == list(server.get("/v1/config"))
    )
    assert server.http.get("/v2/models/counted/versions/2/stats").status_code == 404


def test_a_graph_counts_its_requests_on_a_stream_too(server):
    inputs = {"x": np.ones((1, 4), "f")}
    grpc_raw(server, "graph", inputs)
    with Stream(server) as stream:
        for each in (inputs, {"other": inputs["x"]}, inputs):
            stream.send(grpc_request("graph", each))
        stream.rest()
    (stats,) = server.get("/v2/models/graph/stats")["model_stats"]
    assert [stats["inference_stats"][name]["count"] for name in ("success", "fail", "queue")] == [3, 1, 3]
