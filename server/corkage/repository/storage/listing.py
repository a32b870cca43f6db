"""Lists the objects of a bucket, and passes over the keys that name no file.

One key with `//`, `/./` or `/../` in it makes obstore fail the whole listing that it is in.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import obstore
from obstore.exceptions import InvalidPathError
from obstore.store import ObjectStore

from corkage.repository.storage.interface import Unlistable

_Listing = dict[str, Hashable]


def list_objects(store: ObjectStore, prefix: str, *, recursive: bool) -> _Listing:
    """Each object's fingerprint, by its path below the prefix."""
    listing = _everything(store, prefix) if recursive else _one_level(store, prefix)[0]
    # obstore drops the slash that ends a folder's marker, so the prefix's own marker no longer starts with it.
    return {path.removeprefix(prefix): each for path, each in listing.items() if path.startswith(prefix)}


def _everything(store: ObjectStore, prefix: str) -> _Listing:
    try:
        return _fingerprints(obstore.list(store, prefix).collect())
    except InvalidPathError:
        listing, folders = _one_level(store, prefix)
        for folder in folders:
            listing |= _everything(store, f"{folder}/")
        return listing


def _one_level(store: ObjectStore, prefix: str) -> tuple[_Listing, Iterable[str]]:
    """The folder's objects, and the folders below it whose objects are not among those."""
    try:
        listed = obstore.list_with_delimiter(store, prefix)
        return _fingerprints(listed["objects"]), listed["common_prefixes"]
    except InvalidPathError:
        pass
    try:
        # A slash and a dot sort before every digit and letter, so a listing that starts at 0 misses such keys.
        return _fingerprints(obstore.list(store, prefix, offset=f"{prefix}0").collect()), []
    except InvalidPathError as error:
        cause = str(error).partition("\n")[0]
        return {prefix: Unlistable(f"the folder {prefix} cannot be listed; rename or delete this key. {cause}")}, []


def _fingerprints(objects: Iterable[Any]) -> _Listing:
    return {each["path"]: (each["size"], each["e_tag"]) for each in objects}
