"""Sets of characters."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_LAST = 0x10FFFF
_LAST_OF_EACH_LENGTH = (0x7F, 0x7FF, 0xFFFF, _LAST)


@dataclass(frozen=True)
class Characters:
    # Each is a first and a last code point. They are in order, and no two touch.
    ranges: tuple[tuple[int, int], ...] = ()

    @classmethod
    def within(cls, ranges: Iterable[tuple[int, int]]) -> "Characters":
        merged: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            if merged and first <= merged[-1][1] + 1:
                merged[-1] = merged[-1][0], max(last, merged[-1][1])
            else:
                merged.append((first, last))
        return cls(tuple(merged))

    @classmethod
    def of(cls, text: Iterable[str]) -> "Characters":
        return cls.within((code, code) for code in map(ord, text))

    @property
    def only(self) -> str | None:
        """The character, if there is just one."""
        return chr(self.ranges[0][0]) if len(self) == 1 else None

    def blocks(self) -> Iterator[tuple[int, int]]:
        """The ranges, cut so that in UTF-8 each has bytes that are fixed, then one that varies, and then any."""
        for first, last in self.ranges:
            while first <= last:
                end = min(last, next(each for each in _LAST_OF_EACH_LENGTH if each >= first))
                size = 1
                while first > 0x7F and first % (size * 64) == 0 and first + size * 64 - 1 <= end:
                    size *= 64
                end = min(end, first | (size * 64 - 1)) if first > 0x7F else end
                end -= (end + 1) % size
                yield first, end
                first = end + 1

    def __len__(self) -> int:
        return sum(last - first + 1 for first, last in self.ranges)

    def __contains__(self, character: str) -> bool:
        return any(first <= ord(character) <= last for first, last in self.ranges)

    def __invert__(self) -> "Characters":
        firsts, lasts = [0, *(last + 1 for _, last in self.ranges)], [*(first - 1 for first, _ in self.ranges), _LAST]
        return Characters(tuple((first, last) for first, last in zip(firsts, lasts, strict=True) if first <= last))

    def __or__(self, other: "Characters") -> "Characters":
        return Characters.within(self.ranges + other.ranges)

    def __sub__(self, other: "Characters") -> "Characters":
        return ~(~self | other)


# UTF-8 cannot hold these.
SURROGATES = Characters(((0xD800, 0xDFFF),))
ANY = ~SURROGATES
