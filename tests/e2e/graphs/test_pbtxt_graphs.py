from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from harness import models
from harness.calls import BOTH_PROTOCOLS, grpc_raw, grpc_request, refusal
from harness.handlers import LOOPBACK, Stream, converter, event_stream, graph, handler, model_node, python_node
from harness.server import Server, wait_until, write_config

ONE = np.array([1])
ROW = np.float32([[1, 2, 3, 4]])
NAMES = "return [Tensor.from_elements('names', [t.name for t in inputs] + [repr(self.kwargs)])]"
TOTAL = "return [Tensor('{}', np.array([sum(int(t[0]) for t in inputs)]))]"
IMMEDIATE = 'input_stream_handler { input_stream_handler: "ImmediateInputStreamHandler" }'
BY_NAME = (
    'tag_to_input_tensor_names { key: "OVTENSOR" value: "x" } tag_to_output_tensor_names { key: "OVTENSOR" value: "y" }'
)


def build_graphs(folder):
    handler(folder / "order/names.py", NAMES, "def initialize(self, kwargs): self.kwargs = kwargs")
    graph(
        folder / "order",
        "OVMS_PY_TENSOR1:a OVMS_PY_TENSOR_2:b",
        "OVMS_PY_TENSOR:names",
        python_node("names", "Z:a B:b", "N:names"),
    )

    handler(
        folder / "mixed/double.py",
        "return [Tensor('doubled', np.asarray(inputs[0]) * 2), Tensor.from_elements('name', [inputs[0].name])]",
    )
    graph(
        folder / "mixed",
        "OVTENSOR:in",
        "OVTENSOR:out OVMS_PY_TENSOR:name",
        model_node("second", "inner", "OVTENSOR:back", "OVTENSOR:out", BY_NAME, version="1"),
        converter("OVMS_PY_TENSOR:doubled", "OVTENSOR:back"),
        python_node("double", "IN:py", "A:doubled B:name"),
        converter("OVTENSOR:added", "OVMS_PY_TENSOR:py", "renamed"),
        model_node("first", "inner", "x:in", "y:added"),
    )
    models.adder(folder / "mixed/inner.onnx")
    write_config(folder / "mixed/subconfig.json", {"inner": {"base_path": "inner.onnx"}})

    orders = 'output_order_list: ["sum", "difference"]', 'input_order_list: ["b", "a"]'
    first = model_node("first", "pair", "a:a b:b", "OVTENSORS:both", orders[0])
    graph(
        folder / "vectors",
        "a b",
        "out",
        first,
        model_node("second", "pair", "OVTENSORS:both", "difference:out", orders[1]),
    )

    for side, other in (("left", "right"), ("right", "left")):
        handler(folder / f"diamond/{side}.py", f"meet('{side}', '{other}')\n" + TOTAL.format(side))
    handler(folder / "diamond/join.py", TOTAL.format("out"))
    sides = [python_node(side, "IN:in", f"OUT:{side}") for side in ("left", "right")]
    graph(folder / "diamond", "in", "out", *sides, python_node("join", "A:left B:right", "OUT:out"))

    for name, extra in (("paired", ""), ("immediate", IMMEDIATE)):
        handler(folder / name / "join.py", TOTAL.format("out"))
        graph(folder / name, "a b", "out", python_node("join", "A:a B:b", "OUT:out", extra))

    handler(
        folder / "switch/route.py",
        "n = int(inputs[0][0])\nreturn [Tensor({0: 'even', 1: 'odd'}[n % 2] if n >= 0 else 'other', inputs[0])]",
    )
    handler(folder / "switch/names.py", "return [Tensor.from_elements('names', [t.name for t in inputs])]")
    nodes = python_node("route", "IN:in", "A:even B:odd"), python_node("names", "A:even B:odd", "N:names")
    graph(folder / "switch", "in", "names odd", *nodes)

    count = "try:\n    for n in range(int(inputs[0][0])): yield [Tensor('n', np.array([n]))]\n"
    count += "finally:\n    Path(__file__).with_name('closed').touch()"
    handler(folder / "counter/count.py", count)
    handler(folder / "counter/square.py", "return [Tensor('square', np.asarray(inputs[0]) ** 2)]")
    graph(
        folder / "counter",
        "in",
        "square",
        python_node("count", "IN:in", "N:n", LOOPBACK),
        python_node("square", "N:n", "S:square"),
    )
    graph(folder / "batching", "x", "rows", model_node("only", "rows", "x:x", "rows:rows"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("graphs")


@pytest.fixture(scope="module")
def server(folder):
    build_graphs(folder)
    batching = {"max_batch_size": 2, "max_queue_delay_microseconds": 50_000_000}
    config = {
        "pair": {"base_path": models.sum_and_difference(folder / "pair.onnx")},
        "rows": {
            "base_path": models.batch_reporter(folder / "rows.onnx"),
            "dynamic_batching": batching,
            "verify": "off",
        },
        "order": {},
        "mixed": {"base_path": "mixed"},
    }
    listed = [{"name": name} for name in ("vectors", "diamond", "paired", "switch", "counter", "batching")]
    listed.append({"name": "immediate", "base_path": ".", "graph_path": "immediate/graph.pbtxt"})
    path = write_config(folder / "config.json", config, mediapipe_config_list=listed)
    with Server("--config_path", path) as running:
        assert not [running.failure(name) for name in running.get("/v1/config") if running.failure(name)]
        yield running


def at(timestamp, model, final=False, **inputs):
    parameters = {"OVMS_MP_TIMESTAMP": timestamp, "triton_enable_empty_final_response": final}
    return grpc_request(model, {name: np.array([value]) for name, value in inputs.items()}, parameters=parameters)


def test_inputs_come_in_the_order_of_their_tags_and_initialize_gets_ovmss_arguments(server, folder):
    *names, kwargs = grpc_raw(server, "order", {"a": ONE, "b": ONE})["names"].astype(str)
    assert names == ["b", "a"]
    expected = {
        "node_name": "names",
        "input_names": ["a", "b"],
        "output_names": ["names"],
        "base_path": str(folder / "order"),
    }
    assert kwargs == repr(expected)
    assert server.get("/v2/models/order")["inputs"][0] == {"name": "a", "datatype": "INVALID", "shape": []}


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
def test_models_converters_and_python_in_any_file_order(server, call):
    answer = call(server, "mixed", {"in": ROW})
    assert (answer["out"].tolist(), answer["name"].tolist()) == (((ROW + 1) * 2 + 1).tolist(), [b"renamed"])
    assert call(server, "inner", {"x": ROW})["y"].tolist() == (ROW + 1).tolist()
    refused = refusal(call, server, "mixed", {"in": ROW[0]})
    assert refused.status == 400
    assert refused.text.endswith("node: first")
    assert "missing: b" in refusal(call, server, "order", {"a": ONE}).text


def test_metadata_is_derived_from_the_models(server):
    metadata = server.get("/v2/models/mixed")
    assert metadata["inputs"] == [{"name": "in", "datatype": "FP32", "shape": [-1, 4]}]
    assert metadata["outputs"][1] == {"name": "out", "datatype": "FP32", "shape": [-1, 4]}
    assert [node["name"] for node in server.runtime("mixed")["nodes"]] == ["first", "double", "second"]


def test_vectors_of_tensors_follow_their_order_lists(server):
    a, b = np.float32([[5, 7]]), np.float32([[1, 2]])
    assert grpc_raw(server, "vectors", {"a": a, "b": b})["out"].tolist() == ((a - b) - (a + b)).tolist()


def test_independent_branches_run_at_once(server):
    assert grpc_raw(server, "diamond", {"in": np.array([4])})["out"].tolist() == [8]


def test_a_model_step_shares_a_batch_with_a_direct_caller(server):
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda name: grpc_raw(server, name, {"x": ROW})["rows"][0, 0], ["batching", "rows"]))
    assert answers == [2, 2]


