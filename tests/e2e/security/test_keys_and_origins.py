import os

import grpc
import numpy as np
import pytest

import corkage_client as sdk
from corkage_client.wire import inference, introspection
from harness.server import ROOT, Server, free_ports, run_corkage

KEY, PAGE = "open-sesame", "https://app.example"
IRIS = ["--config_path", ROOT / "config.json"]
BEARER = {"authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (key_file := tmp_path_factory.mktemp("key") / "key").write_text(f"{KEY} \n\n", "utf-8-sig", newline="\r\n")
    flags = ["--api_key_file", key_file, "--allow_model_control", "--allowed_origins", f"http://other.example, {PAGE}/"]
    with Server(*IRIS, *flags, "--log_level", "TRACE", env={"CORKAGE_API_KEY": "the-file-wins"}) as running:
        yield running
        assert KEY not in running.log


def test_every_rest_route_but_the_probes_and_the_console_needs_the_key(server):
    paths = server.http.get("/openapi.json", headers=BEARER).json()["paths"]
    paths |= {"/openapi.json": ["get"], "/console-api/overview": ["get"]}
    calls = [(method, path.format(name="iris", version=1)) for path, methods in paths.items() for method in methods]
    assert {path for method, path in calls if server.http.request(method, path).status_code != 401} == {
        *("/v2/health/live", "/v2/health/ready")
    }
    assert [server.http.get(path).status_code for path in ("/", "/console/main.js", "/console/..%2Fv2")] == [
        200,
        200,
        404,
    ]
    for wrong in (KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer", "Bearer the-file-wins"):
        assert server.http.get("/v2", headers={"authorization": wrong}).status_code == 401


def test_every_grpc_method_but_the_probes_needs_the_key(server):
    services = [
        service for module in (inference, introspection) for service in module.DESCRIPTOR.services_by_name.values()
    ]
    paths = [f"/{service.full_name}/{method.name}" for service in services for method in service.methods]
    paths += ["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"]
    paths += [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]

    def is_open(path):
        try:
            replies = server.channel.unary_stream(path)(b"")
            # grpcio sends an empty message before a unary call's error, so all but the endless one are read out.
            return next(replies) is not None if path.endswith("Watch") else bool(list(replies))
        except grpc.RpcError as error:
            return error.code() != grpc.StatusCode.UNAUTHENTICATED

    assert {path.rpartition("/")[2] for path in paths if is_open(path)} == {
        "ServerLive",
        "ServerReady",
        "Check",
        "Watch",
    }


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_the_client_and_the_commands_bring_the_key(server, scheme):
    url = f"{scheme}://{server.rest_address if scheme == 'http' else server.grpc_address}"
    with sdk.Client(url, api_key=KEY) as client:
        for outputs in (client.infer("iris", np.ones((1, 4), "f")), *client.stream("iris", np.ones((1, 4), "f"))):
            assert "species" in outputs
    with sdk.Client(url, api_key="wrong") as client, pytest.raises(sdk.Forbidden, match="missing or wrong"):
        client.status()
    assert run_corkage("status", url, env=os.environ | {"CORKAGE_API_KEY": KEY}).returncode == 0


def test_an_allowed_page_may_infer_but_no_page_may_change_what_is_served(server):
    def preflight(origin):
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
        return server.http.options("/v2/models/iris/infer", headers=asking | {"origin": origin}).headers

    assert (preflight(PAGE)["access-control-allow-origin"], preflight(PAGE)["access-control-allow-headers"]) == (
        PAGE,
        "authorization",
    )
    for origin in ("https://one.example", "https://two.example"):
        assert "access-control-allow-origin" not in preflight(origin)
    assert server.log.count("--allowed_origins") == 1
    assert server.http.get("/v2", headers={"origin": PAGE}).headers["access-control-allow-origin"] == PAGE
    for path in ("/v1/config/reload", "/v2/repository/models/iris/load", "/v2/repository/models/iris/unload"):
        assert server.http.post(path, headers=BEARER | {"origin": PAGE}).status_code == 403
    assert server.http.get("/v2/models/iris/ready", headers=BEARER).status_code == 200


def test_by_default_there_is_no_cors_and_ovmss_variable_only_warns():
    with Server(*IRIS, env={"API_KEY": KEY}) as server:
        reply = server.http.get("/v2", headers={"origin": PAGE})
        assert reply.status_code == 200
        assert "access-control-allow-origin" not in reply.headers
        assert server.http.options("/v2/models/iris/infer", headers={"origin": PAGE}).status_code == 405
        assert "API_KEY guards only the OpenAI-style routes" in server.log
        assert "--allowed_origins" in server.log


def test_an_empty_key_never_leaves_the_server_open():
    flags = ["--rest_port", *free_ports(1), "--rest_bind_address", "127.0.0.1"]
    result = run_corkage(*IRIS, *flags, env=os.environ | {"CORKAGE_API_KEY": " "})
    assert result.returncode == 1, result.stderr
    assert "not empty" in result.stderr


def test_a_second_key_in_the_file_is_not_dropped_in_silence(tmp_path):
    (key_file := tmp_path / "key").write_text(f"{KEY}\nanother-key\n")
    flags = ["--rest_port", *free_ports(1), "--rest_bind_address", "127.0.0.1"]
    result = run_corkage(*IRIS, *flags, "--api_key_file", key_file)
    assert (result.returncode, "must be one line" in result.stderr) == (1, True)
