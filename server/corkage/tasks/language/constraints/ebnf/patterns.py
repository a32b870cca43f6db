"""Reads a regular expression. Where it cannot follow one exactly, it gives a pattern that matches more."""

import re
import string
from typing import Literal, NamedTuple

from corkage.tasks.language.constraints.ebnf.characters import ANY, Characters


class Concatenation(NamedTuple):
    parts: tuple["Pattern", ...]


class Alternatives(NamedTuple):
    options: tuple["Pattern", ...]


class Repeat(NamedTuple):
    part: "Pattern"
    least: int
    most: int | None


Pattern = Characters | Concatenation | Alternatives | Repeat | Literal["^", "$"]
ANY_TEXT, _NOTHING = Repeat(ANY, 0, None), Concatenation(())

_SPACES = Characters.of(" \t\n\v\f\r\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff") | Characters(((0x2000, 0x200A),))
_CLASSES = {"d": Characters.of(string.digits), "w": Characters.of(f"{string.ascii_letters}{string.digits}_")}
_CLASSES |= {"s": _SPACES}
_CLASSES |= {letter.upper(): ~members for letter, members in _CLASSES.items()}
_CLASSES |= {letter: Characters.of(control) for letter, control in zip("tnvfr", "\t\n\v\f\r", strict=True)}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}

_COUNT = re.compile(r"(?:([*+?])|\{([0-9]+)(,?)([0-9]*)\})\??")
_GROUP = re.compile(r"\((?:\?:|\?P?<\w+>|(\?<?[=!])|(?![?*]))")
# Dialects disagree on a bracket within a class, and on the doubled signs that some take for operations on sets.
_CLASS = re.compile(r"\[(\^?+)((?:\\.|(?!&&|--|~~)[^][\\])+)\]", re.DOTALL)
_MEMBER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\[pP]\{[^}]*\}|\\.|."
_RANGE = re.compile(f"({_MEMBER})(?:-({_MEMBER}))?", re.DOTALL)
_SINGLE = re.compile(f"(?![(\\[{{*+?])(?:{_MEMBER})", re.DOTALL)
_BOUNDARY, _BACK_REFERENCE = re.compile(r"\\[bB](?!\{)"), re.compile(r"\\[1-9][0-9]*|\\k<\w+>")


class _Unknown(Exception):
    """Nothing can be said of what the expression matches."""


def matching_all_of(source: str) -> Pattern:
    """The texts that the expression matches from start to end. A dot matches a line break too."""
    return _Reader(source, ANY).whole()


def found_within(source: str) -> Pattern:
    """The texts in which a search finds the expression, which is what JSON Schema asks for."""
    return Concatenation((ANY_TEXT, _Reader(source, ANY - Characters.of("\n")).whole(), ANY_TEXT))


def without_counts_above(pattern: Pattern, largest: int) -> Pattern:
    if isinstance(pattern, Concatenation | Alternatives):
        return type(pattern)(tuple(without_counts_above(each, largest) for each in pattern[0]))
    if isinstance(pattern, Repeat):
        part, least, most = pattern
        most = None if most is None or most > largest else most
        return Repeat(without_counts_above(part, largest), 1 if least > largest else least, most)
    return pattern


class _Reader:
    def __init__(self, source: str, dot: Characters) -> None:
        self._source, self._dot, self._at = source, dot, 0

    def whole(self) -> Pattern:
        try:
            pattern = self._choice()
        except (_Unknown, RecursionError):
            return ANY_TEXT
        return pattern if self._at == len(self._source) else ANY_TEXT

    def _choice(self) -> Pattern:
        options = [self._row()]
        while self._skip("|"):
            options.append(self._row())
        return Alternatives(tuple(options))

    def _row(self) -> Pattern:
        parts = []
        while self._source[self._at : self._at + 1] not in ("", "|", ")"):
            part = self._part()
            while count := self._take(_COUNT):
                sign, least, comma, most = count.groups()
                limits = _COUNTS[sign] if sign else (int(least), int(most) if most else None if comma else int(least))
                part = Repeat(part, *limits)
            parts.append(part)
        return Concatenation(tuple(parts))

    def _part(self) -> Pattern:
        if self._skip("^") or self._skip(r"\A"):
            return "^"
        if self._skip("$") or self._skip(r"\z"):
            return "$"
        if self._skip("."):
            return self._dot
        if group := self._take(_GROUP):
            inner = self._choice()
            if not self._skip(")"):
                raise _Unknown
            # A look ahead or behind only takes matches away.
            return _NOTHING if group[1] else inner
        if members := self._take(_CLASS):
            return _class(members[2], is_negated=bool(members[1]))
        if self._take(_BOUNDARY):
            return _NOTHING
        if self._take(_BACK_REFERENCE):
            return ANY_TEXT
        if single := self._take(_SINGLE):
            return _class(single[0], is_negated=False)
        raise _Unknown

    def _skip(self, text: str) -> bool:
        is_next = self._source.startswith(text, self._at)
        self._at += len(text) * is_next
        return is_next

    def _take(self, expression: re.Pattern[str]) -> re.Match[str] | None:
        if found := expression.match(self._source, self._at):
            self._at = found.end()
        return found


def _class(source: str, *, is_negated: bool) -> Characters:
    ranges: list[tuple[int, int]] = []
    for first, last in _RANGE.findall(source):
        if first.startswith(("\\p{", "\\P{")):
            return ANY
        if not last:
            ranges += _member(first).ranges
        elif (low := _member(first).only) and (high := _member(last).only) and low <= high:
            ranges.append((ord(low), ord(high)))
        else:
            raise _Unknown
    return ~Characters.within(ranges) if is_negated else Characters.within(ranges)


def _member(source: str) -> Characters:
    if source[1:] in _CLASSES:
        return _CLASSES[source[1]]
    if source[2:] and source[1] in "xu":
        return Characters.of(chr(int(source[2:], 16)))
    if source[1:].isalnum() or source[2:] or source[1:] in ("<", ">"):
        raise _Unknown
    return Characters.of(source[-1])
