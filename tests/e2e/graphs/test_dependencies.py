"""Graphs and the models that they use, where timing must not matter."""

import numpy as np

from harness import models
from harness.calls import grpc_raw, grpc_request
from harness.handlers import LOOPBACK, Stream, converter, graph, handler, model_node, python_node
from harness.pipelines import node, pipeline
from harness.server import wait_until, write_config
from harness.traffic import ZEROS

TAGS = 'tag_to_input_tensor_names { key: "X" value: "x" } tag_to_output_tensor_names { key: "Y" value: "y" }'


def test_of_two_subconfigs_that_name_one_model_the_later_in_the_config_wins(unpolled, tmp_path):
    graphs = {}
    for amount in (1, 2):
        folder = graph(tmp_path / f"g{amount}", "x", "y", model_node("n", "shared", "X:x", "Y:y", TAGS))
        write_config(folder / "subconfig.json", {"shared": {"base_path": models.adder(folder / "m.onnx", amount)}})
        graphs[f"g{amount}"] = {"base_path": folder}
    for names in (["g1", "g2"], ["g2"], ["g1", "g2"]):
        unpolled.serve(**{name: graphs[name] for name in names})
        assert grpc_raw(unpolled.server, "shared", ZEROS)["y"][0, 0] == 2


def test_a_pipeline_waits_for_a_model_that_comes_with_the_same_edit(polled, tmp_path):
    for amount in range(1, 9):
        config = {f"m{amount}": {"base_path": models.adder(tmp_path / f"{amount}.onnx", amount)}}
        polled.configure(
            {"pipeline_config_list": [pipeline("p", node("a", *config, x="request.x"), y="a.y")]}, **config
        )
        wait_until(lambda amount=amount: polled.server.log.count("Serving 'p'") == amount)
        # The line is logged before a worker has heard of the change.
        wait_until(lambda: polled.server.http.get("/v2/models/p/ready").is_success, "the pipeline to be offered")
        wait_until(lambda amount=amount: grpc_raw(polled.server, "p", ZEROS)["y"][0, 0] == amount, "the new answer")
    assert "Cannot load" not in polled.server.log


def test_each_packet_of_a_stream_has_the_whole_limit_on_branches(unpolled, tmp_path):
    handler(tmp_path / "g/rows.py", "for _ in range(3):\n    yield [Tensor('rows', np.zeros((4000, 1, 4), 'f'))]")
    nodes = [
        python_node("rows", "X:x", "ROWS:rows", LOOPBACK),
        converter("OVMS_PY_TENSOR:rows", "OVTENSOR:tensor"),
        model_node("n", "split", "X:tensor", "Y:y", TAGS),
    ]
    split = pipeline("split", node("a", "add", x="request.x"), options={"demultiply_count": -1}, y="a.y")
    served = {
        "add": {"base_path": models.adder(tmp_path / "m.onnx")},
        "g": {"base_path": graph(tmp_path / "g", "x", "y", *nodes)},
    }
    reply = unpolled.serve({"pipeline_config_list": [split]}, **served)
    assert reply.status_code == 201, reply.text
    with Stream(unpolled.server) as stream:
        stream.send(grpc_request("g", ZEROS))
        assert [np.shape(outputs["y"]) for outputs, *_ in stream.rest()] == [(4000, 1, 4)] * 3
