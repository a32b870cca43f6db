"""Configs, graphs, handlers and requests as OVMS's users write them."""

import numpy as np
import pytest

from harness import models
from harness.calls import BOTH_PROTOCOLS, EVERY_TRANSPORT, flat_json, grpc_request, head, post, refusal
from harness.handlers import Stream, graph, handler, model_node, python_node
from harness.pipelines import node, pipeline
from harness.server import Server, run_corkage, wait_until, write_config
from harness.traffic import ZEROS, amount

PLUS = "return [Tensor('y', np.asarray(inputs[0]) + 3)]"
STEP = python_node("h", "IN:x", "OUT:y")


def python_graph(folder, body=PLUS, *parts, signature="inputs"):
    handler(folder / "h.py", body, signature=signature)
    return graph(folder, "x", "y", *parts or [STEP])


def test_an_absolute_graph_path_needs_no_base_path(unpolled, tmp_path):
    path, server = python_graph(tmp_path / "elsewhere") / "graph.pbtxt", unpolled.server
    listed = [{"name": "bare", "graph_path": path}, {"name": "wrong", "graph_path": path, "base_path": "absent"}]
    listed += [{"name": "lost", "graph_path": tmp_path / "lost.pbtxt"}]
    listed += [{"name": "misspelt", "base_path": tmp_path, "graph_path": "elsewhere/grap.pbtxt"}]
    unpolled.serve({"mediapipe_config_list": listed}, as_a_model={"graph_path": path})
    assert [amount(server, name) for name in ("bare", "wrong", "as_a_model")] == [3, 3, 3]
    assert server.failure("lost") == ".../lost.pbtxt does not exist"
    assert f"{tmp_path}/elsewhere/grap.pbtxt does not exist" in server.log
    handler(path.with_name("h.py"), PLUS.replace("3", "4"))
    server.reload()
    assert amount(server, "bare") == 4


def test_a_missing_subconfig_draws_a_warning_and_counts_once_it_is_there(unpolled, tmp_path):
    reply = unpolled.serve(g={"base_path": python_graph(tmp_path), "subconfig": "missing.json"})
    assert (reply.status_code, amount(unpolled.server, "g")) == (201, 3)
    assert f"WARNING 'g': its subconfig {tmp_path}/missing.json does not exist" in unpolled.server.log
    write_config(tmp_path / "missing.json", {"late": {"base_path": models.adder(tmp_path / "m.onnx")}})
    unpolled.server.reload()
    assert amount(unpolled.server, "late") == 1


def test_unsupported_keys_and_flags_that_ask_for_nothing_are_accepted(tmp_path):
    off = {"stateful": False, "low_latency_transformation": "false", "custom_loader_options": {}}
    config = {"m": {"base_path": models.adder(tmp_path / "m.onnx"), **off}}
    path = write_config(tmp_path / "config.json", config, custom_loader_config_list=[])
    with Server("--config_path", path, "--stateful=false", "--idle_sequence_cleanup", "false") as server:
        assert amount(server, "m") == 1
    write_config(path, config, custom_loader_config_list=[{"config": {"loader_name": "l", "library_path": "l.so"}}])
    assert "custom loaders are not supported" in run_corkage("--config_path", path).stderr


def test_the_models_of_a_subconfig_are_there_for_everything_from_the_start(tmp_path):
    """The graph that brings the model is read last, since it is listed last and is long."""
    owner = python_graph(tmp_path / "owner", PLUS, STEP, "# Padding.\n" * 20_000)
    write_config(owner / "subconfig.json", {"brought": {"base_path": models.adder(owner / "m.onnx", 5)}})
    graphs = [
        {"name": "user", "base_path": graph(tmp_path / "user", "x", "y", model_node("n", "brought", "x:x", "y:y"))}
    ]
    pipelines = [pipeline("p", node("a", "brought", x="request.x"), y="a.y")]
    lists = {"mediapipe_config_list": [*graphs, {"name": "owner"}], "pipeline_config_list": pipelines}
    path = write_config(tmp_path / "config.json", {}, **lists)
    with Server("--config_path", path, "--file_system_poll_wait_seconds", 0) as server:
        assert [amount(server, name) for name in ("p", "user")] == [5, 5]
        assert "Cannot load" not in server.log
    assert run_corkage("check", path).returncode == 0


def test_a_graph_whose_model_is_missing_does_not_wait_for_code_that_hangs(polled, tmp_path):
    slow = handler(tmp_path / "h.py", PLUS, "meet('held', 'go')")
    lists = {"pipeline_config_list": [pipeline("orphan", node("a", "nowhere", x="request.x"), y="a.y")]}
    polled.configure(lists, slow={"base_path": slow})
    wait_until(lambda: "cannot use 'nowhere'" in polled.server.failure("orphan"))
    (tmp_path / "go").touch()


def test_framed_bytes_need_no_shape(unpolled, tmp_path):
    body = r"""return [Tensor("y", b"\x02\0\0\0hi\x03\0\0\0you", datatype="BYTES")]"""
    unpolled.serve(g={"base_path": python_graph(tmp_path, body)})
    for call in EVERY_TRANSPORT:
        assert call(unpolled.server, "g", ZEROS)["y"].tolist() == [b"hi", b"you"]