def test_a_single_call_carries_its_timestamp_and_needs_every_output(server):
    assert server.stub.ModelInfer(at(77, "paired", a=1, b=2)).parameters["OVMS_MP_TIMESTAMP"].int64_param == 77
    assert "gave nothing for odd" in refusal(grpc_raw, server, "switch", {"in": np.array([2])}).text


def test_inputs_from_separate_messages_pair_up_by_timestamp(server):
    with Stream(server) as stream:
        for timestamp in range(1, 21):
            stream.send(at(timestamp, "paired", a=timestamp))
        stream.send(at(1, "paired", b=100))
        assert stream.next() == ({"out": [101]}, 1, True)
        stream.send(at(3, "paired", b=300))
        assert [stream.next()[:2] for _ in range(2)] == [({"out": [2]}, 2), ({"out": [303]}, 3)]
        assert [outputs["out"][0] for outputs, *_ in stream.rest()] == list(range(4, 21))


def test_an_immediate_node_runs_on_any_packet(server):
    with Stream(server) as stream:
        for timestamp, inputs in ((5, {"a": 1}), (6, {"b": 2})):
            stream.send(at(timestamp, "immediate", **inputs))
            assert stream.next() == ({"out": list(inputs.values())}, timestamp, True)


def test_a_node_that_gives_only_some_outputs_does_not_hold_up_the_next(server):
    with Stream(server) as stream:
        stream.send(at(1, "switch", **{"in": 2}))
        assert stream.next() == ({"names": [b"even"]}, 1, True)
        stream.send(at(2, "switch", **{"in": 3}))
        assert stream.rest() == [({"odd": [3]}, 2, False), ({"names": [b"odd"]}, 2, True)]


