"""Small files that take long to decode harm no other client."""

import socket
from contextlib import ExitStack
from functools import cache

import numpy as np
import psutil
import pytest

from harness.generative import bystanders, language, refusal, reply, serving, tiny
from harness.recordings import RECORDING, wav
from harness.server import wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {"whisper": {"base_path": tiny("whisper")}, "talker": language()}
    with serving(tmp_path_factory.mktemp("costly"), models) as started:
        yield started


@cache
def hours_of_silence(*, tells_length):
    """Two hours in eight channels at 192 kHz. A FLAC file's frames are each complete, and so can be repeated."""
    whole = wav(np.zeros((4096 * 100, 8), np.int16), 192_000, format="FLAC")
    first = whole.index(b"\xff\xf8", 42)
    count = (4096 * 100 * 3375 if tells_length else 0).to_bytes(4)
    return whole[:22] + count + whole[26:first] + whole[first:] * 3375


def form(server, file):
    return server.http.build_request(
        "POST", "/v1/audio/transcriptions", data={"model": "whisper"}, files={"file": file}
    )


def send_without_reading(server, request):
    connection = socket.create_connection(("127.0.0.1", server.rest_port))
    headers = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    connection.sendall(f"POST {request.url.path} HTTP/1.1\r\n{headers}\r\n".encode() + request.read())
    return connection


def test_a_header_that_tells_too_great_a_length_is_enough_to_refuse(server):
    response = server.http.send(form(server, hours_of_silence(tells_length=True)))
    assert "at most 1800 s; Actual: 7200 s" in refusal(response, 413)["message"]


def test_others_are_answered_during_long_decodings_which_end_with_their_clients(server):
    count, process = 8, psutil.Process(server.process.pid)
    with bystanders(server, "talker"), ExitStack() as clients:
        for _ in range(count):
            request = form(server, hours_of_silence(tells_length=False))
            clients.enter_context(send_without_reading(server, request))
        wait_until(lambda: server.metric("ovms_current_requests", name="whisper") == count, "the decodings to begin")
        # A body of this size is parsed on the threads that all models share.
        assert reply(server, "talker", user="x" * 350_000, max_tokens=1)["choices"]
        assert server.http.send(form(server, RECORDING)).json()["text"]
        assert server.metric("ovms_current_requests", name="whisper") == count
    wait_until(lambda: server.metric("corkage_bytes_in_flight") == 0, "the memory to be given back")
    wait_until(lambda: process.cpu_percent(0.2) < 10, "the decodings to stop", 20)
