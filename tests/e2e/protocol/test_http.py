"""HTTP/1.1 as real clients speak it."""

import json
import re
import socket
import time
import urllib.error
import urllib.request
from contextlib import suppress
from email.utils import parsedate_to_datetime

import pytest

from harness.server import wait_until

BODY = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}]}).encode()
START = b"POST /v2/models/add/infer HTTP/1.1\r\nhost: localhost\r\n"
LENGTH = b"content-length: %d\r\n" % len(BODY)
LAST = START + LENGTH + b"connection: close\r\n\r\n" + BODY


def replies(server, *pieces):
    """Every reply from its status on, until the server closes the connection."""
    received = b""
    with socket.create_connection(("127.0.0.1", server.rest_port), 30) as connection:
        with suppress(ConnectionError):
            for piece in pieces:
                connection.sendall(piece)
        with suppress(ConnectionError):
            while chunk := connection.recv(2**16):
                received += chunk
    return received.split(b"HTTP/1.1 ")[1:]


def statuses(server, *pieces):
    return [int(reply[:3]) for reply in replies(server, *pieces)]


@pytest.mark.parametrize(
    "sent",
    [
        START + LENGTH + b"connection: Upgrade, HTTP2-Settings\r\nupgrade: h2c\r\nhttp2-settings: AA\r\n\r\n" + BODY,
        START + b"content-length: %b%d\r\n\r\n%b" % (b"0" * 5000, len(BODY), BODY),
        START
        + b"transfer-encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\ncontent-encoding: gzip\r\n\r\n" % (len(BODY), BODY),
    ],
    ids=["an offer of h2c", "a padded length", "a trailer"],
)
def test_it_is_answered_and_so_is_the_next(server, sent):
    assert statuses(server, sent, sent, LAST) == [200, 200, 200]


def test_thousands_of_pipelined_requests(server):
    assert statuses(server, b"GET /v2/health/live HTTP/1.1\r\nhost: localhost\r\n\r\n" * 2000 + LAST) == [200] * 2001


def test_an_endless_head_and_a_tunnel_are_refused(server):
    assert statuses(server, START + b"x: ", *[b"a" * 2**16] * 100) == [431]
    assert statuses(server, b"CONNECT h:1 HTTP/1.1\r\n\r\n") == [400]


def test_a_refusal_reaches_a_client_that_sends_its_whole_body_first(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError, match="413"):
        opener.open(f"http://{server.rest_address}/v2/models/add/infer", bytes(40 * 2**20))


def test_a_refusal_of_a_body_that_was_only_announced_ends_the_connection(server):
    assert statuses(server, START + b"content-length: 999999999\r\nexpect: 100-continue\r\n\r\n") == [413]


@pytest.mark.parametrize("path", ["/", "/v2/health/ready", "/v2/models/add", "/v2/models/absent/ready", "/v1/config"])
def test_head_is_get_without_the_body(server, path):
    head, last = replies(server, b"HEAD %b HTTP/1.1\r\nhost: localhost\r\n\r\n" % path.encode(), LAST)
    whole = server.http.get(path)
    assert (int(head[:3]), last[:3]) == (whole.status_code, b"200")
    assert f"content-length: {len(whole.content)}\r\n".encode() in head
    assert head.partition(b"\r\n\r\n")[2] == b""


def test_a_wrong_method_is_told_the_right_ones(server):
    assert server.http.delete("/v2/health/ready").headers["allow"] == "GET, HEAD"
    assert server.http.head("/v2/models/add/infer").headers["allow"] == "POST"


def test_every_reply_has_the_current_date(server):
    def dates():
        answered = replies(
            server, START + LENGTH + b"\r\n" + BODY, b"GET /absent HTTP/1.1\r\nhost: localhost\r\n\r\n", LAST
        )
        heads = [*answered, *replies(server, b"nonsense\r\n\r\n")]
        assert [int(head[:3]) for head in heads] == [200, 404, 200, 400]
        return [parsedate_to_datetime(re.search("\r\ndate: (.*) GMT\r", head.decode())[1] + " +0000") for head in heads]

    began = time.time()
    wait_until(lambda: min(dates()).timestamp() >= int(began))
    assert max(dates()).timestamp() <= time.time()


@pytest.mark.parametrize(
    ("version", "hosts", "status"), [(b"1.1", 0, 400), (b"1.1", 2, 400), (b"1.0", 2, 400), (b"1.0", 0, 200)]
)
def test_a_request_names_one_host(server, version, hosts, status):
    sent = b"POST /v2/models/add/infer HTTP/%b\r\n%b%b\r\n%b" % (version, b"host: localhost\r\n" * hosts, LENGTH, BODY)
    assert statuses(server, sent, LAST)[0] == status


@pytest.mark.parametrize(("host", "status"), [(b"a b", 400), (b"a/b", 400), (b"[::1]:80", 200), (b"", 200)])
def test_a_host_is_a_name_and_a_port(server, host, status):
    sent = START.replace(b"host: localhost", b"host: " + host) + LENGTH + b"\r\n" + BODY
    assert statuses(server, sent, LAST) == [status, 200]


def test_a_target_may_be_a_whole_url(server):
    assert statuses(server, LAST.replace(b"POST /", b"POST http://h/")) == [200]
