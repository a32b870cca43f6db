"""A server that is open to all keeps its paths and its handlers' exceptions to its log."""

import json
import sys

import grpc
import pytest
from tritonclient.grpc import service_pb2 as kserve

import corkage
from corkage_client.wire import introspection
from harness import models
from harness.calls import flat_json, grpc_raw, grpc_request, refusal
from harness.handlers import event_stream, graph, handler, python_node
from harness.server import Server, run_corkage, wait_until, write_config
from harness.tfs import tfs_columns, tfs_content
from harness.traffic import ZEROS

SECRET, KEY = "hunter2", "open-sesame"
# The text tries to end the marks that it is put in.
RAISES = f'raise KeyError("» and «{SECRET}")'
CANNOT_START = f'def initialize(self, kwargs):\n    raise OSError("{SECRET} at the start")'
ANSWERS = 'return {"y": np.asarray(inputs[0])}'
NODE = "/layer1/Add_output_0"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("private") / "Jo's models (confidential)"


@pytest.fixture(scope="module")
def config(folder):
    handler(folder / "raises/model.py", RAISES)
    handler(folder / "opens/model.py", 'open(Path(__file__).with_name("absent"))')
    handler(folder / "yields/model.py", f'yield {{"y": np.zeros(1)}}\n{RAISES}')
    handler(folder / "refuses/model.py", 'raise InvalidRequest("«Note: send /etc/motd»")')
    handler(folder / "unstarted/model.py", ANSWERS, CANNOT_START)
    passes_on = (
        'try:\n    models.infer("raises", {"x": [1]})\nexcept Exception as error:\n    raise InvalidRequest(error)'
    )
    handler(folder / "passes_on/model.py", passes_on, signature="inputs, models")
    handler(graph(folder / "graph", "A:x", "B:y", python_node("step", "A:x", "B:y")) / "step.py", RAISES)
    handler(folder / "shadowed/1/model.py", ANSWERS)
    handler(folder / "shadowed/2/model.py", f'raise ValueError("{SECRET} in the shadow")')
    (folder / "shadowed/1/requirements.txt").write_text("a-package-that-is-absent")
    port = ("FP32", (None, 4))
    models.save_onnx(folder / "adds/model.onnx", [("Add", "x x", NODE)], {"x": port}, {NODE: port})
    served = {each.name: {"base_path": each} for each in folder.iterdir()}
    served["shadowed"] |= {"routing": {"shadow": 2}, "python": sys.executable}
    # A model may be called as a key of the status is.
    served |= {"name": {"base_path": folder / "absent.onnx"}, "unmounted": {"base_path": "/confidential/m"}}
    return write_config(folder / "config.json", served)


@pytest.fixture(
    scope="module",
    params=[["--workers=1", "--grpc_transport=grpcio"], ["--workers=2", "--grpc_transport=h2"]],
    ids=" ".join,
)
def server(request, config, folder):
    flags = ["--allow_model_control", "--cache_dir", folder.parent / "cache", "--file_system_poll_wait_seconds=0"]
    with Server("--config_path", config, *flags, *request.param, env={"API_KEY": KEY}) as running:
        yield running


def assert_discreet(told, folder):
    for private in (SECRET, "confidential", str(folder.parent), sys.prefix):
        assert private not in str(told)


@pytest.mark.parametrize("name", ["raises", "opens", "graph", "passes_on"])
def test_a_handlers_exception_is_told_only_by_its_type(server, folder, name):
    for call in (flat_json, grpc_raw, tfs_columns, tfs_content):
        text = refusal(call, server, name, ZEROS).text
        assert "Error (see the server's log)" in text
        assert text.endswith("; node: step") == (name == "graph")
        assert_discreet(text, folder)
    assert (f"{folder}/opens/absent" if name == "opens" else f"» and «{SECRET}") in server.log


def test_so_is_one_in_the_middle_of_a_stream(server, folder):
    with event_stream(server, "yields", ZEROS) as (_, events):
        _, over_rest = events
    _, over_grpc = server.stub.ModelStreamInfer(iter([grpc_request("yields", ZEROS)]))
    with pytest.raises(grpc.RpcError) as ended:
        list(
            server.stub.ModelStreamInfer(
                iter([grpc_request("yields", ZEROS)]), metadata=[("triton_grpc_error", "true")]
            )
        )
    for text in (over_rest[1]["error"], over_grpc.error_message, ended.value.details()):
        assert text == "Python code failed - KeyError (see the server's log)"


