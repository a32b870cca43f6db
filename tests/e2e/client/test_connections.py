"""Timeouts, retries, which calls share a connection, and TLS."""

import asyncio
import ssl
import threading
import uuid
from contextlib import closing
from itertools import islice

import numpy as np
import pytest

import corkage_client as sdk
from harness.buckets import Relay
from harness.calls import grpc_request
from harness.certificates import make_certificate
from harness.handlers import handler
from harness.server import ROOT, Server, free_ports, run_corkage, wait_until, write_config

ROW = {"x": np.float32([[1, 2, 3, 4]])}
HTTP2_PREFACE = b"PRI * HTTP/2.0"


@pytest.fixture
def relay(address):
    with closing(Relay(int(address.rpartition(":")[2]))) as made:
        yield made


def test_a_timeout_ends_the_call_and_a_full_queue_is_tried_again(server, folder, kind, scheme, address):
    hold = {"name": uuid.uuid4().hex}

    def failures():
        return server.get("/v2/models/held/stats")["model_stats"][0]["inference_stats"]["fail"]["count"]

    with kind(f"{scheme}://{address}", retries=2) as client:
        before = failures()
        with pytest.raises(sdk.Timeout):
            client.infer("held", ROW, parameters=hold, timeout=1)
        assert client.is_live()
        wait_until(lambda: failures() == before + 1)
        # One waits behind the call that is still held, and the other is refused.
        calls = [server.stub.ModelInfer.future(grpc_request("held", ROW, parameters=hold)) for _ in range(2)]
        wait_until(lambda: failures() == before + 2)
        with pytest.raises(sdk.Unavailable, match="Exceeds maximum queue size") as refusal:
            client.infer("held", ROW, parameters=hold)
        assert refusal.value.code == "queue_full"
        assert failures() == before + 5
    (folder / f"held/{hold['name']}-go").touch()
    assert all(call.exception() for call in calls)


def test_an_inference_that_may_have_run_is_not_sent_again_but_a_question_is(kind, scheme, relay):
    with kind(f"{scheme}://{relay.address}", retries=50) as client:
        client.infer("a/dd", ROW)
        # If one of gRPC's pings met the cut first, the call would find no connection, and be rightly sent again.
        marked = np.float32([[5.1, 6.2, 7.3, 8.4]])
        relay.cut_at = marked.tobytes()
        with pytest.raises(sdk.Unavailable):
            client.infer("a/dd", marked)
        assert relay.dropped <= 2

        def mend_after_more_failures():
            wait_until(lambda: relay.dropped > 3)
            relay.is_cut = False

        threading.Thread(target=mend_after_more_failures).start()
        assert client.model_metadata("a/dd").name == "a/dd"


class RenewingRelay(Relay):
    """Ends its first connection as a server does that renews it just as a call arrives."""

    SETTINGS = bytes.fromhex("000000 04 00 00000000")
    GOAWAY_WITH_NO_CALL_SEEN = bytes.fromhex("000008 07 00 00000000 00000000 00000000")

    def _accept(self):
        with self._listener.accept()[0] as first:
            first.sendall(self.SETTINGS)
            received = b""
            while b"ModelInfer" not in received and (data := first.recv(2**16)):
                received += data
            first.sendall(self.GOAWAY_WITH_NO_CALL_SEEN)
            super()._accept()


def test_an_inference_that_the_server_never_saw_goes_to_its_next_connection(server, kind):
    with closing(RenewingRelay(server.grpc_port)) as relay, kind(f"grpc://{relay.address}", retries=0) as client:
        assert client.infer("a/dd", ROW)["y"].tolist() == [[2, 3, 4, 5]]
        assert relay.sent.count(b"a/dd") == 1


@pytest.fixture(scope="module")
def on_h2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("h2")
    endless = "for number in range(10**9):\n    yield [Tensor('y', np.full(2**16, number))]"
    paths = {"endless": handler(folder / "e/h.py", endless), "echo": handler(folder / "echo/h.py", "return inputs")}
    config = write_config(folder / "config.json", {name: {"base_path": path} for name, path in paths.items()})
    with Server("--config_path", config, "--grpc_transport=h2") as running:
        yield running


