"""Messages of plain values and tensors between the server and a child process."""

import marshal
import os
import socket
import struct
from collections import deque
from collections.abc import Sequence
from io import FileIO
from typing import Any, NamedTuple

import numpy as np

from corkage.runtime.children import segments
from corkage.tensors.sizes import ALIGNMENT, padding
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES

_LENGTH = struct.Struct("=Q")
# If a message's tensors total less than this, they go through the socket instead of shared memory.
_SHARED_FROM_BYTES = 2**15
_READ_BYTES = 2**16
# The two sides may run different versions of Python, which all read this one.
_MARSHAL_VERSION = 4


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
    """One end of the socket between the server and a child. It frames messages and shares large tensors' memory.

    One thread may send while another receives. A message has to be sent whole before the next is started.
    """

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._own, self._borrowed = segments.OwnSegments(), segments.BorrowedSegments()
        self._unread, self._unsent = bytearray(), memoryview(b"")
        self._received_descriptors: deque[int] = deque()
        # As a file, a descriptor is closed once, whichever way its message ends.
        self._unsent_segment: FileIO | None = None

    def send(self, call: int, message: Message) -> None:
        """This is for a socket that blocks."""
        is_sent = self.start_sending(call, message)
        while not is_sent:
            is_sent = self.send_more()

    def start_sending(self, call: int, message: Message) -> bool:
        """Sends what the socket takes at once, and says whether that was all."""
        contents = [tensor.row_major_bytes() for tensor in message.tensors]
        # Each place is a tensor's bytes or, with shared memory, its span in the segment.
        places: list[Any] = contents
        lent, dropped = None, self._own.take_back()
        if sum(map(len, contents)) >= _SHARED_FROM_BYTES and self._own.can_lend:
            places, segment_id, descriptor = self._share(contents)
            lent, self._unsent_segment = (segment_id, bool(descriptor)), FileIO(descriptor) if descriptor else None
        signatures = [(tensor.name, tensor.datatype, tensor.shape) for tensor in message.tensors]
        released = self._borrowed.released
        news = [released.popleft() for _ in range(len(released))], dropped
        body = marshal.dumps(((call, os.getpid()), message.content, signatures, places, lent, news), _MARSHAL_VERSION)
        self._unsent = memoryview(_LENGTH.pack(len(body)) + body)
        return self.send_more()

    def send_more(self) -> bool:
        """Says whether the message that was started has now been sent whole."""
        try:
            if segment := self._unsent_segment:
                sent = socket.send_fds(self.connection, [self._unsent], [segment.fileno()])
            else:
                sent = self.connection.send(self._unsent)
        except BlockingIOError:
            return False
        except OSError:
            self._drop_unsent_segment()
            raise
        self._drop_unsent_segment()
        # An empty slice would keep the whole message in memory.
        self._unsent = self._unsent[sent:] or memoryview(b"")
        return not self._unsent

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

    def receive_some(self) -> list[tuple[Origin, Message]]:
        """Reads once, and gives the messages that this completes. Raises EOFError when the other side has gone."""
        data, descriptors, _, _ = socket.recv_fds(self.connection, _READ_BYTES, 1)
        if not data:
            raise EOFError
        self._received_descriptors += descriptors
        unread, received = self._unread, []
        unread += data
        while len(unread) >= _LENGTH.size and len(unread) >= (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
            received.append(self._unpack(*marshal.loads(memoryview(unread)[_LENGTH.size : end])))
            del unread[:end]
        return received

    def _unpack(
        self, origin: Any, content: Any, signatures: Any, places: Any, lent: Any, news: Any
    ) -> tuple[Origin, Message]:
        released, dropped = news
        self._own.returned += released
        for each in dropped:
            self._borrowed.drop(each)
        if lent:
            segment_id, is_new = lent
            shared = self._borrowed.view(segment_id, self._received_descriptors.popleft() if is_new else None)
            places = [shared[begin:end] for begin, end in places]
        tensors = [tensor_over(place, *signature) for signature, place in zip(signatures, places, strict=True)]
        return Origin(*origin), Message(content, tensors)

    def close(self) -> None:
        self.connection.close()
        self._drop_unsent_segment()
        while self._received_descriptors:
            os.close(self._received_descriptors.pop())
        # Whoever still refers to this channel must not keep its shared memory.
        self._own, self._borrowed = segments.OwnSegments(), segments.BorrowedSegments()

    def _drop_unsent_segment(self) -> None:
        if segment := self._unsent_segment:
            self._unsent_segment = None
            segment.close()


def tensor_over(memory: Any, name: str, datatype: str, shape: tuple[int, ...]) -> Tensor:
    """Views row-major bytes, which are known to be right, as a tensor."""
    dtype = NUMPY_TYPES.get(datatype)
    array = np.frombuffer(memory, np.uint8) if dtype is None else np.ndarray(shape, dtype, memory)
    return Tensor.wrap(name, datatype, array, shape)
