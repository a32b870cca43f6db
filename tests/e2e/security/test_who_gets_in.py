"""Where a server listens, and which names and web pages it answers."""

import socket
import ssl
import subprocess
from contextlib import closing
from http.client import HTTPConnection, HTTPException

import grpc
import httpx
import pytest

from corkage.config.server_settings import ServerSettings
from corkage_client.wire import inference
from harness.certificates import make_certificate
from harness.server import CORKAGE, ROOT, Server, free_ports, wait_until

IRIS = ["--config_path", ROOT / "config.json"]
INFER, FLOWER = "/v2/models/iris/infer", {"measurements": [5.1, 3.5, 1.4, 0.2]}
READS = ["/", "/console/main.js", "/console-api/overview", "/v1/config", "/v2/models/iris/runtime", "/v2/devices"]
PAGE = "https://app.example"


@pytest.fixture(
    scope="module",
    params=[["--workers=1", "--grpc_transport=grpcio"], ["--workers=2", "--grpc_transport=h2"]],
    ids=" ".join,
)
def server(request):
    flags = [*IRIS, *request.param, "--allowed_hosts", "Proxy.example", "--probe_port", *free_ports(1)]
    with Server(*flags, binds_itself=True) as running:
        running.probe_port = flags[-1]
        yield running


@pytest.fixture(scope="module")
def by_default():
    with Server(*IRIS, binds_itself=True, env={"API_KEY": "guards-only-some-routes"}) as running:
        yield running


def statuses(server, **headers):
    """These are routes of each kind."""
    posts = [server.http.post(path, json=FLOWER, headers=headers) for path in (INFER, f"{INFER}?top_k=1")]
    return {reply.status_code for reply in [*posts, *(server.http.get(path, headers=headers) for path in READS)]}


def test_a_keyless_server_listens_only_on_loopback_and_says_how_to_open_it(by_default):
    # With workers, the probe can answer before this line is written.
    wait_until(lambda: "Ready with" in by_default.log)
    ready = next(line for line in by_default.log.splitlines() if "Ready with" in line)
    assert {url.partition("//")[2].rpartition(":")[0] for url in ready.split() if "//" in url} == {"127.0.0.1", "[::1]"}
    # A server on every interface would hold this port at each of the machine's addresses.
    for port in (by_default.rest_port, by_default.grpc_port):
        socket.create_server(("127.0.0.2", port)).close()
    assert "Listening only on loopback for REST and gRPC" in by_default.log
    assert "CORKAGE_BIND_ADDRESS=0.0.0.0" in by_default.log


def test_localhost_works_in_both_families(server):
    for port in (server.rest_port, server.probe_port):
        assert httpx.get(f"http://[::1]:{port}/v2/health/ready", trust_env=False).status_code == 200
    with grpc.insecure_channel(f"[::1]:{server.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:
        assert inference.ServerLiveResponse.FromString(
            channel.unary_unary("/inference.GRPCInferenceService/ServerLive")(b"")
        ).live


def test_it_starts_on_a_machine_whose_loopback_has_no_ipv6():
    script = 'ip link set lo up && ip address del ::1/128 dev lo && exec "$@"'
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", script, "sh"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs a network namespace of its own")
    with subprocess.Popen([*isolated, *CORKAGE, *IRIS], stderr=subprocess.PIPE, text=True) as process:
        ready = next((line for line in process.stderr if "Ready with" in line), "")
        process.terminate()
    assert ready.endswith("at http://127.0.0.1:8000 and grpc://127.0.0.1:9000\n")


