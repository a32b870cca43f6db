"""Makes up requests from a model's ports, the same ones every time."""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, product
from typing import NamedTuple

import numpy as np

from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import FREE
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES, Array

# A larger input would take long and show nothing new.
_MOST_ELEMENTS = 2**25
_MOST_WITH_OPEN_SIZES = 2**20
_WORDS = ("", "a", "Red", "glass of wine", "Größe 42", "The cellar is closed on Sundays.")


class Sample(NamedTuple):
    """One request, with the answer that the model is expected to give."""

    label: str
    inputs: list[Tensor]
    # These are the reference's outputs.
    expected: list[Tensor]


class _Pattern(NamedTuple):
    """The sizes and the range of values for one made-up request."""

    rows: int
    # This is the size of the open axes other than the batch axis.
    size: int
    # Floats are drawn from this range.
    values: tuple[float, float]


_SIGNED, _UNIT, _PIXELS, _SMALL, _LARGE = (-2, 2), (0, 1), (0, 255), (-0.02, 0.02), (-100, 100)
_USUAL = [_Pattern(1, 32, _SIGNED), _Pattern(2, 3, _UNIT), _Pattern(1, 160, _PIXELS), _Pattern(1, 1, _SMALL)]
# These patterns are added for a model so small that more runs cost next to nothing.
_THOROUGH = [_Pattern(*each) for each in product((1, 3), (1, 2, 7, 20), (_SIGNED, _UNIT, _LARGE))]
# These are for a model that refuses the sizes above, such as an audio model or one with many strided layers.
_LONGER = [_Pattern(rows, size, _SIGNED) for size in (256, 1024, 8192) for rows in (1, 2)]


def can_make_up(port: Port) -> bool:
    return port.datatype in NUMPY_TYPES or port.datatype == "BYTES"


def made_up_samples(
    ports: Ports,
    table_rows: Mapping[int, int],
    answer: Callable[[list[Tensor]], list[Tensor] | None],
    *,
    thorough: bool,
    large_values: bool,
) -> list[Sample]:
    """Makes up requests, and keeps those that `answer` accepts, since ports do not say which values or sizes work."""
    random = np.random.default_rng(0)

    def taken(patterns: list[_Pattern]) -> Iterator[Sample]:
        for pattern in patterns:
            if not large_values and pattern.values in (_PIXELS, _LARGE):
                pattern = pattern._replace(values=_SIGNED)
            # If the first try is refused, the plain form follows: it has square shapes and only the integers 0 and 1.
            for is_plain in (False, True):
                shapes = [_shape(port, pattern, is_plain) for port in ports]
                if any(math.prod(shape) > _most_elements(port) for port, shape in zip(ports, shapes, strict=True)):
                    continue
                inputs = [
                    _tensor(port, shape, pattern, 2 if is_plain else table_rows.get(port.index), random)
                    for port, shape in zip(ports, shapes, strict=True)
                ]
                if (expected := answer(inputs)) is not None:
                    yield Sample("made-up inputs", inputs, expected)
                    break

    samples = list(taken(_USUAL + _THOROUGH * thorough))
    return samples + list(islice(taken(_LONGER), 2 if len(samples) < 3 else 0))


def _most_elements(port: Port) -> int:
    return _MOST_WITH_OPEN_SIZES if -1 in port.shape.sizes[1:] else _MOST_ELEMENTS


def _shape(port: Port, pattern: _Pattern, is_plain: bool) -> tuple[int, ...]:
    dimensions = (FREE, FREE) if port.shape.dimensions is None else port.shape.dimensions
    sizes, step = [], 0 if is_plain else pattern.size // 3
    others = 0
    for axis, dimension in enumerate(dimensions):
        if axis == (port.batch_axis if port.shape.rank else 0):
            # A lone open axis is as often a length as a count of rows.
            wanted = pattern.rows if len(dimensions) > 1 or is_plain else max(pattern.size, pattern.rows)
        else:
            # Unequal sizes show when two axes have been swapped.
            wanted, others = pattern.size + step * others, others + (not dimension.fixed)
        sizes.append(dimension.nearest(wanted))
    return tuple(sizes)


def _tensor(
    port: Port, shape: tuple[int, ...], pattern: _Pattern, rows: int | None, random: np.random.Generator
) -> Tensor:
    """Makes up one input. Integers stay below `rows`, if that is given."""
    if port.datatype == "BYTES":
        return Tensor.from_elements(port.name, random.choice(_WORDS, math.prod(shape)).tolist(), shape)
    dtype = NUMPY_TYPES[port.datatype]
    values: Array
    if "mask" in port.name.lower():
        # Keep each row's first element unmasked. Engines may differ on a fully masked row, which no real request has.
        values = np.asarray(random.random(shape) < 0.8)
        np.atleast_1d(values)[..., :1] = True
    elif port.datatype in FLOATS:
        # A few loose numbers may be scales or sizes, which large values would turn into a huge output.
        are_options = port.shape.is_static and len(shape) < 2 and math.prod(shape) <= 5
        low, high = _SIGNED if are_options and pattern.values in (_PIXELS, _LARGE) else pattern.values
        values = random.uniform(low, high, shape)
    elif port.datatype == "BOOL":
        values = random.integers(0, 2, shape)
    elif rows is None and dtype.itemsize == 1 and len(shape) > 1:
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
    else:
        # Other integers may count the turns of a loop, so they stay small.
        lowest = -9 if rows is None and dtype.kind == "i" and pattern.values == _LARGE else 0
        values = random.integers(lowest, min(rows or 10, np.iinfo(dtype).max), shape)
    return Tensor.wrap(port.name, port.datatype, np.asarray(values).astype(dtype))
