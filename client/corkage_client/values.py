"""Turns what a caller passes into tensors, and bytes from the wire into arrays."""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from corkage_client._errors import InvalidRequest
from corkage_client._results import TensorMetadata
from corkage_client.wire.datatypes import DATATYPES, FLOATS, NUMPY_TYPES, Array, narrow
from corkage_client.wire.elements import frame_elements, split_elements

# Values of these Python types have no datatype of their own, so they take the one that the model declares.
UNTYPED = (bool, int, float, str, bytes, list, tuple, range, os.PathLike)


class WireTensor(NamedTuple):
    """An input that is ready to send, with its elements as raw bytes in row-major order."""

    name: str
    datatype: str
    shape: tuple[int, ...]
    content: memoryview


def as_tensor(name: str, value: Any, port: TensorMetadata | None) -> WireTensor:
    if type(value) is np.ndarray and (datatype := DATATYPES.get(value.dtype)):
        # `ravel` copies only what is not already in row-major order.
        return WireTensor(name, datatype, value.shape, value.ravel().view(np.uint8).data)
    try:
        if hasattr(value, "conformed"):
            # A handler passes on a Tensor, which NumPy would see as flat bytes if it holds strings.
            tensor = value.conformed()
            return WireTensor(name, tensor.datatype, tensor.shape, tensor.row_major_bytes())
        array = _from_python(value, port) if is_untyped(value) else _from_typed(value)
        if array.dtype.kind in "OSUT":
            framed = frame_elements(_element(item, port) for item in array.flat)
            return WireTensor(name, "BYTES", array.shape, memoryview(framed))
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        if array.dtype not in DATATYPES:
            raise TypeError(f"KServe has no datatype for {array.dtype}")
        return as_tensor(name, array, port)
    except (TypeError, ValueError, OverflowError, OSError) as error:
        raise InvalidRequest(f"Input {name!r} cannot be sent: {error}") from None


def is_untyped(value: object) -> bool:
    # NumPy's float64 is also a Python float, but it has a datatype of its own.
    return type(value) is not np.ndarray and isinstance(value, UNTYPED) and not isinstance(value, np.number)


def _from_typed(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        if np.ma.is_masked(value):
            raise ValueError("some of its values are masked, and the mask cannot be sent; fill them")
        return np.asarray(value)
    if hasattr(value, "detach"):
        # PyTorch refuses a tensor that tracks gradients, and NumPy has no BF16 of its own. FP32 holds every BF16 value.
        value = value.detach()
        if str(value.dtype).endswith("bfloat16"):
            return np.asarray(value.float()).astype(NUMPY_TYPES["BF16"])
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    return np.asarray(value)


def _from_python(value: Any, port: TensorMetadata | None) -> Array:
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    datatype, rank = (port.datatype, len(port.shape)) if port else ("", 0)
    if isinstance(value, bytes) and (datatype, rank) == ("UINT8", 1):
        return np.frombuffer(value, np.uint8)
    if isinstance(first, str | bytes | os.PathLike) or (datatype == "BYTES" and not np.size(value)):
        # Keep the strings as objects, since NumPy's own strings drop trailing zero bytes.
        strings = np.array(value, object)
        return strings.reshape([1] * rank if datatype == "BYTES" else [1]) if not strings.ndim else strings

    numbers = np.array(value)
    if numbers.dtype.kind in "OSU":
        raise TypeError("expected only numbers that 64 bits can hold, or only strings")
    if is_untyped(first) and datatype in NUMPY_TYPES:
        if numbers.size and (numbers.dtype == bool) != (datatype == "BOOL"):
            raise TypeError(f"the model takes {datatype}, which {first!r} is not")
        # NumPy picks floats, and so loses digits, for a list that mixes small integers with ones of 2^63 or more.
        if datatype not in FLOATS and numbers.dtype.kind == "f" and np.abs(numbers).max(initial=0) >= 2**53:
            if fractions := [each for each in np.array(value, object).flat if each != int(each)]:
                raise ValueError(f"{fractions[0]} does not fit {datatype}")
            numbers = np.array(value, NUMPY_TYPES[datatype])
        numbers = narrow(numbers, datatype)
    return numbers if numbers.ndim else numbers.reshape([1] * rank)


def _element(item: object, port: TensorMetadata | None) -> bytes:
    # A string for an input that takes pixels cannot be text, so it is read as the path of an image.
    is_image_path = isinstance(item, str) and port is not None and port.datatype != "BYTES" and len(port.shape) >= 4
    if isinstance(item, os.PathLike) or is_image_path:
        return Path(item).read_bytes()  # type: ignore[arg-type]
    if isinstance(item, str | bytes):
        return item.encode() if isinstance(item, str) else item
    raise TypeError(f"expected strings, bytes or paths in rows of equal length, not {type(item).__name__}")


def array_from_raw(datatype: str, shape: Any, raw: bytes | memoryview) -> Array:
    """Turns raw bytes into an array. A datatype that NumPy cannot hold, such as a custom one, stays flat bytes."""
    if datatype in NUMPY_TYPES:
        return np.ndarray(shape, NUMPY_TYPES[datatype], raw)
    if datatype == "BYTES":
        try:
            return array_from_values(datatype, shape, [*map(bytes, split_elements(memoryview(raw), math.prod(shape)))])
        except ValueError:
            # A Python handler may send BYTES without length prefixes, and those stay flat bytes.
            pass
    return np.frombuffer(raw, np.uint8)


def array_from_values(datatype: str, shape: Any, values: Any) -> Array:
    if datatype != "BYTES":
        return np.array(values, NUMPY_TYPES[datatype]).reshape(shape)
    elements = [item.encode() if isinstance(item, str) else item for item in np.array(values, object).flat]
    return np.array(elements, object).reshape(shape)
