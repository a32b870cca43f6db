"""Graphs that cannot load say why, and graphs that can follow their models and their code."""

import pytest

from harness import models
from harness.calls import grpc_raw, grpc_request, refusal
from harness.handlers import Stream, converter, graph, handler, model_node, python_node
from harness.pipelines import node, pipeline
from harness.server import Server, run_corkage, wait_until, write_config
from harness.traffic import ZEROS, Traffic, amount

ADD = model_node("add", "add", "x:x", "y:y")
FOREIGN = """node { name: "nms" calculator: "NonMaxSuppressionCalculator"
    node_options: { [type.googleapis.com / mediapipe.Other]: { a: [1, 2] b { c: 1 } } } }"""
PLUS = "return [Tensor('y', np.asarray(inputs[0]) + {})]"


@pytest.fixture
def plain_models(tmp_path):
    return {
        "add": {"base_path": models.adder(tmp_path / "add.onnx")},
        "ints": {"base_path": models.adder(tmp_path / "ints.onnx", datatype="INT32")},
        "wide": {"base_path": models.adder(tmp_path / "wide.onnx", shape=[1, 5])},
    }


def test_broken_graphs(unpolled, tmp_path, plain_models):
    cases = {
        "calculator": (["x", "y", ADD, FOREIGN], "node 'nms': the calculator 'NonMaxSuppressionCalculator' is not"),
        "syntax": (["x", "y", ADD, "node {"], "graph.pbtxt:"),
        "field": (["x", "y", ADD, 'input_streem: "z"'], 'no field named "input_streem"'),
        "tag": (["IMAGE:x", "y", ADD], "the tag IMAGE of 'x' is not supported"),
        "dangling": (["xx", "y", ADD], "node 'add' reads 'x', which nothing writes"),
        "unwritten": (["x", "z", ADD], "the graph's output reads 'z'"),
        "twice": (["x", "y", ADD, model_node("again", "add", "x:x", "y:y")], "node 'again' writes 'y'"),
        "cycle": (
            ["x", "p", model_node("a", "add", "x:q", "y:p"), model_node("b", "add", "x:p", "y:q")],
            "a cycle: a -> b -> a",
        ),
        "converters": (
            ["x", "p", converter("OVTENSOR:p", "OVMS_PY_TENSOR:q"), converter("OVMS_PY_TENSOR:q", "OVTENSOR:p")],
            "a cycle",
        ),
        "datatype": (
            ["x", "z", ADD, model_node("next", "ints", "x:y", "y:z")],
            "node 'next' takes INT32 (-1,4) for 'x', but node 'add' gives 'y' as FP32",
        ),
        "shape": (["x", "z", ADD, model_node("next", "wide", "x:y", "y:z")], "node 'next' takes FP32 (1,5)"),
        "packet": (
            ["x", "z", ADD, python_node("h", "IN:y", "OUT:z")],
            "node 'h' takes OVMS_PY_TENSOR, but 'y' carries OVTENSOR",
        ),
        "port": (["x", "y", model_node("add", "add", "X:x", "y:y")], "node 'add' has no input 'X' (did you mean 'x'?)"),
        "model": (["x", "y", model_node("n", "addd", "x:x", "y:y")], "node 'n' cannot use 'addd'"),
        "itself": (["x", "y", model_node("n", "itself", "x:x", "y:y")], "'itself' uses itself"),
        "handler": (["x", "y", python_node("absent", "IN:x", "OUT:y")], "node 'absent': "),
        "nul": (["x", "y", python_node("a\\0/b", "IN:x", "OUT:y")], "needs a handler_path"),
        "yields": (["x", "y", python_node("h", "IN:x", "OUT:y")], "node 'h' yields, which needs"),
    }
    handler(tmp_path / "yields/h.py", "yield inputs")
    graphs = {name: {"base_path": graph(tmp_path / name, *parts)} for name, (parts, _) in cases.items()}
    unpolled.serve(**plain_models, **graphs)
    assert {
        name: text for name, (_, reason) in cases.items() if reason not in (text := unpolled.server.failure(name))
    } == {}
    assert amount(unpolled.server, "add") == 1


def test_broken_pipelines(unpolled, plain_models):
    add, split = node("a", "add", x="request.x"), {"demultiply_count": -1}
    custom = {"type": "custom", "library_name": "ocr", "model_name": None}
    cases = [
        (pipeline("p-custom", add | custom, y="a.y"), "node 'a' uses the C library 'ocr'"),
        (pipeline("p-loose", add, node("b", "add", x="request.x"), y="a.y"), "node 'b' is not connected"),
        (pipeline("p-alias", add, y="a.Y"), "reads 'a.Y', which nothing writes (did you mean 'a.y'?)"),
        (pipeline("p-unfed", node("a", "add"), y="a.y"), "node 'a' needs at least one input"),
        (pipeline("p-names", add, add, y="a.y"), "two nodes are called 'a'"),
        (pipeline("p-gather", add | {"gather_from_node": "a"}, y="a.y"), "its inputs are not demultiplexed"),
        (
            pipeline("p-count", node("a", "wide", options={"demultiply_count": 3}, x="request.x"), y="a.y"),
            "demultiply_count 3",
        ),
        (pipeline("p-axis", add | split, node("b", "add", x="a.y"), y="b.y"), "gives 'a.y' as FP32 (4)"),
        (pipeline("p-shared", add, node("b", "ints", x="request.x"), y="a.y", z="b.y"), "another node takes"),
        (pipeline("p-version", add | {"version": 2}, y="a.y"), "serves version 1"),
        (pipeline("p-keys", add | {"instances": 2}, y="a.y"), "instances means nothing to a node of type 'DL model'"),
        (pipeline("p-one", node("a", "p-other", x="request.x"), y="a.y"), "uses itself"),
        (pipeline("p-other", node("a", "p-one", x="request.x"), y="a.y"), "uses itself"),
    ]
    libraries = [{"name": "ocr", "base_path": "/libocr.so"}]
    unpolled.serve(
        {"pipeline_config_list": [each for each, _ in cases], "custom_node_library_config_list": libraries},
        **plain_models,
    )
    assert [text for each, reason in cases if reason not in (text := unpolled.server.failure(each["name"]))] == []


