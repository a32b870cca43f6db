"""The Tensor: a named, typed, read-only view of memory that it does not copy."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, Self

import numpy as np

from corkage.errors import InvalidRequest
from corkage.tensors.element_types import BY_DATATYPE, STRING
from corkage.tensors.shapes import format_shape
from corkage.tensors.sizes import byte_size
from corkage_client.wire.datatypes import DATATYPES, NUMPY_TYPES, Array
from corkage_client.wire.elements import count_elements, frame_elements, split_elements

# NumPy exports its 64-bit integers as `l` and `L`, whose width depends on the platform, and exports no BF16.
_EXPORTED_AS = {"INT64": np.longlong, "UINT64": np.ulonglong}


def _read_only(slot: str) -> Any:
    """A read-only property that runs no Python code, because each request reads these properties dozens of times."""
    return property(attrgetter(slot))


# Before Python 3.12 only a subclass of a buffer type can export a buffer, which is the one reason for this base class.
class Tensor(np.ndarray[Any, Any]):
    """`Tensor(name, buffer, shape=None, datatype=None)`, where `shape` and `datatype` default to the buffer's.

    `shape` is the declared shape and `size` counts bytes, so compute with `np.asarray(tensor)`.
    """

    __slots__ = ("_array", "_datatype", "_name", "_shape")
    _array: Array
    _datatype: str
    _name: str
    _shape: tuple[int, ...]

    name: str = _read_only("_name")
    datatype: str = _read_only("_datatype")
    shape: tuple[int, ...] = _read_only("_shape")  # type: ignore[override]
    # This is the memory as a plain array: typed and shaped for the datatypes that NumPy has, otherwise flat bytes.
    array: Array = _read_only("_array")

    def __new__(cls, name: str, buffer: Any, shape: Sequence[int] | None = None, datatype: str | None = None) -> Self:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a str, not {type(name).__name__}")
        array = np.asarray(buffer if isinstance(buffer, np.ndarray | np.generic) else memoryview(buffer))
        if array.dtype.kind in "SUT" and datatype in (None, STRING.datatype):
            # NumPy pads its strings to one width, which clients cannot read, so encode them as BYTES elements.
            return cls.from_elements(name, array.flat, array.shape if shape is None else shape)
        if array.dtype.hasobject:
            raise TypeError("an array of Python objects is not a buffer; for strings use Tensor.from_elements")
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        declared = array.shape if shape is None else tuple(map(int, shape))
        datatype = datatype or _datatype_of(array)
        dtype = NUMPY_TYPES.get(datatype)
        is_plain_bytes = array.dtype == np.uint8 and array.ndim == 1 and array.flags.c_contiguous
        if dtype is not None and is_plain_bytes and array.size == math.prod(declared) * dtype.itemsize:
            array = array.view(dtype).reshape(declared)
        return cls.wrap(name, datatype, array, declared)

    @classmethod
    def wrap(cls, name: str, datatype: str, array: Array, shape: tuple[int, ...] | None = None) -> Self:
        """Makes a Tensor without any checks. The server uses this for arrays that it knows to be right."""
        face = array
        if datatype in _EXPORTED_AS and array.dtype == NUMPY_TYPES[datatype]:
            face = array.view(_EXPORTED_AS[datatype])
        elif array.dtype.kind == "V" and array.dtype in DATATYPES:
            face = array.ravel().view(np.uint8)
        tensor = face.view(cls)
        tensor.setflags(write=False)
        tensor._name, tensor._datatype, tensor._array = name, datatype, array
        tensor._shape = array.shape if shape is None else shape
        return tensor

    @classmethod
    def from_elements(cls, name: str, elements: Iterable[str | bytes], shape: Sequence[int] | None = None) -> Self:
        """A BYTES tensor. Text is encoded as UTF-8."""
        if isinstance(elements, str | bytes):
            raise TypeError("elements is a list of strings or bytes, not a single one")
        encoded = [element.encode() if isinstance(element, str) else element for element in elements]
        declared = (len(encoded),) if shape is None else tuple(shape)
        if math.prod(declared) != len(encoded):
            raise ValueError(f"{len(encoded)} elements do not fill the shape {format_shape(declared)}")
        return cls.wrap(name, STRING.datatype, np.frombuffer(frame_elements(encoded), np.uint8), declared)

    def elements(self) -> list[bytes]:
        """The elements of a BYTES tensor in row-major order, without their length prefixes."""
        return [bytes(element) for element in split_elements(self.row_major_bytes(), math.prod(self.shape))]

    def texts(self) -> list[str]:
        """The elements of a BYTES tensor as strings. Raises InvalidRequest unless they are UTF-8."""
        try:
            return [element.decode() for element in self.elements()]
        except ValueError as error:
            raise InvalidRequest(f"Invalid input value - Expected: UTF-8 text in {self._name!r}; {error}") from None

    @property
    def size(self) -> int:
        return self.nbytes

    @property
    def ref_obj(self) -> object:
        return self._array

    @property
    def ptr(self) -> int:
        return self._array.ctypes.data

    def row_major_bytes(self) -> memoryview:
        """The tensor's bytes in row-major order. They are copied only if the buffer is strided."""
        return self._array.ravel().view(np.uint8).data

    def renamed(self, name: str) -> Self:
        return self if name == self._name else self.wrap(name, self._datatype, self._array, self._shape)

    def conformed(self) -> Self:
        """The same elements, aligned and in row-major order.

        Raises ValueError if the datatype or the shape does not match the buffer.
        """
        array, element_type = self._array, BY_DATATYPE.get(self._datatype)
        if any(size < 0 for size in self._shape):
            raise ValueError(f"the shape {format_shape(self._shape)} has a negative size")
        if element_type and element_type is not STRING and byte_size(element_type, self._shape) != array.nbytes:
            raise ValueError(f"{array.nbytes} bytes are not {self._datatype} of shape {format_shape(self._shape)}")
        dtype = NUMPY_TYPES.get(self._datatype)
        if dtype is None:
            flat, shape = array.ravel().view(np.uint8), self._shape
            # A shape that was left to default counts bytes, and no BYTES tensor has as many elements as bytes.
            if element_type is STRING and shape == flat.shape:
                shape = (count_elements(flat.data) or len(flat),)
            return self.wrap(self._name, self._datatype, flat, shape)
        # Code without ml_dtypes can hold BF16 only as some other type of two bytes.
        if array.dtype not in (dtype, np.uint8) and not (self._datatype == "BF16" and array.itemsize == 2):
            raise ValueError(f"its datatype is {self._datatype}, but its buffer holds {array.dtype}")
        array = array.ravel().view(dtype).reshape(self._shape)
        return self.wrap(self._name, self._datatype, array if array.flags.aligned else array.copy())

    # The methods below keep NumPy from being confused by the overridden `shape` and `size`.

    def __array_finalize__(self, source: object) -> None:
        if type(source) is Tensor:
            self._name = source._name

    def __getattr__(self, name: str) -> Any:
        """A view that NumPy derived, such as a slice, keeps the name and otherwise describes its own memory."""
        if name not in ("_array", "_datatype", "_shape"):
            raise AttributeError(f"a Tensor has no attribute {name!r}")
        array = self.view(np.ndarray)
        return array if name == "_array" else array.shape if name == "_shape" else _datatype_of(array)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return function(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), args, kwargs)

    def __bytes__(self) -> bytes:
        return self._array.tobytes()

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.wrap, (self._name, self._datatype, self._array, self._shape)

    # As in OVMS, tensors are told apart by identity, so that lists and sets of them work.

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __eq__(self, other: object) -> Any:
        return self is other if other is None or isinstance(other, Tensor) else np.asarray(self) == _plain(other)

    def __ne__(self, other: object) -> Any:
        return self is not other if other is None or isinstance(other, Tensor) else np.asarray(self) != _plain(other)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self.wrap(self._name, self._datatype, self._array.copy(), self._shape)

    def __repr__(self) -> str:
        return f"<Tensor {self._name!r} {self._datatype} {format_shape(self._shape)}>"

    __str__ = __repr__


# Every request maps these over its tensors, and they run no Python code.
name_of: Callable[[Tensor], str] = attrgetter("_name")
shape_of: Callable[[Tensor], tuple[int, ...]] = attrgetter("_shape")
bytes_of: Callable[[Tensor], int] = attrgetter("nbytes")


def _datatype_of(array: Array) -> str:
    return DATATYPES.get(array.dtype) or array.data.format


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return np.asarray(value) if isinstance(value, Tensor) else value