def test_a_handler_may_hash_and_compare_its_tensors(unpolled, tmp_path):
    body = "return [Tensor('y', np.array([len({inputs[0]}), len([t for t in inputs if t != inputs[0]])]))]"
    unpolled.serve(g={"base_path": python_graph(tmp_path, body)})
    assert flat_json(unpolled.server, "g", ZEROS)["y"].tolist() == [1, 0]


def test_mediapipes_own_tuning_is_named_and_ignored(unpolled, tmp_path):
    tuning = """type: "Mine" package: "mine" profiler_config { trace_enabled: true trace_log_path: "}" }
        executor { name: "own" options { [mediapipe.ThreadPoolExecutorOptions.ext] { num_threads: 2 } } }"""
    step = python_node("h", "IN:x", "OUT:y", 'max_in_flight: 4 executor: "own"')
    unpolled.serve(tuned={"base_path": python_graph(tmp_path, PLUS, tuning, step)})
    assert amount(unpolled.server, "tuned") == 3
    fields = "type, package, profiler_config, executor, node.max_in_flight, node.executor"
    assert f"'tuned': these fields of graph.pbtxt have no effect: {fields}\n" in unpolled.server.log


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('packet_generator { packet_generator: "G" }' + STEP, "graph.pbtxt:4: MediaPipe's packet_generator is not sup"),
        (python_node("h", "IN:x", "OUT:y", 'option_value: "a:b"'), "MediaPipe's node.option_value is not supported"),
        (python_node("h", "IN:x", "OUT:y", "nme: 1"), """graph.pbtxt:11: node has no field named "nme" (did you"""),
        (STEP + 'input-stream: "z"', """a graph has no field named "input-stream" (did you mean 'input_stream'?)"""),
        (STEP.replace("handler_path", "handler_paht"), """named "handler_paht" (did you mean 'handler_path'?)"""),
        (
            STEP + "input_stream_handler { options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { x: 1 } } }",
            '"x"',
        ),
    ],
    ids=["generator", "option_value", "node", "dash", "options", "extension"],
)
def test_a_field_that_would_matter_is_refused(unpolled, tmp_path, text, complaint):
    unpolled.serve(refused={"base_path": python_graph(tmp_path, PLUS, text)})
    assert complaint in unpolled.server.failure("refused")


def test_the_graphs_input_stream_handler_is_the_default_of_its_nodes(unpolled, tmp_path):
    handler(tmp_path / "h.py", "return [Tensor('y', np.array([len(inputs)]))]")
    immediate = 'input_stream_handler { input_stream_handler: "ImmediateInputStreamHandler" }\n'
    unpolled.serve(g={"base_path": graph(tmp_path, "x z", "y", immediate, python_node("h", "A:x B:z", "OUT:y"))})
    with Stream(unpolled.server) as stream:
        stream.send(grpc_request("g", ZEROS))
        assert stream.next()[0] == {"y": [1]}


def test_a_graphs_parameters_may_be_called_anything(unpolled, tmp_path):
    body = "return [Tensor.from_elements('y', [parameters['priority'], parameters['timeout']])]"
    unpolled.serve(
        {"pipeline_config_list": [pipeline("p", node("a", "add", x="request.x"), y="a.y")]},
        add={"base_path": models.adder(tmp_path / "m.onnx")},
        python={"base_path": python_graph(tmp_path / "python", body, signature="inputs, parameters")},
        model={"base_path": graph(tmp_path / "model", "x", "y", model_node("n", "add", "x:x", "y:y"))},
    )
    server, own = unpolled.server, {"priority": "high", "timeout": "5s"}
    for call in BOTH_PROTOCOLS:
        assert call(server, "python", ZEROS, parameters=own)["y"].tolist() == [b"high", b"5s"]
        assert [call(server, name, ZEROS, parameters=own)["y"][0, 0] for name in ("model", "p")] == [1, 1]
        assert refusal(call, server, "add", ZEROS, parameters=own).status == 400


@pytest.mark.parametrize("value", [1, 0, "true"])
def test_only_a_boolean_chooses_binary_outputs(unpolled, tmp_path, value):
    unpolled.serve(add={"base_path": models.adder(tmp_path / "m.onnx")})
    document = {"inputs": [head("x", ZEROS["x"]) | {"data": [0] * 4}], "parameters": {"binary_data_output": value}}
    assert post(unpolled.server, "add", document).json()["outputs"][0]["data"] == [1] * 4
    document["outputs"] = [{"name": "y", "parameters": {"binary_data": value}}]
    document["parameters"]["binary_data_output"] = True
    assert post(unpolled.server, "add", document).content.endswith(np.ones(4, "f").tobytes())


@pytest.mark.parametrize("text", ['{"inputs": {"x": "a"}', '{"inputs": {"x": 1}}', '{"input": {"x": "a"}}'])
def test_a_malformed_mapping_fails_its_model_where_ovms_would_serve_other_names(unpolled, tmp_path, text):
    models.adder(tmp_path / "1/m.onnx")
    (tmp_path / "1/mapping_config.json").write_text(text)
    unpolled.serve(mapped={"base_path": tmp_path})
    assert "mapping_config.json:1" in unpolled.server.failure("mapped")