def test_a_pipeline_follows_its_model_through_swaps_removal_and_return(polled, tmp_path):
    server, lists = (
        polled.server,
        {"pipeline_config_list": [pipeline("follower", node("a", "led", x="request.x"), y="a.y")]},
    )
    model = {"base_path": models.adder(tmp_path / "1/m.onnx", 1).parents[1]}
    polled.serve(lists)
    assert "cannot use 'led'" in server.failure("follower")
    polled.configure(lists, led=model)
    wait_until(lambda: server.states("follower") == {1: "AVAILABLE"})
    with Traffic(server, "follower") as traffic:
        models.adder(tmp_path / ".draft/m.onnx", 2, shape=[None, None]).parent.rename(tmp_path / "2")
        traffic.wait_for(1, 2)
    assert server.get("/v2/models/follower")["inputs"][0]["shape"] == [-1, -1]
    polled.serve(lists)
    assert server.http.get("/v2/models/follower/ready").status_code == 404
    assert (refusal(grpc_raw, server, "follower", ZEROS).status, server.states("follower")) == (503, {1: "LOADING"})
    # A poll may apply the change first, which leaves the reload nothing to do.
    assert polled.serve(lists, led=model).status_code in (200, 201)
    assert amount(server, "follower") == 2
    assert server.log.count("Serving 'follower'") == 1


def test_editing_a_handler_reloads_its_graph_and_an_open_stream_keeps_the_old_one(polled, tmp_path):
    handler(tmp_path / "elsewhere/h.py", PLUS.format(1))
    text = python_node("h", "IN:x", "OUT:y").replace('"h.py"', '"../../elsewhere/h.py"')
    polled.serve(edited={"base_path": graph(tmp_path / "graph/1", "x", "y", text).parent})
    with Stream(polled.server) as stream, Traffic(polled.server, "edited") as traffic:
        stream.send(grpc_request("edited", ZEROS))
        assert stream.next()[0] == {"y": [[1] * 4]}
        handler(tmp_path / "elsewhere/h.py", PLUS.format(2))
        traffic.wait_for(1, 2)
        stream.send(grpc_request("edited", ZEROS))
        assert stream.rest()[0][0] == {"y": [[1] * 4]}


def test_a_subconfigs_models_come_and_go_with_their_graph(unpolled, tmp_path):
    server = unpolled.server

    def use(name, value, file="subconfig.json"):
        models.adder(tmp_path / f"{name}.onnx", value)
        write_config(tmp_path / file, {name: {"base_path": f"{name}.onnx"}})
        graph(tmp_path, "x", "y", model_node("n", name, "x:x", "y:y"))

    use("sub1", 1, "config.json")
    assert unpolled.serve(owner={"base_path": tmp_path}).status_code == 201
    with Traffic(server, "owner") as traffic:
        use("sub2", 2)
        (tmp_path / "sub2.onnx").write_text("broken")
        assert server.reload().status_code != 201
        traffic.wait_for(1, 1)
        use("sub2", 2)
        assert server.reload().status_code == 201
        traffic.wait_for(1, 2)
    assert (server.states("sub1"), server.states("sub2")) == ({1: "END"}, {1: "AVAILABLE"})
    unpolled.serve()
    assert server.states("sub2") == {1: "END"}


def test_a_graph_from_the_flags_as_editors_save_it(tmp_path):
    handler(tmp_path / "h.py", PLUS.format(3))
    path = graph(tmp_path, "x", "y", python_node("h", "IN:x", "OUT:y")) / "graph.pbtxt"
    for file in (path, tmp_path / "h.py"):
        file.write_text(file.read_text(), "utf-8-sig", newline="\r\n")
    for model_path, newline in ((tmp_path, "\r\n"), (path, "\r")):
        path.write_text(path.read_text("utf-8-sig"), "utf-8-sig", newline=newline)
        with Server("--model_name", "m", "--model_path", model_path) as server:
            assert amount(server, "m") == 3
    assert "h.py" in run_corkage("inspect", tmp_path).stdout


def test_a_pipeline_moves_to_another_model_in_one_edit(polled, tmp_path):
    def use(name, value):
        lists = {"pipeline_config_list": [pipeline("mover", node("a", name, x="request.x"), y="a.y")]}
        return lists, {name: {"base_path": models.adder(tmp_path / f"{name}.onnx", value)}}

    lists, model = use("before", 1)
    polled.serve(lists, **model)
    with Traffic(polled.server, "mover") as traffic:
        lists, model = use("after", 2)
        polled.configure(lists, **model)
        traffic.wait_for(1, 2)
    wait_until(lambda: polled.server.states("before") == {1: "END"})
