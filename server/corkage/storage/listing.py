"""Lists the objects of a bucket, and passes over the keys that name no file.

One key with `//`, `/./` or `/../` in it makes obstore fail the whole listing that it is in.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import obstore
from obstore.exceptions import InvalidPathError
from obstore.store import ObjectStore

from corkage.storage.interface import PartlyListed, StoredObject, Unlistable

_Listing = dict[str, Hashable]


class Lister:
    """Lists folders of one bucket, and keeps a warning for each in which it has passed over something."""

    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self.warnings: list[str] = []

    def objects(self, prefix: str, *, recursive: bool) -> _Listing:
        """Each object's fingerprint, by its path below the prefix."""
        listing = self._everything(prefix) if recursive else self._one_level(prefix)[0]
        # obstore drops the slash that ends a folder's marker, so the prefix's own marker no longer starts with it.
        return {path.removeprefix(prefix): each for path, each in listing.items() if path.startswith(prefix)}

    def _everything(self, prefix: str) -> _Listing:
        try:
            return _fingerprints(obstore.list(self._store, prefix).collect())
        except InvalidPathError:
            listing, folders = self._one_level(prefix)
            for folder in folders:
                listing |= self._everything(f"{folder}/")
            return listing

    def _one_level(self, prefix: str) -> tuple[_Listing, Iterable[str]]:
        """The folder's objects, and the folders below it whose objects are not among those."""
        try:
            listed = obstore.list_with_delimiter(self._store, prefix)
            return _fingerprints(listed["objects"]), listed["common_prefixes"]
        except InvalidPathError as error:
            self.warnings.append(f"passed over keys that name no file: {_cause(error)}")
            gap = PartlyListed(_refusal(prefix, error))
        try:
            # A slash and a dot sort before every digit and letter, so a listing that starts at 0 misses such keys.
            return _fingerprints(obstore.list(self._store, prefix, offset=f"{prefix}0").collect()) | {prefix: gap}, []
        except InvalidPathError as error:
            return {prefix: Unlistable(_refusal(prefix, error))}, []


def _refusal(prefix: str, error: InvalidPathError) -> str:
    return f"the folder {prefix} cannot be listed until this key is renamed or deleted: {_cause(error)}"


def _cause(error: InvalidPathError) -> str:
    return str(error).partition("\n")[0].removeprefix("Encountered object with invalid path: ")


def _fingerprints(objects: Iterable[Any]) -> _Listing:
    """A marker such as `model.onnx/` has the same path here as the file `model.onnx`, so the larger one counts."""
    by_size = sorted(objects, key=lambda each: each["size"])
    return {each["path"]: StoredObject(each["size"], each["e_tag"], each["last_modified"]) for each in by_size}
