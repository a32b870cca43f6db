"""KServe's repository API, as tritonclient calls it."""

import shutil

import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from harness import models
from harness.server import Server, wait_until, write_config
from harness.traffic import amount


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("control")
    for value, path in enumerate(
        ["listed.onnx", "sibling/1/m.onnx", "repository/spare/1/m.onnx", "repository/org/m/m.onnx"]
    ):
        models.adder(folder / path, value)
    (folder / "repository/broken.onnx").write_text("no model")
    write_config(folder / "config.json", {"listed": {"base_path": "listed.onnx"}})
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--config_path", folder / "config.json", "--model_repository_path", folder / "repository"]
    with Server(*flags, "--allow_model_control") as running:
        yield running


def connect(server, protocol):
    if protocol == "http":
        return tritonclient.http.InferenceServerClient(server.rest_address)
    return tritonclient.grpc.InferenceServerClient(server.grpc_address)


@pytest.fixture(params=["http", "grpc"])
def client(request, server):
    with connect(server, request.param) as connected:
        yield connected


def index(client):
    if isinstance(client, tritonclient.http.InferenceServerClient):
        rows = client.get_model_repository_index()
    else:
        rows = client.get_model_repository_index(as_json=True)["models"]
    return {row["name"]: (row.get("state"), row.get("reason", "")) for row in rows}


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as raised:
        call(*arguments, **options)
    return raised.value.status().removeprefix("StatusCode."), raised.value.message()


def test_what_was_never_loaded_has_only_a_name(server):
    assert {"name": "spare"} in server.http.post("/v2/repository/index").json()
    ready = server.http.post("/v2/repository/index", json={"ready": True}).json()
    assert ready == [{"name": "listed", "version": "1", "state": "READY", "reason": ""}]
    assert server.http.post("/v2/repository/index", content=b"{").status_code == 400


@pytest.mark.parametrize(("name", "value"), [("spare", 2), ("org/m", 3), ("listed", 0)])
def test_load_and_unload(server, client, name, value):
    client.load_model(name)
    assert (amount(server, name), index(client)[name]) == (value, ("READY", ""))
    client.unload_model(name, unload_dependents=True)
    assert server.reload().status_code == 200
    assert (server.states(name), index(client)[name]) == ({1: "END"}, ("UNAVAILABLE", "unloaded"))
    client.load_model(name)
    assert client.is_model_ready(name)


def test_a_failed_load_says_why(client):
    status, message = refusal(client.load_model, "broken")
    assert status in ("400", "INVALID_ARGUMENT")
    assert "not an ONNX model" in message
    assert index(client)["broken"][0] == "UNAVAILABLE"
    client.unload_model("broken")


def test_names_outside_the_repository_are_refused_alike(server, folder):
    names = ["../sibling", "../absent", "%2E%2E%2Fsibling", "", str(folder / "sibling"), "spare/../../sibling"]
    with connect(server, "grpc") as client:
        answers = {refusal(call, name) for name in names for call in (client.load_model, client.unload_model)}
    ((status, message),) = answers
    assert status == "NOT_FOUND"
    for name in ("..%2Fsibling", "%2E%2E%2Fabsent", "%252E%252E%252Fsibling", ""):
        reply = server.http.post(f"/v2/repository/models/{name}/load")
        assert (reply.status_code, reply.json()["error"]) == (404, message)


def test_configs_and_files_in_the_call_are_refused_by_name(client):
    assert "'config'" in refusal(client.load_model, "spare", config="{}")[1]
    assert "'file:1/model.onnx'" in refusal(client.load_model, "spare", files={"file:1/model.onnx": b"x"})[1]


def test_a_repository_alone_serves_all_it_holds_and_control_stays_off(folder, tmp_path):
    repository = shutil.copytree(folder / "repository", tmp_path / "repository")
    environment = {"OVMS_MODEL_REPOSITORY_PATH": str(repository)}
    with Server("--file_system_poll_wait_seconds", 0.05, env=environment) as server:
        assert list(server.get("/v1/config")) == ["broken", "org/m", "spare"]
        for protocol, expected in (("http", "403"), ("grpc", "PERMISSION_DENIED")):
            with connect(server, protocol) as client:
                assert index(client)["org/m"] == ("READY", "")
                for call in (client.load_model, client.unload_model):
                    status, message = refusal(call, "spare")
                    assert status == expected
                    assert "--allow_model_control" in message
        models.adder(repository / "new/1/m.onnx", 7)
        shutil.rmtree(repository / "spare")
        wait_until(lambda: (server.states("new"), server.states("spare")) == ({1: "AVAILABLE"}, {1: "END"}))
        assert amount(server, "new") == 7
