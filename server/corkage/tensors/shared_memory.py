"""Triton's system shared memory: regions that clients register, and the tensors that lie in them.

A region is read and written through its descriptor and never mapped. Its owner can shrink it at any moment, which
would end a process that had mapped it with SIGBUS, or change a value after it has been checked.
"""

import os
import stat
from dataclasses import dataclass, field
from io import FileIO
from typing import NamedTuple

from corkage.errors import InvalidRequest, NotAllowed, NotKnown, TooLarge, UnknownRegion, short_repr
from corkage.tensors.decoding import tensor_from_raw
from corkage.tensors.sizes import aligned_buffer
from corkage.tensors.tensor import Tensor

MAX_REGIONS = 1024
_FOLDER = "/dev/shm"


class SharedMemorySlice(NamedTuple):
    """Where a tensor lies within a region."""

    region: str
    offset: int
    size: int

    def as_parameters(self) -> dict[str, str | int]:
        names = ("shared_memory_region", "shared_memory_offset", "shared_memory_byte_size")
        return dict(zip(names, self, strict=True))


class SharedInput(NamedTuple):
    name: str
    datatype: str
    shape: tuple[int, ...]
    place: SharedMemorySlice


@dataclass
class SharedTensors:
    """The tensors of one request that lie in shared memory."""

    inputs: list[SharedInput] = field(default_factory=list)
    outputs: dict[str, SharedMemorySlice] = field(default_factory=dict)


class Registration(NamedTuple):
    name: str
    key: str
    offset: int
    byte_size: int


class Region(NamedTuple):
    registration: Registration
    # The file closes when the last request that uses it has let go.
    file: FileIO


class SharedMemoryRegistry:
    """The regions that clients have registered, by name."""

    def __init__(self, *, allowed: bool) -> None:
        self._allowed = allowed
        self.by_name: dict[str, Region] = {}

    def require_allowed(self) -> None:
        if not self._allowed:
            raise NotAllowed("Shared memory is off; start the server with --allow_shared_memory")

    def register(self, registration: Registration) -> None:
        self.require_allowed()
        name, key, offset, size = registration
        if not name or name in self.by_name:
            raise InvalidRequest(f"Invalid shared memory region - {short_repr(name)} is empty or already registered")
        if len(self.by_name) >= MAX_REGIONS:
            raise TooLarge(f"{MAX_REGIONS} shared memory regions are registered; unregister some")
        file = _open(key)
        actual = os.fstat(file.fileno()).st_size
        if offset < 0 or size < 0 or offset + size > actual:
            file.close()
            raise InvalidRequest(
                f"Invalid shared memory region - Expected: within the {actual} bytes of {short_repr(key)}; "
                f"Actual: {size} bytes from {offset}"
            )
        self.by_name[name] = Region(registration, file)

    def unregister(self, name: str) -> None:
        """An empty name means all. As in Triton, an unknown one is no error."""
        self.require_allowed()
        self.by_name = {other: region for other, region in self.by_name.items() if name not in ("", other)}

    def status(self, name: str) -> list[Registration]:
        self.require_allowed()
        if name and name not in self.by_name:
            raise NotKnown(f"Shared memory region {short_repr(name)} is not registered")
        return [region.registration for other, region in self.by_name.items() if name in ("", other)]

    def claim(self, shared: SharedTensors) -> dict[str, Region]:
        """The regions that a request means, since a name may pass to another while it runs."""
        places = [*(each.place for each in shared.inputs), *shared.outputs.values()]
        claimed = {place.region: self.by_name[place.region] for place in places if place.region in self.by_name}
        self.require_allowed()
        for place in places:
            if place.region not in claimed:
                raise UnknownRegion(f"Shared memory region {short_repr(place.region)} is not registered")
            self._locate(place, claimed)
        return claimed

    def read_all(self, shared: SharedTensors, claimed: dict[str, Region]) -> list[Tensor]:
        return [self._read(each, claimed) for each in shared.inputs]

    def _read(self, shared: SharedInput, claimed: dict[str, Region]) -> Tensor:
        """This blocks."""
        file, start = self._locate(shared.place, claimed)
        memory, filled = aligned_buffer(shared.place.size).data, 0
        while filled < len(memory):
            if not (count := os.preadv(file.fileno(), [memory[filled:]], start + filled)):
                raise _shrunk(shared.place)
            filled += count
        return tensor_from_raw(shared.name, shared.datatype, shared.shape, memory)

    def write_all(
        self, tensors: list[Tensor], places: dict[str, SharedMemorySlice], claimed: dict[str, Region]
    ) -> dict[str, SharedMemorySlice]:
        return {each.name: self._write(each, places[each.name], claimed) for each in tensors if each.name in places}

    def _write(self, tensor: Tensor, place: SharedMemorySlice, claimed: dict[str, Region]) -> SharedMemorySlice:
        """This blocks. It gives the part of the slice that it has filled."""
        file, start = self._locate(place, claimed)
        content, written = tensor.row_major_bytes(), 0
        if len(content) > place.size:
            raise InvalidRequest(
                f"Invalid shared_memory_byte_size - Expected: at least {len(content)} for output {tensor.name!r}; "
                f"Actual: {place.size}"
            )
        try:
            while written < len(content):
                written += os.pwrite(file.fileno(), content[written:], start + written)
        except OSError as error:
            raise InvalidRequest(f"Shared memory region {place.region!r} cannot be written: {error.strerror}") from None
        return place._replace(size=written)

    def _locate(self, place: SharedMemorySlice, claimed: dict[str, Region]) -> tuple[FileIO, int]:
        if (region := claimed[place.region]) is not self.by_name.get(place.region):
            raise InvalidRequest(f"Shared memory region {short_repr(place.region)} is not registered")
        _, _, start, size = region.registration
        if place.offset + place.size > size:
            raise InvalidRequest(
                f"Invalid shared memory place - Expected: within the {size} bytes of {short_repr(place.region)}; "
                f"Actual: {place.size} bytes from {place.offset}"
            )
        if start + place.offset + place.size > os.fstat(region.file.fileno()).st_size:
            raise _shrunk(place)
        return region.file, start + place.offset


def _open(key: str) -> FileIO:
    name = key.lstrip("/")
    try:
        if "/" in name:
            raise ValueError("a key has no slash but a leading one")
        file = FileIO(os.open(f"{_FOLDER}/{name}", os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+")
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise ValueError("it is not shared memory")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InvalidRequest(
            f"Invalid shared memory key {short_repr(key)} - {reason}. "
            f"The server has to share the client's {_FOLDER}, and "
            "be allowed to write there"
        ) from None
    return file


def _shrunk(place: SharedMemorySlice) -> InvalidRequest:
    return InvalidRequest(f"Shared memory region {short_repr(place.region)} has shrunk since it was registered")
