"""Reads a folder of images a block at a time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import pyarrow as pa

from corkage.errors import CorkageError, without_surrogates
from corkage.tools.scoring.blocks import Block, Cells
from corkage_client.tables.batches import TableInputs
from corkage_client.tables.cells import takes_strings
from corkage_client.tables.frames import objects
from corkage_client.tables.matching import Ports

_IMAGE_SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jfif", ".jpe", ".png", ".webp", ".tif", ".tiff", ".bmp")
# These are images too, so the model has to answer or refuse each of them.
_IMAGE_SUFFIXES += (".gif", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".ppm", ".pgm", ".pbm", ".pnm")
# A request holds its files in memory, however quickly the model answers.
_FILES_IN_A_BLOCK = 32


class ImageSource:
    """The images in a folder and in its subfolders, in the order of their paths."""

    def __init__(self, folder: Path, ports: Ports) -> None:
        if len(ports) != 1 or not takes_strings(port := next(iter(ports.values()))):
            raise CorkageError("a folder suits only a model with one input, which takes images")
        self._folder, self._port = folder, port
        files = sorted(_visible_files(folder))
        self._names = [name for name in files if name.lower().endswith(_IMAGE_SUFFIXES)]
        if not self._names:
            raise CorkageError("it holds no JPEG, PNG, WebP, TIFF or BMP file")
        self.rows, others = len(self._names), [name for name in files if not name.lower().endswith(_IMAGE_SUFFIXES)]
        self.notes = [
            f"{len(others)} of its files are no images by their names, and are left out, such as {name}"
            for name in others[:1]
        ]

    def blocks(self) -> Iterator[Block]:
        for start in range(0, self.rows, _FILES_IN_A_BLOCK):
            names = self._names[start : start + _FILES_IN_A_BLOCK]
            kept = pa.record_batch({"file": list(map(without_surrogates, names))})
            paths = objects([self._folder / name for name in names])
            if self._port.datatype == "BYTES":
                paths = paths.reshape(-1, *[1] * (len(self._port.shape) - 1))
            yield Block(kept, TableInputs(Cells(kept, start, self._names.__getitem__), {}, {self._port.name: paths}))


def _visible_files(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> NoReturn:
        raise error

    for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
        # A link to a folder on the way here would lead round in a circle.
        above = {each.resolve() for each in (Path(parent), *Path(parent).parents)}
        folders[:] = [name for name in folders if name[0] != "." and Path(parent, name).resolve() not in above]
        yield from (os.path.relpath(os.path.join(parent, name), folder) for name in files if not name.startswith("."))