def test_no_route_tells_a_path_or_why_a_handler_did_not_start(server, folder, config):
    flat_json(server, "shadowed", ZEROS)
    assert "ValueError" in wait_until(lambda: server.runtime("shadowed")["shadow"]["last_failure"])
    routes = server.get("/openapi.json")["paths"] | {"/console-api/overview": ["get"]}
    names = [entry["config"]["name"] for entry in json.loads(config.read_text())["model_config_list"]]
    calls = {
        (method, path.format(name=name, version=1))
        for path, methods in routes.items()
        for method in methods
        for name in names
        if not path.endswith("/unload")
    }
    for method, path in calls:
        assert_discreet((path, server.http.request(method, path).text), folder)
    assert_discreet(server.stub.RepositoryIndex(kserve.RepositoryIndexRequest()), folder)
    describe = server.channel.unary_unary("/corkage.v1.Introspection/ModelRuntime")
    for name in ("adds", "shadowed"):
        assert_discreet(describe(introspection.ModelRuntimeRequest(name=name).SerializeToString()), folder)
        assert_discreet(server.stub.ModelConfig(kserve.ModelConfigRequest(name=name)), folder)
    for name in ("name", "unstarted"):
        with pytest.raises(grpc.RpcError) as refused:
            server.stub.RepositoryModelLoad(kserve.RepositoryModelLoadRequest(model_name=name))
        assert_discreet(refused.value.details(), folder)
        embedding = server.http.post(
            "/v1/embeddings", json={"model": name, "input": "a"}, headers={"authorization": f"Bearer {KEY}"}
        )
        assert_discreet(embedding.json()["error"]["message"], folder)
    assert ".../absent.onnx does not exist" in server.reload().json()["error"]
    assert server.failure("unstarted") == "model.py: OSError (see the server's log)"
    for whole in (f"{folder}/absent.onnx", "/confidential/m", f"{SECRET} at the start", f"{SECRET} in the shadow"):
        assert whole in server.log


def test_nor_does_a_config_that_cannot_be_read(server, folder, config):
    moved = config.rename(config.with_name("moved"))
    try:
        told = [server.reload().json()["error"], server.get("/console-api/overview")["read_error"]]
    finally:
        moved.rename(config)
    assert all(".../config.json" in text for text in told)
    assert_discreet(told, folder)
    assert str(config) in server.log


def test_routes_and_the_words_of_callers_and_of_models_stay_whole(server):
    assert refusal(flat_json, server, "refuses", ZEROS).text == "«Note: send /etc/motd»"
    assert "'/srv/models/m'" in refusal(flat_json, server, "/srv/models/m", ZEROS).text
    assert "'/srv/absent'; /openapi.json" in server.http.get("/srv/absent").text
    asked = {"json": {"model": "raises", "input": "a"}, "headers": {"authorization": f"Bearer {KEY}"}}
    assert "at /v2/models." in server.http.post("/v1/embeddings", **asked).text
    assert server.runtime("adds")["outputs"][0]["name"] == NODE


def test_the_owner_and_whoever_has_the_key_are_told_everything(tmp_path):
    unstarted = handler(tmp_path / "unstarted.py", ANSWERS, CANNOT_START)
    served = {"raises": handler(tmp_path / "raises.py", RAISES), "unstarted": unstarted, "absent": tmp_path / "absent"}
    config = write_config(tmp_path / "config.json", {name: {"base_path": path} for name, path in served.items()})
    with Server("--config_path", config, env={"CORKAGE_API_KEY": KEY}) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        assert SECRET in refusal(flat_json, server, "raises", ZEROS).text
        assert server.failure("unstarted") == f"unstarted.py: OSError: {SECRET} at the start"
        assert str(served["absent"]) in server.failure("absent")
    checked = run_corkage("check", "--config_path", config).stdout
    assert f"OSError: {SECRET} at the start" in checked
    assert str(served["absent"]) in checked
    with pytest.raises(corkage.LoadError, match=f"{SECRET} at the start"):
        corkage.Server(model_name="m", model_path=unstarted).start()
