"""Closed-loop gRPC load with requests that differ, where every reply is kept and checked afterwards.

h2load can do neither. This speaks just enough HTTP/2 to leave the cores to the server, which grpcio's client does not.
"""

import asyncio
import struct
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
from hpack import Encoder
from tritonclient.grpc import service_pb2

from harness.calls import grpc_request
from load import checked_round, run
from workloads import INFER

DATA, HEADERS, RESET, SETTINGS, PING, GO_AWAY, WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
END_STREAM, ACKNOWLEDGED, END_HEADERS = 1, 1, 4
INITIAL_WINDOW_SIZE, MAX_FRAME_SIZE = 4, 5
HUGE_WINDOW = 2**30
CALL = {":method": "POST", ":scheme": "http", ":path": INFER, ":authority": "localhost"}
CALL_HEADERS = Encoder().encode(
    [(*field, True) for field in (CALL | {"content-type": "application/grpc", "te": "trailers"}).items()], huffman=False
)


class Request(NamedTuple):
    body: bytes
    # It takes the reply's first output, and raises if that is wrong.
    check: object


class Round(NamedTuple):
    rate: float
    milliseconds: list[float]


def request(name, inputs, check):
    return Request(grpc_request(name, inputs).SerializeToString(), check)


def frame(kind, flags, stream, payload=b""):
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream) + payload


class Caller(asyncio.Protocol):
    """One connection, with one call at a time."""

    def connection_made(self, transport):
        self.transport, self.received, self.stream = transport, bytearray(), -1
        self.connection_window = self.initial_window = self.stream_window = 65535
        self.frame_size, self.unsent, self.reply = 16384, b"", None
        settings = frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, HUGE_WINDOW))
        room = frame(WINDOW_UPDATE, 0, 0, struct.pack(">I", HUGE_WINDOW))
        transport.write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + settings + room)

    def call(self, body):
        self.stream, self.stream_window, self.pieces = self.stream + 2, self.initial_window, []
        self.unsent = memoryview(struct.pack(">BI", 0, len(body)) + body)
        self.reply = asyncio.get_running_loop().create_future()
        self.send([frame(HEADERS, END_HEADERS, self.stream, CALL_HEADERS)])
        return self.reply

    def send(self, frames):
        while (size := min(len(self.unsent), self.frame_size, self.stream_window, self.connection_window)) > 0:
            piece, self.unsent = self.unsent[:size], self.unsent[size:]
            frames.append(frame(DATA, 0 if self.unsent else END_STREAM, self.stream, piece))
            self.stream_window -= size
            self.connection_window -= size
        if frames:
            self.transport.write(b"".join(frames))

    def data_received(self, data):
        self.received += data
        answers = []
        while len(self.received) >= (end := 9 + int.from_bytes(self.received[:3])):
            answers += self.on_frame(*struct.unpack_from(">BBI", self.received, 3), self.received[9:end])
            del self.received[:end]
        self.send(answers)

    def on_frame(self, kind, flags, stream, payload):
        """Gives the frames to answer with."""
        if kind == DATA:
            self.pieces.append(payload)
        elif kind == WINDOW_UPDATE:
            self.connection_window += int.from_bytes(payload) * (stream == 0)
            self.stream_window += int.from_bytes(payload) * (stream == self.stream)
        elif kind == SETTINGS and not flags & ACKNOWLEDGED:
            settings = dict(struct.iter_unpack(">HI", payload))
            self.frame_size = settings.get(MAX_FRAME_SIZE, self.frame_size)
            growth = settings.get(INITIAL_WINDOW_SIZE, self.initial_window) - self.initial_window
            self.initial_window, self.stream_window = self.initial_window + growth, self.stream_window + growth
            return [frame(SETTINGS, ACKNOWLEDGED, 0)]
        elif kind == PING and not flags & ACKNOWLEDGED:
            return [frame(PING, ACKNOWLEDGED, 0, payload)]
        elif (kind == HEADERS and flags & END_STREAM) or kind == GO_AWAY or (kind, stream) == (RESET, self.stream):
            self.connection_lost(None)
        return []

    def connection_lost(self, _):
        # A call that failed has no message, and so fails its check.
        if self.reply and not self.reply.done():
            self.reply.set_result(self.pieces)


def _check(answer):
    request, pieces = answer
    reply = service_pb2.ModelInferResponse.FromString(b"".join(pieces)[5:])
    assert reply.outputs, "a call failed"
    request.check(np.frombuffer(reply.raw_output_contents[0], "f").reshape(reply.outputs[0].shape))


async def _calls(port, requests, callers, seconds):
    in_turn, loop = cycle(requests), asyncio.get_running_loop()

    async def ask(caller):
        request = next(in_turn)
        return request, await caller.call(request.body)

    connections = [await loop.create_connection(Caller, "127.0.0.1", port) for _ in range(callers)]
    try:
        return await checked_round([partial(ask, caller) for _, caller in connections], seconds, _check)
    finally:
        for transport, _ in connections:
            transport.close()


def grpc_round(server, requests, callers, seconds, warm_up=1):
    calls = run(_calls(server.grpc_port, requests, callers, warm_up + seconds))
    start = min(call.sent for call in calls) + warm_up
    # Replies come in batches, so a call counts for the part of it that lay within the round.
    done = sum(max(0, min(ended, start + seconds) - max(sent, start)) / (ended - sent) for _, sent, ended in calls)
    return Round(done / seconds, [call.milliseconds for call in calls if call.sent >= start])
