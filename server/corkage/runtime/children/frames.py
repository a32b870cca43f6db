"""Pickled values on a socket between two of the server's own processes, each after its length."""

import asyncio
import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("=Q")


def frame(value: object) -> bytes:
    body = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


async def read_frame(reader: asyncio.StreamReader) -> Any:
    """Raises EOFError or ConnectionError when the other side has gone."""
    (length,) = _LENGTH.unpack(await reader.readexactly(_LENGTH.size))
    return pickle.loads(await reader.readexactly(length))


def receive_frame(connection: socket.socket) -> Any:
    """Blocks, and raises EOFError or OSError. The other side must not have sent a second frame."""
    with connection.makefile("rb") as stream:
        if len(stream.read(_LENGTH.size)) < _LENGTH.size:
            raise EOFError
        try:
            return pickle.load(stream)
        except pickle.UnpicklingError:
            raise EOFError from None
