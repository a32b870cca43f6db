"""Reads the JSON files that users write, and says where in them a problem lies."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from corkage.errors import ConfigError, brief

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
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.content = path.read_bytes()
        except OSError as error:
            raise UnreadableFile(f"{path}: {error.strerror}") from None

    def parse(self) -> Any:
        try:
            return json.loads(self.content, object_pairs_hook=self._without_repeats)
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
        members: dict[str, object] = {}
        for key, value in pairs:
            if members.setdefault(key, value) != value:
                raise ConfigError(f"{self.path}: the key {brief(key)} is given twice in one object, with two values")
        return members

    def place(self, location: Location) -> str:
        """`config.json:7: model_config_list[0].config.shape`, for a file that parses."""
        text = self.content.decode(json.detect_encoding(self.content), "replace")
        start = _skip(text, 0)
        for step in location:
            start = _find_member(text, start, step) or start
        line = text.count("\n", 0, start) + 1
        trail = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in location).lstrip(".")
        return f"{self.path}:{line}: {trail}" if trail else f"{self.path}:{line}"


def _skip(text: str, position: int) -> int:
    match = _SEPARATORS.match(text, position)
    return match.end() if match else position


def _find_member(text: str, container: int, step: str | int) -> int | None:
    """Where a member's value starts, in the object or array that starts at `container`."""
    if text[container] not in "{[":
        return None
    decode = json.JSONDecoder().raw_decode
    position, index = _skip(text, container + 1), 0
    while text[position] not in "}]":
        key = index
        if text[container] == "{":
            key, position = decode(text, position)
            position = _skip(text, position)
        if key == step:
            return position
        position, index = _skip(text, decode(text, position)[1]), index + 1
    return None
