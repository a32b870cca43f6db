"""Shapes that leave some sizes, or even the rank, open."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self


class Dimension(NamedTuple):
    """The sizes from `low` to `high` inclusive. No `high` means no upper bound."""

    low: int
    high: int | None

    @classmethod
    def of(cls, size: int) -> Self:
        """A fixed size, or a free one for -1."""
        return cls(0, None) if size < 0 else cls(size, size)

    @property
    def fixed(self) -> bool:
        return self.low == self.high

    def accepts(self, size: int) -> bool:
        return self.low <= size and (self.high is None or size <= self.high)

    def nearest(self, size: int) -> int:
        return max(self.low, size if self.high is None else min(size, self.high))

    def __str__(self) -> str:
        if self.fixed:
            return str(self.low)
        return "-1" if self == FREE else f"{self.low}:{self.high or ''}"


FREE = Dimension(0, None)


@dataclass(frozen=True, slots=True)
class PartialShape:
    """A shape whose dimensions may be ranges and whose rank may be unknown."""

    # This is None when the rank is unknown.
    dimensions: tuple[Dimension, ...] | None

    @classmethod
    def of(cls, sizes: Iterable[int]) -> Self:
        return cls(tuple(map(Dimension.of, sizes)))

    @property
    def rank(self) -> int | None:
        return None if self.dimensions is None else len(self.dimensions)

    @property
    def is_static(self) -> bool:
        return self.dimensions is not None and all(dimension.fixed for dimension in self.dimensions)

    @property
    def sizes(self) -> list[int]:
        """The sizes as metadata shows them, with -1 for an open one. KServe has no "any rank", so that is `[-1]`."""
        if self.dimensions is None:
            return [-1]
        return [dimension.low if dimension.fixed else -1 for dimension in self.dimensions]

    def accepts(self, shape: Sequence[int]) -> bool:
        if self.dimensions is None:
            return True
        if len(shape) != len(self.dimensions):
            return False
        # Every request passes here, and a plain loop takes half the time of `all`.
        for dimension, size in zip(self.dimensions, shape):  # noqa: B905
            if size < dimension.low or (dimension.high is not None and size > dimension.high):
                return False
        return True

    def __str__(self) -> str:
        return "(...)" if self.dimensions is None else format_shape(self.dimensions)


ANY_SHAPE = PartialShape(None)


def format_shape(shape: Iterable[object]) -> str:
    return f"({','.join(map(str, shape))})"
