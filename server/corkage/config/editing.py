"""Adds, replaces or removes an entry of a config file. The rest stays as it was written, byte for byte."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from corkage.config.json_files import JsonFile, members
from corkage.errors import ConfigError, suggestion
from corkage.runtime.output_files import write_output

_LIST = "model_config_list"
_EMPTY = '{\n  "model_config_list": []\n}\n'


def require_unlisted(path: Path, name: str) -> None:
    if path.exists() and name in _names(JsonFile(path)):
        raise ConfigError(f"{path} already lists {name!r}; remove it first with --remove_from_config")


def add_entry(path: Path, settings: dict[str, Any]) -> None:
    with _locked(path) as target:
        if not target.exists():
            write_output(target, _EMPTY.encode())
        file = JsonFile(target)
        require_unlisted(path, settings["name"])
        text, start, spans = _list_in(file)
        newline = "\r\n" if "\r\n" in text else "\n"
        entry = json.dumps({"config": settings}, ensure_ascii=False)
        if spans:
            # Indent the new entry with the same whitespace that lies between the bracket and the first entry.
            position, addition = spans[-1][1], f",{text[start + 1 : spans[0][0]]}{entry}"
        else:
            position, addition = start + 1, f"{newline}    {entry}{newline}  "
        write_output(target, file.encoded(text[:position] + addition + text[position:]))


def replace_entry(path: Path, settings: dict[str, Any]) -> None:
    """The entry of that name keeps its place."""
    with _locked(path) as target:
        file = JsonFile(target)
        if settings["name"] not in (names := _names(file)):
            raise ConfigError(f"{path} no longer lists {settings['name']!r}")
        text, _, spans = _list_in(file)
        begin, end = spans[names.index(settings["name"])]
        entry = json.dumps({"config": settings}, ensure_ascii=False)
        write_output(target, file.encoded(text[:begin] + entry + text[end:]))


def remove_entry(path: Path, name: str) -> None:
    with _locked(path) as target:
        file = JsonFile(target)
        names = _names(file)
        if name not in names:
            raise ConfigError(f"{path} does not list {name!r}{suggestion(name, filter(None, names))}")
        text, start, spans = _list_in(file)
        kept = [index for index, listed in enumerate(names) if listed != name]
        # Each piece is a kept entry, with the comma and the whitespace before it.
        ends = [start + 1, *(end for _, end in spans)]
        pieces = [text[ends[index] : spans[index][1]] for index in kept]
        if kept and kept[0]:
            pieces[0] = pieces[0].partition(",")[2]
        rest = text[ends[-1] :] if kept else text[ends[-1] :].lstrip()
        write_output(target, file.encoded(text[: start + 1] + "".join(pieces) + rest))


def _names(file: JsonFile) -> list[str | None]:
    try:
        names = [entry["config"].get("name") for entry in file.parse()[_LIST][:]]
    except (TypeError, KeyError, AttributeError):
        raise ConfigError(
            f'{file.path}: expected {{"{_LIST}": [{{"config": {{...}}}}]}}; see `corkage check`'
        ) from None
    return [name if isinstance(name, str) else None for name in names]


def _list_in(file: JsonFile) -> tuple[str, int, list[tuple[int, int]]]:
    """The text, where the list's bracket is, and where each entry starts and ends."""
    text = file.text
    start = next(begin for key, begin, _ in members(text, text.index("{")) if key == _LIST)
    return text, start, [(begin, end) for _, begin, end in members(text, start)]


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    """Locks the file's folder, so that concurrent edits are not lost. Yields the real path, so a link stays a link."""
    target = path.resolve()
    try:
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield target
        finally:
            os.close(folder)
    except OSError as error:
        raise ConfigError(f"cannot rewrite {path}: {error.strerror}") from None