@pytest.mark.parametrize(
    ("given", "variables", "expected"),
    [
        ({"api_key_file": __file__}, {}, ["0.0.0.0"] * 2),
        ({}, {"CORKAGE_API_KEY": "key"}, ["0.0.0.0"] * 2),
        (dict.fromkeys(["tls_cert", "tls_key", "tls_client_ca"], __file__), {}, ["0.0.0.0"] * 2),
        (dict.fromkeys(["tls_cert", "tls_key"], __file__), {}, ["127.0.0.1,::1"] * 2),
        ({}, {"CORKAGE_BIND_ADDRESS": "0.0.0.0, ::"}, ["0.0.0.0,::"] * 2),
        ({"rest_bind_address": "::"}, {"CORKAGE_BIND_ADDRESS": "::1", "CORKAGE_API_KEY": "key"}, ["::", "::1"]),
    ],
)
def test_a_key_or_the_owners_word_opens_every_interface(monkeypatch, given, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    settings = ServerSettings(**given)
    assert [",".join(settings.rest_bind_address), ",".join(settings.grpc_bind_address)] == expected


def test_a_page_that_points_its_own_name_at_the_server_gets_nothing(by_default):
    host = f"rebound.example:{by_default.rest_port}"
    assert statuses(by_default, host=host) == statuses(by_default, host=host, origin=f"http://{host}") == {403}
    refusal = by_default.http.get("/v2", headers={"host": host})
    assert refusal.headers["corkage-error-code"] == "forbidden"
    assert "--allowed_hosts" in refusal.text


def test_it_answers_to_its_own_names_and_to_those_that_are_allowed(server):
    for host in ("localhost", "LOCALHOST.:8000", "127.0.0.1:1", "[::1]:8000", "0.0.0.0:8000", "proxy.example:443"):
        assert statuses(server, host=host) == {200}, host
    for host in ("localhost.rebound.example", "127.0.0.1.rebound.example", "a.proxy.example", "192.0.2.1"):
        assert statuses(server, host=host) == {403}, host
    probe = f"http://127.0.0.1:{server.probe_port}/v2/health/live"
    assert httpx.get(probe, headers={"host": "rebound.example"}, trust_env=False).status_code == 403


def test_only_the_servers_own_page_may_send_it_a_request(server):
    def status(**headers):
        return server.http.post(INFER, json=FLOWER, headers=headers).status_code

    before = server.get("/v2/models/iris/stats")
    for origin in (PAGE, "null", "http://127.0.0.1:1"):
        assert status(origin=origin) == status(origin=origin, **{"sec-fetch-site": "cross-site"}) == 403
    assert server.get("/v2/models/iris/stats") == before
    assert status(origin=f"http://{server.rest_address}") == 200
    assert status(origin="https://proxy.example", **{"sec-fetch-site": "same-origin"}) == 200


def test_the_grpc_port_speaks_nothing_that_a_browser_does_without_tls(server):
    with (
        closing(HTTPConnection(server.grpc_address, timeout=60)) as connection,
        pytest.raises((HTTPException, ConnectionError)),
    ):
        connection.request("POST", "/inference.GRPCInferenceService/ServerLive", bytes(5))
        connection.getresponse()


@pytest.mark.parametrize("transport", ["grpcio", "h2"])
def test_a_page_cannot_borrow_its_visitors_certificate(tmp_path, transport):
    certificate, key = make_certificate(tmp_path)
    context = ssl.create_default_context(cafile=certificate)
    context.load_cert_chain(certificate, key)
    flags = [f"--tls_cert={certificate}", f"--tls_key={key}", f"--tls_client_ca={certificate}"]
    credentials = grpc.ssl_channel_credentials(certificate.read_bytes(), key.read_bytes(), certificate.read_bytes())
    with (
        Server(*IRIS, *flags, f"--grpc_transport={transport}", "--allowed_origins", PAGE, tls=context) as server,
        grpc.secure_channel(server.grpc_address, credentials) as channel,
    ):
        call = channel.unary_unary("/inference.GRPCInferenceService/ServerMetadata")
        assert call(b"", metadata=[("origin", PAGE)])
        with pytest.raises(grpc.RpcError, match="PERMISSION_DENIED"):
            call(b"", metadata=[("origin", "https://other.example")])
        assert statuses(server, origin=PAGE, host="any.example") == {200}
        assert server.http.post(INFER, json=FLOWER, headers={"origin": "https://other.example"}).status_code == 403