def test_a_stream_that_waits_to_be_read_holds_up_no_other_call_or_stream(kind, on_h2):
    with kind(f"grpc://{on_h2.grpc_address}") as client:
        unread, read = (client.stream("endless", ROW, timeout=60) for _ in range(2))
        with closing(unread), closing(read):
            next(unread)
            # The two advance in turn, so by the end the unread one has filled every buffer on its way.
            echoes = [client.infer("echo", {"x": outputs["y"][:1]})["x"].item() for outputs in islice(read, 200)]
            assert echoes == list(range(200))
            assert next(unread)["y"][0] == 1


def test_streams_in_turn_share_a_connection_and_closing_the_client_ends_them(kind, on_h2):
    with closing(Relay(on_h2.grpc_port)) as relay, kind(f"grpc://{relay.address}") as client:
        for _ in range(3):
            assert len(list(client.stream("echo", ROW))) == 1
        replies = client.stream("endless", ROW)
        next(replies)
        assert relay.sent.count(HTTP2_PREFACE) == 1
        client.close()
        with pytest.raises((sdk.Error, asyncio.CancelledError)):
            list(islice(replies, 1000))


def test_a_stream_works_as_soon_as_the_server_is_back(kind, on_h2):
    with closing(Relay(on_h2.grpc_port)) as relay, kind(f"grpc://{relay.address}") as client:
        relay.is_cut = True
        with pytest.raises(sdk.Unavailable):
            list(client.stream("echo", ROW))
        relay.is_cut = False
        assert len(list(client.stream("echo", ROW))) == 1


def test_no_server_and_the_wrong_port(server, kind, scheme):
    with kind(f"{scheme}://127.0.0.1:{free_ports(1)[0]}", retries=1) as client:
        assert not client.is_live()
        with pytest.raises(sdk.ConnectionFailed, match=r"Cannot connect to .*127\.0\.0\.1"):
            client.infer("a/dd", ROW)
    other = server.grpc_address if scheme == "http" else server.rest_address
    with kind(f"{scheme}://{other}", retries=0) as client, pytest.raises(sdk.Error, match=r"use (grpc|http)://"):
        client.server_metadata()


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("localhost:9000", {}),
        ("grpc://host/path", {}),
        ("http://host", {"ca_file": "ca"}),
        ("http://h", {"api_key": "a\r\nb"}),
    ],
)
def test_mistakes_in_the_arguments(url, options):
    with pytest.raises(ValueError, match=r"expected a URL|no path|need https|line break"):
        sdk.Client(url, **options)


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server that asks for mutual TLS, its files, and a stranger's."""
    own, strangers = (make_certificate(tmp_path_factory.mktemp("tls")) for _ in range(2))
    context = ssl.create_default_context(cafile=own[0])
    context.load_cert_chain(*own)
    model = ["--model_name", "echo", "--model_path", handler(own[0].with_name("h.py"), "return inputs")]
    with Server(*model, "--tls_cert", own[0], "--tls_key", own[1], "--tls_client_ca", own[0], tls=context) as server:
        yield server, own, strangers


def test_mutual_tls(kind, scheme, guarded):
    server, own, strangers = guarded
    address = server.rest_address if scheme == "http" else server.grpc_address
    with kind(f"{scheme}s://{address}", ca_file=own[0], cert_file=own[0], key_file=own[1]) as client:
        for x in (np.zeros(1), *np.random.default_rng(0).random((2, 2**17))):
            assert np.array_equal(client.infer("echo", {"x": x})["x"], x)
        assert [list(outputs) for outputs in client.stream("echo", ROW)] == [["x"]]
    for secure, files in [
        ("s", {"ca_file": own[0]}),
        ("s", {"ca_file": own[0], "cert_file": strangers[0], "key_file": strangers[1]}),
        ("s", {"ca_file": strangers[0], "cert_file": own[0], "key_file": own[1]}),
        ("", {}),
    ]:
        with kind(f"{scheme}{secure}://{address}", retries=0, **files) as client, pytest.raises(sdk.Unavailable):
            client.server_metadata()


def test_a_key_that_does_not_match_its_certificate(guarded):
    _, own, strangers = guarded
    flags = ["--config_path", ROOT / "config.json", "--rest_bind_address", "127.0.0.1", "--rest_port", *free_ports(1)]
    result = run_corkage(*flags, "--tls_cert", own[0], "--tls_key", strangers[1])
    assert result.returncode == 1, result.stderr
    assert result.stderr.count("\n") == 1
    assert "matches the certificate" in result.stderr
    assert run_corkage(*flags, "--tls_cert", own[0]).returncode == 64
