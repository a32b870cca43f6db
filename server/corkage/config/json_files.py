"""Reads the JSON files that users write, and says where in them a problem lies."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from corkage.config.text_files import encoding_of
from corkage.errors import ConfigError, short_repr

Location = Sequence[str | int]

_SEPARATORS = re.compile(r"[\s,:]*")
_SYNTAX_HINTS = [
    (re.compile(r"//|/\*|#"), "JSON has no comments"),
    (re.compile("['\u2018\u2019\u201c\u201d]"), 'JSON needs straight double quotes: "'),
    (re.compile(r",?\s*[\]}]"), "JSON allows no comma after the last item"),
    (re.compile(r"\\"), "write a backslash as \\\\, or use / in paths"),
    (re.compile("[\u00a0\u200b]"), "there is an invisible character here that is not a plain space"),
    (re.compile(r"True|False|None"), "JSON spells these true, false and null"),
    (re.compile(r"\s*\Z"), "the file ends early"),
]


class UnreadableFile(ConfigError):
    """The file is missing or cannot be opened."""


class JsonFile:
    """A file's content at one moment, which can tell the line of any value in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Each object or array is gone through only once, however many problems lie in it.
        self._member_starts: dict[int, dict[str | int, int]] = {}
        try:
            self.content = path.read_bytes()
        except OSError as error:
            raise UnreadableFile(f"{path}: {error.strerror}") from None

    def parse(self) -> Any:
        try:
            return json.loads(self.text, object_pairs_hook=self._without_repeats)
        except json.JSONDecodeError as error:
            hint = next((hint for sign, hint in _SYNTAX_HINTS if sign.match(error.doc, error.pos)), None)
            raise ConfigError(
                f"{self.path}:{error.lineno}:{error.colno}: not valid JSON: {error.msg}{f' ({hint})' if hint else ''}"
            ) from None
        except UnicodeDecodeError as error:
            raise ConfigError(f"{self.path}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{self.path}: not valid JSON: {error}") from None

    def _without_repeats(self, pairs: list[tuple[str, object]]) -> dict[str, object]:
        values: dict[str, object] = {}
        for key, value in pairs:
            if values.setdefault(key, value) is not value and values[key] != value:
                raise ConfigError(
                    f"{self.path}: the key {short_repr(key)} is given twice in one object, with two values"
                )
        return values

    @cached_property
    def text(self) -> str:
        return self.content.decode(encoding_of(self.content), "surrogatepass")

    @cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer("\n", self.text)]

    def encoded(self, text: str) -> bytes:
        """In the file's own encoding, with its byte-order mark if it has one."""
        return text.encode(encoding_of(self.content), "surrogatepass")

    def mentions(self, word: str) -> bool:
        """For a file that may be another program's, or broken."""
        return word in self.content.decode(encoding_of(self.content), "replace")

    def place(self, location: Location) -> str:
        """`config.json:7: model_config_list[0].config.shape`, for a file that parses."""
        start = _skip(self.text, 0)
        for step in location:
            if start not in self._member_starts:
                self._member_starts[start] = {key: begin for key, begin, _ in reversed([*members(self.text, start)])}
            start = self._member_starts[start].get(step, start)
        line = bisect_left(self._line_ends, start) + 1
        trail = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")
        return f"{self.path}:{line}: {trail}" if trail else f"{self.path}:{line}"


def _skip(text: str, position: int) -> int:
    match = _SEPARATORS.match(text, position)
    return match.end() if match else position


def members(text: str, container: int) -> Iterator[tuple[str | int, int, int]]:
    """The key or index of each member of the object or array at a position, with where its value starts and ends."""
    if text[container] not in "{[":
        return
    decode = json.JSONDecoder().raw_decode
    position, index = _skip(text, container + 1), 0
    while text[position] not in "}]":
        key = index
        if text[container] == "{":
            key, position = decode(text, position)
            position = _skip(text, position)
        end = decode(text, position)[1]
        yield key, position, end
        position, index = _skip(text, end), index + 1
