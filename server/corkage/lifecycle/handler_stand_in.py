"""Makes the copy of a handler's files stand in for its folder.

The copy has the code and what the handler read as it started. It reaches all else through links to the real folder.
"""

import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from corkage.servables.graphs.description import Graph, ModelCall, PythonCall
from corkage.storage.file_copy import FileCopy


def link_the_rest(copy: FileCopy, newcomers: Collection[Path]) -> None:
    """Blocks. It leaves out the data and the modules that have been added since, which may be what is broken."""
    for folder in copy.folders:
        with suppress(OSError):
            for entry in folder.iterdir():
                is_new = entry.suffix == ".py" or entry in newcomers
                if not is_new and not os.path.lexists(link := copy.place_of(entry)):
                    link.symlink_to(entry)


def hand_back_written_files(copy: FileCopy) -> None:
    """Blocks. What the handler has written in the copy moves to the real folder, if that is still there."""
    for file in copy.written_to():
        with suppress(OSError):
            shutil.copyfile(copy.place_of(file), file)
            copy.leave_out([file])
    folders = copy.folders
    copied = {*folders, *(Path(os.path.abspath(file)) for file in copy.originals)}
    for folder in folders:
        for entry in copy.place_of(folder).glob("*"):
            if not entry.is_symlink() and (original := copy.original_of(entry)) not in copied:
                with suppress(OSError):
                    _move(entry, original)


def graph_within(copy: FileCopy, graph: Graph) -> Graph:
    def moved(call: ModelCall | PythonCall) -> ModelCall | PythonCall:
        if isinstance(call, ModelCall):
            return call
        path = copy.place_of(call.path)
        return call._replace(path=path, kwargs=call.kwargs | {"base_path": str(path.parent)})

    return replace(graph, nodes=[replace(node, call=moved(node.call)) for node in graph.nodes])


def _move(entry: Path, original: Path) -> None:
    if entry.is_dir() and original.is_dir():
        shutil.copytree(entry, original, symlinks=True, dirs_exist_ok=True)
        shutil.rmtree(entry)
    else:
        shutil.move(entry, original)
