"""Reads a model's files into an OpenVINO graph."""

from pathlib import Path
from typing import Any

from corkage.engines.failures import plain_message
from corkage.engines.files import SAVED_MODEL, own_files, private_copy
from corkage.engines.openvino.core import core
from corkage.errors import UnreadableModel


def read_model(path: Path, external: list[str], *, mapped: bool = False, is_private: bool = False) -> Any:
    """`external` names the files that hold an ONNX model's weights."""
    # OpenVINO refuses weights that are links out of the model's folder, as they are in the hub's cache.
    has_links = any((path.parent / name).resolve() != path.parent.resolve() / name for name in (path.name, *external))
    if (mapped and not is_private) or (external and has_links):
        with private_copy(path, own_files(path, external)) as private:
            return _read(private, mapped)
    return _read(path, mapped)


def _read(file: Path, mapped: bool) -> Any:
    try:
        source = file.parent if file.name == SAVED_MODEL else file
        return core().read_model(str(source), config={"ENABLE_MMAP": mapped})
    except Exception as error:  # Each front end has exception classes of its own.
        raise UnreadableModel(f"OpenVINO cannot read {file.name}: {plain_message(error)}") from None
