"""Imports a handler and the modules beside it from a snapshot that was taken when the servable was loaded.

A replacement process therefore runs the same code, whatever has been saved since, and never reads stale bytecode.
"""

import importlib.util
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, FileFinder, ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

ON_HANDLERS_PATH = os.path.join(os.path.dirname(__file__), "on_handlers_path")


def import_handler(path: str, sources: dict[str, bytes]) -> ModuleType:
    class SnapshotLoader(SourceFileLoader):
        def get_data(self, path: str) -> bytes:
            return sources[path] if path in sources else super().get_data(path)

        def path_stats(self, path: str) -> NoReturn:
            """Fails on purpose: without the source's stats, Python neither reads nor writes bytecode."""
            raise OSError

    class SnapshotFinder(FileFinder):
        def find_spec(self, fullname: str, target: ModuleType | None = None) -> ModuleSpec | None:
            """A module is also found if its file has been deleted."""
            if found := super().find_spec(fullname, target):
                return found
            stem = os.path.join(self.path, fullname.rpartition(".")[2])
            if file := next(filter(sources.__contains__, (f"{stem}/__init__.py", f"{stem}.py")), None):
                return importlib.util.spec_from_file_location(fullname, file, loader=SnapshotLoader(fullname, file))
            if stem not in folders:
                return None
            (namespace := ModuleSpec(fullname, None)).submodule_search_locations = [stem]
            return namespace

    def finder_for(folder: str) -> FileFinder:
        if folder not in folders:
            raise ImportError
        loaders: Any = [(ExtensionFileLoader, EXTENSION_SUFFIXES), (SnapshotLoader, [".py"])]
        return SnapshotFinder(folder, *loaders)

    folders = set(map(os.path.dirname, sources))
    sys.path_hooks.insert(0, finder_for)
    # The handler's folder goes last, as in OVMS, so that a `tokenize.py` in it does not hide the standard library's.
    sys.path.append(os.path.dirname(path))
    sys.path.insert(0, ON_HANDLERS_PATH)

    name = os.path.basename(path).removesuffix(".py")
    if (
        name in sys.modules
        or not name.isidentifier()
        or getattr(importlib.util.find_spec(name), "origin", path) != path
    ):
        name = "corkage_handler"
    loader = SnapshotLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
