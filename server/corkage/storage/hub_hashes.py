"""Checks a file against the hash that the hub gives as its ETag."""

import hashlib
import re
from pathlib import Path

import huggingface_hub as hub


class DamagedDownload(Exception):
    def __init__(self, path: str, stated: str) -> None:
        super().__init__(f"{path} arrived damaged: its content does not have the hash {stated} that the hub states")


def stated_hash(repository: str, path: str, commit: str) -> str:
    return hub.get_hf_file_metadata(hub.hf_hub_url(repository, path, revision=commit)).etag or ""


def linked_hash(cached: Path) -> str:
    """The library's cache links to a file that is named after its hash. It is empty for a cache without links."""
    return cached.readlink().name if cached.is_symlink() else ""


def contradicts(file: Path, stated: str) -> bool:
    """The hub states SHA-256 for a large file, and git's blob id for any other. A mirror's own tag says nothing."""
    if re.fullmatch("[0-9a-f]{64}", stated):
        digest = hashlib.sha256()
    elif re.fullmatch("[0-9a-f]{40}", stated):
        digest = hashlib.sha1(b"blob %d\0" % file.stat().st_size, usedforsecurity=False)
    else:
        return False
    with file.open("rb") as content:
        return hashlib.file_digest(content, lambda: digest).hexdigest() != stated
