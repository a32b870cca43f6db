"""Builds tensors from what a client declared and sent, for every protocol. Nothing here trusts the client."""

import math
import re
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from corkage.errors import InvalidRequest, TooLarge, short_repr
from corkage.tensors.element_types import BY_DATATYPE, STRING
from corkage.tensors.shapes import format_shape
from corkage.tensors.sizes import byte_size
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES, Array, narrow
from corkage_client.wire.elements import count_elements

MAX_RANK = 32
MAX_TENSORS = 4096
_LEAST_WORKING_BYTES = 2**26
NO_BASE64 = (
    "KServe's requests have no base64; post the file itself, as in curl --data-binary @cat.jpg -H 'Content-Type: "
    """image/jpeg', or send {"INPUT": {"b64": "..."}} as the whole body, or send binary data"""
)
_BASE64 = re.compile(r"data:[\w/+.-]*;base64,|(b')?[\w+/\r\n-]{16,}={0,2}'?\s*$", re.ASCII)


def looks_like_base64(value: object) -> bool:
    """Whether a value that has been refused was meant as base64."""
    return "b64" in value if isinstance(value, dict) else isinstance(value, str) and bool(_BASE64.match(value[:200]))


def invalid_input(name: str, problem: str, detail: str) -> InvalidRequest:
    """The error has OVMS's wording, since its clients match on that."""
    return InvalidRequest(f"{problem} - {detail}; input name: {name if len(name) < 200 else short_repr(name)}")


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise TooLarge(f"The request names {count} tensors; the limit is {MAX_TENSORS}")


class DecodeBudget:
    """What one request may still decode into. `reserve` charges bytes to the server's budget before they are made."""

    __slots__ = ("_left", "_limit", "_reserve", "_working")

    def __init__(self, limit: int, reserve: Callable[[int], None] = lambda _: None) -> None:
        self._limit = self._left = limit
        self._reserve, self._working = reserve, 0

    def reserve(self, size: int) -> None:
        self._reserve(size)

    def need_working_memory(self, size: int, what: str, advice: str) -> None:
        """For memory that is needed only during one step. Later steps use the same again, so only a rise is charged."""
        if size > (most := max(2 * self._limit, _LEAST_WORKING_BYTES)):
            raise TooLarge(
                f"{what} would take {size} bytes or more, and may take {most} (twice --max_request_bytes, or 64 MiB); "
                f"{advice}"
            )
        if size > self._working:
            self._reserve(size - self._working)
            self._working = size

    def spend(self, size: int, what: str) -> None:
        self._left -= size
        if self._left < 0:
            raise TooLarge(
                f"{what} needs {size} bytes, which takes the request past the limit of {self._limit} "
                "(--max_request_bytes)"
            )

    def declare(self, name: str, datatype: str, shape: Sequence[int]) -> tuple[int, ...]:
        """Checks a declared shape and sets its memory aside."""
        if len(shape) > MAX_RANK:
            raise invalid_input(name, "Invalid input shape", f"Expected: at most {MAX_RANK} axes; Actual: {len(shape)}")
        shape = sizes = tuple(shape[:])
        if shape and min(shape) <= 0:
            if min(shape) < 0:
                raise invalid_input(
                    name, "Invalid input shape", f"Expected: no negative size; Actual: {format_shape(shape)}"
                )
            # An empty tensor is free to send, yet an engine sizes its outputs by the other axes.
            sizes = tuple(size for size in shape if size)
        size = byte_size(BY_DATATYPE.get(datatype) or BY_DATATYPE["UINT8"], sizes)
        if size is None:
            raise invalid_input(name, "Invalid input shape", f"the size of {format_shape(shape)} overflows 64 bits")
        if size > self._left:
            self.spend(size, f"Input {short_repr(name)} of shape {format_shape(shape)}")
        self._left -= size
        return shape

    def declare_shared(self, name: str, datatype: str, shape: tuple[int, ...], size: int) -> None:
        """For a declared tensor whose bytes are not in the request, and so have not been measured."""
        if (expected := raw_size(datatype, shape)) is None:
            self.spend(size, f"Input {short_repr(name)}")
        elif size != expected:
            detail = f"Expected: {expected} bytes for {datatype} {format_shape(shape)}; Actual: {size} bytes"
            raise invalid_input(name, "Invalid shared_memory_byte_size", detail)


def raw_size(datatype: str, shape: Sequence[int]) -> int | None:
    """The bytes that a tensor takes on the wire, if its datatype fixes them."""
    element_type = BY_DATATYPE.get(datatype)
    return byte_size(element_type, shape) if element_type and element_type is not STRING else None


def tensor_from_raw(name: str, datatype: str, shape: tuple[int, ...], raw: bytes | memoryview) -> Tensor:
    dtype = NUMPY_TYPES.get(datatype)
    expected = raw_size(datatype, shape) if dtype is None else math.prod(shape) * dtype.itemsize
    if expected is not None and expected != len(raw):
        raise invalid_input(
            name,
            "Invalid content size of tensor proto",
            f"Expected: {expected} bytes for {datatype} {format_shape(shape)}; Actual: {len(raw)} bytes",
        )
    if dtype is None:
        return Tensor.wrap(name, datatype, np.frombuffer(raw, np.uint8), shape)
    array = np.ndarray(shape, dtype, raw)
    if datatype == "BOOL" and (largest := array.view(np.uint8).max(initial=0)) > 1:
        raise invalid_input(name, "Invalid input value", f"Expected: 0 or 1 for BOOL; Actual: {largest}")
    # Engines' kernels assume that each element is aligned.
    return Tensor.wrap(name, datatype, array if array.flags.aligned else array.copy())


def joined_from_raw(first: Tensor, contents: list[bytes | memoryview]) -> Tensor:
    """The rows of several requests, from the bytes of each, of which the first have become `first`."""
    sizes = (
        {count_elements(memoryview(each)) for each in contents}
        if first.datatype == "BYTES"
        else set(map(len, contents))
    )
    if len(sizes) > 1:
        raise invalid_input(first.name, "Invalid content size of tensor proto", "it differs within a group")
    rows, *others = first.shape
    return tensor_from_raw(first.name, first.datatype, (len(contents) * rows, *others), b"".join(contents))


def check_value_count(name: str, shape: tuple[int, ...], count: int) -> None:
    if count != math.prod(shape):
        raise invalid_input(
            name,
            "Invalid number of values in tensor proto container",
            f"Expected: {math.prod(shape)} for shape {format_shape(shape)}; Actual: {count}",
        )


def array_of(numbers: Sequence[float], dtype: DTypeLike) -> Array:
    """Converts a protobuf field a slice at a time, so that few objects exist at once and other threads get turns."""
    array = np.empty(len(numbers), dtype)
    for start in range(0, len(array), 2**14):
        array[start : start + 2**14] = numbers[start : start + 2**14]
    return array


def tensor_from_numbers(name: str, datatype: str, shape: tuple[int, ...], numbers: Array) -> Tensor:
    check_value_count(name, shape, numbers.size)
    try:
        return Tensor.wrap(name, datatype, narrow(numbers, datatype).reshape(shape))
    except ValueError as error:
        raise invalid_input(name, "Invalid input value", str(error)) from None
