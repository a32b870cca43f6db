"""Gives each process of a shadow the very files that the server has loaded."""

from collections.abc import Collection
from pathlib import Path

from corkage.engines.files import every_file
from corkage.errors import LoadError
from corkage.servables.loading import ModelLoadSpec
from corkage.serving.load_spec import LoadSpec
from corkage.storage.file_copy import FileCopy
from corkage.storage.fingerprints import fingerprint_of
from corkage.storage.interface import is_remote

FileStates = dict[Path, object]


def file_states(spec: LoadSpec) -> FileStates:
    """Blocks. It is empty for code, whose spec holds its text, and for files that are already a private copy."""
    if not isinstance(spec, ModelLoadSpec) or spec.is_private:
        return {}
    # A hard link to a download moves its change time, which is the first part of a fingerprint.
    start = 1 if is_remote(spec.settings.base_path) else 0
    return {file: (fingerprint_of(str(file)) or ())[start:] for file in every_file(spec.path, spec.external_files)}


class ShadowFiles:
    """Copies of the models that a shadow runs, by the id of their load. Its methods block."""

    def __init__(self, cache_folder: Path) -> None:
        self._cache_folder = cache_folder
        self._copies: dict[int, FileCopy] = {}

    def pinned(self, load_id: int, spec: LoadSpec, loaded_from: FileStates) -> LoadSpec:
        """Raises LoadError if the files have changed before they could be copied."""
        if not isinstance(spec, ModelLoadSpec) or not loaded_from:
            return spec
        if load_id not in self._copies:
            try:
                copy = FileCopy(loaded_from, self._cache_folder)
            except OSError as error:
                raise LoadError(f"the files of {spec.settings.name!r} cannot be copied: {error.strerror}") from None
            if file_states(spec) != loaded_from:
                copy.close()
                raise LoadError(f"the files of {spec.settings.name!r} have changed since it was loaded")
            self._copies[load_id] = copy
        return spec._replace(path=self._copies[load_id].place_of(spec.path))

    def keep_only(self, load_ids: Collection[int]) -> None:
        for load_id in self._copies.keys() - set(load_ids):
            self._copies.pop(load_id).close()
