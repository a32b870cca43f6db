"""Messages of plain values and tensors between the server and a child process. The two sides take turns."""

import marshal
import os
import socket
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from corkage.runtime import segments
from corkage.tensors.sizes import ALIGNMENT, padding
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES

_LENGTH = struct.Struct("=Q")
# If a message's tensors total less than this, they go through the socket instead of shared memory.
_SHARED_FROM_BYTES = 2**15
_READ_BYTES = 2**16


class Message(NamedTuple):
    """A value that `marshal` can encode, and the tensors that travel with it."""

    content: Any
    # The tensors must be aligned and in row-major order.
    tensors: Sequence[Tensor] = ()


class Origin(NamedTuple):
    """Which call a message belongs to, and which process wrote it."""

    call: int
    process: int


class Channel:
    """One end of the socket between the server and a child. It frames messages and shares large tensors' memory."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._own, self._borrowed = segments.OwnSegments(), segments.BorrowedSegments()
        self._unread = bytearray()
        self._descriptor: int | None = None

    def start_sending(self, call: int, message: Message) -> memoryview:
        """Sends what the socket takes at once, and returns the rest."""
        contents = [tensor.row_major_bytes() for tensor in message.tensors]
        # Each place is a tensor's bytes or, with shared memory, its span in the segment.
        places: list[Any] = contents
        segment_id = descriptor = None
        if sum(map(len, contents)) >= _SHARED_FROM_BYTES and self._own.can_lend:
            places, segment_id, descriptor = self._share(contents)
        signatures = [(tensor.name, tensor.datatype, tensor.shape) for tensor in message.tensors]
        released = self._borrowed.released
        news = [released.popleft() for _ in range(len(released))], self._own.dropped
        body = marshal.dumps(((call, os.getpid()), message.content, signatures, places, segment_id, news))
        self._own.dropped = []
        frame = _LENGTH.pack(len(body)) + body
        if descriptor is None:
            return memoryview(frame)[self.connection.send(frame) :]
        try:
            return memoryview(frame)[socket.send_fds(self.connection, [frame], [descriptor]) :]
        finally:
            os.close(descriptor)

    def _share(self, contents: list[memoryview]) -> tuple[list[tuple[int, int]], int, int | None]:
        spans, end = [], 0
        for content in contents:
            begin = end + padding(end, ALIGNMENT)
            spans.append((begin, end := begin + len(content)))
        segment = self._own.lend(end)
        memory = np.frombuffer(segment.memory, np.uint8)
        for content, (begin, end) in zip(contents, spans, strict=True):
            # NumPy lets other threads run while it copies.
            memory[begin:end] = content
        return spans, segment.id, segment.descriptor

    def receive_some(self) -> tuple[Origin, Message] | None:
        """Reads once, and gives the message if that completes it. Raises EOFError when the other side has gone."""
        data, descriptors, _, _ = socket.recv_fds(self.connection, _READ_BYTES, 1)
        if not data:
            raise EOFError
        if descriptors:
            self._descriptor = descriptors[0]
        unread = self._unread
        unread += data
        if len(unread) < _LENGTH.size or len(unread) < _LENGTH.size + _LENGTH.unpack_from(unread)[0]:
            return None
        self._unread = bytearray()
        if len(unread) > _LENGTH.size + _LENGTH.unpack_from(unread)[0]:
            raise ValueError("a second message came before the first was answered")
        origin, content, signatures, places, segment_id, news = marshal.loads(memoryview(unread)[_LENGTH.size :])
        released, dropped = news
        for each in released:
            self._own.take_back(each)
        for each in dropped:
            self._borrowed.drop(each)
        if segment_id is not None:
            shared, self._descriptor = self._borrowed.view(segment_id, self._descriptor), None
            places = [shared[begin:end] for begin, end in places]
        tensors = [_tensor(place, *signature) for signature, place in zip(signatures, places, strict=True)]
        return Origin(*origin), Message(content, tensors)


def _tensor(memory: Any, name: str, datatype: str, shape: tuple[int, ...]) -> Tensor:
    dtype = NUMPY_TYPES.get(datatype)
    array = np.frombuffer(memory, np.uint8) if dtype is None else np.ndarray(shape, dtype, memory)
    return Tensor.wrap(name, datatype, array, shape)