def test_bad_messages_are_answered_and_a_failure_in_the_graph_ends_the_stream(server):
    other_version = at(9, "switch", **{"in": 2})
    other_version.model_version = "2"
    with Stream(server) as stream:
        stream.send(at(5, "switch", **{"in": 2}))
        stream.next()
        for bad, expected in [
            (at(5, "switch", **{"in": 2}), "Expected: above 5; Actual: 5"),
            (at("soon", "switch", **{"in": 2}), "a 64-bit integer"),
            (at(9, "paired", a=1), "as the stream began"),
            (other_version, "as the stream began"),
            (at(9, "switch", nothing=1), "there is no input 'nothing'"),
            (at(9, "switch"), "Expected: some of in"),
        ]:
            stream.send(bad)
            assert expected in stream.next()
        stream.send(at(9, "switch", **{"in": -1}))
        with pytest.raises(grpc.RpcError) as raised:
            stream.next()
    assert raised.value.code() == grpc.StatusCode.INTERNAL
    assert "it gave 'other', but the node's outputs are ['even', 'odd']; node: route" in raised.value.details()


def test_a_loopback_node_streams_through_the_nodes_after_it(server):
    with Stream(server) as stream:
        stream.send(at(10, "counter", final=True, **{"in": 3}))
        assert [stream.next() for _ in range(4)] == [
            *[({"square": [n * n]}, 10 + n, False) for n in range(3)],
            ({}, 10, True),
        ]
        stream.send(at(11, "counter", **{"in": 50}))
        assert stream.rest() == [({"square": [n * n]}, 13 + n, False) for n in range(50)]
    with event_stream(server, "counter", {"in": np.array([3])}) as (_, events):
        assert [[output["data"] for output in document["outputs"]] for _, document in events] == [
            [[0]],
            [[1]],
            [[4]],
            [],
        ]


def test_a_generator_stops_when_its_client_leaves_or_wanted_one_answer(server, folder):
    closed = folder / "counter/closed"
    closed.unlink(missing_ok=True)
    assert grpc_raw(server, "counter", {"in": np.array([10**12])})["square"].tolist() == [0]
    wait_until(closed.exists)
    closed.unlink()
    with Stream(server) as stream:
        stream.send(at(0, "counter", **{"in": 10**12}))
        stream.next()
    wait_until(closed.exists)


def test_many_requests_without_timestamps_keep_their_order(server):
    with Stream(server) as stream:
        for number in range(300):
            stream.send(grpc_request("paired", {"a": np.array([number]), "b": ONE}))
        assert [outputs["out"][0] for outputs, *_ in stream.rest()] == list(range(1, 301))
