"""Timeouts, retries, TLS and keys."""

import asyncio
import ssl
import threading
import uuid
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from ipaddress import ip_address

import numpy as np
import pytest
from anyio.from_thread import start_blocking_portal
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

import corkage_client as sdk
from harness.buckets import Relay
from harness.calls import grpc_request
from harness.server import free_ports, wait_until

ROW = {"x": np.float32([[1, 2, 3, 4]])}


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
        with pytest.raises(sdk.Unavailable, match="Exceeds maximum queue size"):
            client.infer("held", ROW, parameters=hold)
        assert failures() == before + 5
    (folder / f"held/{hold['name']}-go").touch()
    assert all(call.exception() for call in calls)


def test_an_inference_that_may_have_run_is_not_sent_again_but_a_question_is(kind, scheme, relay):
    with kind(f"{scheme}://{relay.address}", retries=50) as client:
        client.infer("a/dd", ROW)
        relay.is_cut = True
        with pytest.raises(sdk.Unavailable):
            client.infer("a/dd", ROW)
        assert relay.dropped <= 2

        def mend_after_more_failures():
            wait_until(lambda: relay.dropped > 3)
            relay.is_cut = False

        threading.Thread(target=mend_after_more_failures).start()
        assert client.model_metadata("a/dd").name == "a/dd"


def test_no_server_and_the_wrong_port(server, kind, scheme):
    with kind(f"{scheme}://127.0.0.1:{free_ports(1)[0]}", retries=1) as client:
        assert not client.is_live()
        with pytest.raises(sdk.ConnectionFailed, match=r"Cannot connect to .*127\.0\.0\.1"):
            client.infer("a/dd", ROW)
    other = server.grpc_address if scheme == "http" else server.rest_address
    with kind(f"{scheme}://{other}", retries=0) as client, pytest.raises(sdk.Error, match=r"use (grpc|http)://"):
        client.server_metadata()


def test_the_key_is_sent_as_a_bearer_token(kind, scheme, relay):
    with kind(f"{scheme}://{relay.address}", api_key="open-sesame") as client:
        assert client.is_live()
    assert b"Bearer open-sesame" in relay.sent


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
def certificate(tmp_path_factory):
    """Self-signed, so it is its own authority. It serves for the server and for the client."""
    folder = tmp_path_factory.mktemp("tls")
    files = {"cert_file": folder / "cert.pem", "key_file": folder / "key.pem"}
    key = rsa.generate_private_key(65537, 2048)
    name, now = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "test")]), datetime.now(UTC)
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - timedelta(1), now + timedelta(1))
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    files["cert_file"].write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    plain = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    files["key_file"].write_bytes(key.private_bytes(*plain))
    return files


@pytest.fixture
def tls_address(certificate, address, scheme):
    """A proxy that ends mutual TLS in front of the server."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate["cert_file"])
    context.load_cert_chain(*certificate.values())
    context.verify_mode = ssl.CERT_REQUIRED
    context.set_alpn_protocols(["h2" if scheme == "grpc" else "http/1.1"])

    async def pump(reader, writer):
        with suppress(OSError), closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    async def pass_on(reader, writer):
        upstream = await asyncio.open_connection(*address.split(":"))
        await asyncio.gather(pump(reader, upstream[1]), pump(upstream[0], writer))

    with start_blocking_portal() as portal:
        proxy = portal.call(partial(asyncio.start_server, pass_on, "127.0.0.1", 0, ssl=context))
        yield f"127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        portal.call(proxy.close)


def test_mutual_tls(kind, scheme, tls_address, certificate):
    url, authority = f"{scheme}s://{tls_address}", {"ca_file": certificate["cert_file"]}
    x = np.random.default_rng(0).random(2**17)
    with kind(url, **authority, **certificate) as client:
        for _ in range(2):
            assert np.array_equal(client.infer("echo", {"x": x})["x"], x)
    for incomplete in (authority, certificate):
        with kind(url, retries=0, **incomplete) as client, pytest.raises(sdk.Unavailable):
            client.server_metadata()
