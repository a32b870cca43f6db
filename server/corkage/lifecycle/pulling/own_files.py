"""Carries what a user has put into a pulled folder over to the download that replaces it."""

import filecmp
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from corkage.engines.files import MODEL_SUFFIXES, PULLED_FILE, is_gguf, is_model_file
from corkage.formats.format import Place
from corkage.formats.task_files import task_graph_files
from corkage.storage.local import LocalFolder
from corkage.tasks.graph_file import GRAPH_FILE

log = logging.getLogger(__name__)

_SET_ASIDE = ".replaced"
_WEIGHTS = (*filter(None, MODEL_SUFFIXES.values()), ".onnx_data", ".onnx.data")


def record_pulled_files(ready: Path) -> None:
    (ready / PULLED_FILE).write_text(json.dumps({name: _digest(ready / name) for name in _files_in(ready)}, indent=1))


def was_pulled_since(folder: Path, moment: float) -> bool:
    return (record := folder / PULLED_FILE).is_file() and record.stat().st_mtime > moment


def carry_over(old: Path, ready: Path) -> None:
    """Leaves the old folder as it is, so that a pull which is stopped loses nothing.

    Only a file that an earlier pull made is dropped. One that is in the new model's way goes to a hidden folder.
    """
    pulled, fetched, new_model = _read_record(old), set(_files_in(ready)), _served_file(ready)
    aside = next(path for number in count(1) if not (old / (path := f"{_SET_ASIDE}/{number}")).exists())
    in_the_way = []
    # A model's weights decide whether its file counts, so they come first.
    for name in sorted(set(_files_in(old)) - {PULLED_FILE}, key=lambda name: (is_model_file(name), name)):
        file, place = old / name, ready / name
        if _was_pulled(file, name, pulled) or (pulled is None and name in fetched and _is_of_a_model(name)):
            continue
        if name in fetched and file.is_file() and filecmp.cmp(file, place, shallow=False):
            continue
        is_added = name not in (pulled or ())
        if name in fetched and pulled is not None and is_added and not _is_of_a_model(name):
            log.info("Keeping your own %s, although the hub now has one too", name)
            place.unlink()
        # openvino-genai takes its tokenizer and its other parts by these names, so an old one would meet new weights.
        is_stale = (not is_added or pulled is None) and file.name.startswith("openvino_")
        if is_stale or os.path.lexists(place) or any(parent.is_file() for parent in place.parents):
            in_the_way.append(name)
            continue
        _link(file, place)
        if _is_of_a_model(name) and _served_file(ready) != new_model:
            place.unlink()
            in_the_way.append(name)
    for name in in_the_way:
        _link(old / name, ready / aside / name)
    if in_the_way:
        log.warning("These were in the new download's way, and are now in %s: %s", old / aside, ", ".join(in_the_way))
    for folder, _, _ in os.walk(old):
        if (counterpart := ready / Path(folder).relative_to(old)).is_dir():
            shutil.copymode(folder, counterpart)


def _read_record(folder: Path) -> dict[str, str] | None:
    """None for a folder without a usable record, in which any file may be the user's."""
    try:
        return dict(json.loads((folder / PULLED_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def _was_pulled(file: Path, name: str, pulled: dict[str, str] | None) -> bool:
    return pulled is not None and name in pulled and file.is_file() and _digest(file) == pulled[name]


def _is_of_a_model(name: str) -> bool:
    return is_model_file(name) or is_gguf(name) or name.endswith(_WEIGHTS)


def _served_file(folder: Path) -> str | None:
    files = task_graph_files(Place(LocalFolder(str(folder))), GRAPH_FILE)
    return files.main if files else None


def _files_in(folder: Path) -> Iterator[str]:
    """A link to a folder counts as a file."""
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name).relative_to(folder).as_posix() for name in (*files, *links))


def _link(file: Path, place: Path) -> None:
    """A hard link costs nothing, and keeps the file's owner and mode. Not every file system or owner allows one."""
    place.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, place, follow_symlinks=False)
    except OSError:
        shutil.copy2(file, place, follow_symlinks=False)


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
