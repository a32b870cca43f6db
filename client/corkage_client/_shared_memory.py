"""Passes a call's tensors through a file in /dev/shm that the server has open too."""

import math
import mmap
import os
import secrets
from collections.abc import Mapping, Sequence
from io import FileIO
from typing import Any

import numpy as np

from corkage_client._errors import InvalidRequest
from corkage_client.values import WireTensor, array_from_raw
from corkage_client.wire.datatypes import NUMPY_TYPES, Array

# The inputs share this much room, and each output gets as much, since its size is not known beforehand. Only written
# pages cost memory.
_ROOM_BYTES = 2**31
_ALIGNMENT = 64

SharedMemorySlice = dict[str, Any]


class SharedFile:
    """A file in /dev/shm with room for a call's inputs and outputs. It serves one call at a time."""

    def __init__(self, outputs: int) -> None:
        self.name, self.outputs, self.size = f"corkage-{secrets.token_hex(12)}", outputs, (1 + outputs) * _ROOM_BYTES
        self._path = f"/dev/shm/{self.name}"
        try:
            self._file = FileIO(os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600), "r+")
            self._file.truncate(self.size)
            self._memory, self._reserved = np.frombuffer(mmap.mmap(self._file.fileno(), self.size), np.uint8), 0
        except OSError as error:
            raise InvalidRequest(f"Shared memory cannot be made: {error}") from None

    def unlink(self) -> None:
        """Call this once the server has the file open, so that no file is left if this process is killed."""
        os.unlink(self._path)

    def close(self) -> None:
        self._file.close()
        self._memory = np.empty(0, np.uint8)

    def write(self, inputs: Sequence[WireTensor]) -> list[SharedMemorySlice]:
        places, start = [], 0
        for name, _, _, content in inputs:
            if start + len(content) > _ROOM_BYTES:
                raise InvalidRequest(f"Input {name!r} takes the request past {_ROOM_BYTES} bytes")
            end = start + len(content)
            try:
                # Reserve the pages first, so that a full /dev/shm raises an error instead of SIGBUS.
                if end > self._reserved:
                    os.posix_fallocate(self._file.fileno(), 0, end)
                    self._reserved = end
            except OSError as error:
                raise InvalidRequest(f"Input {name!r} cannot be written to /dev/shm: {error.strerror}") from None
            self._memory[start:end] = content
            places.append(self._place(start, len(content)))
            start = end + -end % _ALIGNMENT
        return places

    def room_for(self, outputs: Sequence[str]) -> dict[str, SharedMemorySlice]:
        return {name: self._place(index * _ROOM_BYTES, _ROOM_BYTES) for index, name in enumerate(outputs, 1)}

    def read(
        self, place: SharedMemorySlice, datatype: str, shape: Sequence[int], parameters: Mapping[str, Any]
    ) -> Array:
        dtype = NUMPY_TYPES.get(datatype)
        size = math.prod(shape) * dtype.itemsize if dtype else parameters["shared_memory_byte_size"]
        start = place["shared_memory_offset"]
        # Copy the output, since the next call writes to the same place.
        return array_from_raw(datatype, shape, self._memory[start : start + min(size, _ROOM_BYTES)].copy().data)

    def _place(self, offset: int, size: int) -> SharedMemorySlice:
        return {"shared_memory_region": self.name, "shared_memory_offset": offset, "shared_memory_byte_size": size}


class Sharing:
    """The places of one inference's inputs and outputs in a segment. Creating it writes the inputs."""

    def __init__(self, segment: SharedFile, inputs: Sequence[WireTensor], outputs: Sequence[str]) -> None:
        self._segment, self.inputs, self.outputs = segment, segment.write(inputs), segment.room_for(outputs)

    def read(self, name: str, datatype: str, shape: Sequence[int], parameters: Mapping[str, Any]) -> Array:
        return self._segment.read(self.outputs[name], datatype, shape, parameters)
