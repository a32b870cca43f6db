"""Anonymous shared memory for large tensors. It takes nothing from /dev/shm, and vanishes with its processes.

Touching fresh pages costs several times more than copying into them, so a segment is reused once the other side has
released every tensor in it.
"""

import fcntl
import mmap
import os
import weakref
from collections import deque
from itertools import count
from typing import NamedTuple

import numpy as np

from corkage_client.wire.datatypes import Array

_AVAILABLE = hasattr(os, "memfd_create")
# A larger segment is used only once, so that an idle process does not hold its memory.
_LARGEST_KEPT = 2**25
_MOST_KEPT = 4
# Lending is limited because each segment holds a descriptor, and the other side may keep its tensors for good.
_MOST_LENT = 32


class Segment(NamedTuple):
    """A block of shared memory that is lent to the other side for one message."""

    # The id is zero for a segment that is used only once.
    id: int
    memory: mmap.mmap
    # The descriptor is set only on the first use, so that the other side can map the segment.
    descriptor: int | None


class OwnSegments:
    """The segments that this side writes to and lends to the other side."""

    def __init__(self) -> None:
        self._ids = count(1)
        self._lent: dict[int, mmap.mmap] = {}
        self._free: dict[int, mmap.mmap] = {}
        # The other side has released these. Any thread may append, and only the one that sends takes them back.
        self.returned: deque[int] = deque()

    @property
    def can_lend(self) -> bool:
        return _AVAILABLE and len(self._lent) < _MOST_LENT

    def lend(self, size: int) -> Segment:
        for segment_id, memory in self._free.items():
            if size <= len(memory):
                self._lent[segment_id] = self._free.pop(segment_id)
                return Segment(segment_id, memory, None)
        segment_id = next(self._ids) if size <= _LARGEST_KEPT else 0
        # Pages that are never written cost nothing, and the slack lets later, larger tensors fit.
        capacity = 1 << (size - 1).bit_length() if segment_id else size
        descriptor = os.memfd_create("corkage-tensors", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(descriptor, capacity)
        # Reading a mapping whose file has shrunk would end the reader with SIGBUS.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        memory = mmap.mmap(descriptor, capacity)
        if segment_id:
            self._lent[segment_id] = memory
        return Segment(segment_id, memory, descriptor)

    def take_back(self) -> list[int]:
        """Frees the returned segments for another use. Gives those that it drops, for the other side to unmap."""
        dropped = []
        while self.returned:
            segment_id = self.returned.popleft()
            self._free[segment_id] = self._lent.pop(segment_id)
            if len(self._free) > _MOST_KEPT:
                dropped.append(smallest := min(self._free, key=lambda each: len(self._free[each])))
                del self._free[smallest]
        return dropped


class BorrowedSegments:
    """The segments that the other side writes to, mapped here for reading."""

    def __init__(self) -> None:
        self._mapped: dict[int, mmap.mmap] = {}
        # These segments have been released, and the next message tells their owner. Any thread may append.
        self.released: deque[int] = deque()

    def view(self, segment_id: int, descriptor: int | None) -> Array:
        """A read-only array over the segment, which is released when the array and all its views are gone."""
        if descriptor is None:
            memory = self._mapped[segment_id]
        else:
            memory = mmap.mmap(descriptor, 0)
            os.close(descriptor)
        array = np.frombuffer(memory, np.uint8)
        array.setflags(write=False)
        if segment_id:
            self._mapped[segment_id] = memory
            weakref.finalize(array, self.released.append, segment_id)
        return array

    def drop(self, segment_id: int) -> None:
        del self._mapped[segment_id]
