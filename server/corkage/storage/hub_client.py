"""Lists and downloads from the hub, for `hf://` and for pulling alike. Errors are those of the hub's library."""

import hashlib
import re
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import HfHubHTTPError

_TIMEOUT_SECONDS = 15

# This is a commit, and the paths of its files.
HubListing = tuple[str, list[str]]


def model_info(repository: str, revision: str | None = None) -> hub.ModelInfo:
    return hub.model_info(repository, revision=revision, timeout=_TIMEOUT_SECONDS)


def is_offered(repository: str) -> bool:
    """Otherwise it is missing, private or gated."""
    try:
        if model_info(repository).gated:
            hub.auth_check(repository)
    except HfHubHTTPError as error:
        if error.response.status_code not in (401, 403, 404):
            raise
        return False
    return True


def list_files(repository: str, revision: str) -> HubListing:
    info = model_info(repository, revision)
    return str(info.sha), [file.rfilename for file in info.siblings or ()]


def download(repository: str, path: str, commit: str, **options: Any) -> Path:
    """A file from the library's cache is checked too, since whoever put it there may not have done so."""
    for is_again in (False, True):
        file = Path(hub.hf_hub_download(repository, path, revision=commit, force_download=is_again, **options))
        url = hub.hf_hub_url(repository, path, revision=commit)
        if not (damage := damage_in(file, path, linked_hash(file) or hub.get_hf_file_metadata(url).etag or "")):
            return file
        # In the cache the link stays, so that a start without the hub knows that the file is missing.
        file.resolve().unlink()
    raise OSError(damage)


def linked_hash(cached: Path) -> str:
    """The library's cache links to a file that is named after its hash. It is empty for a cache without links."""
    return cached.readlink().name if cached.is_symlink() else ""


def damage_in(file: Path, path: str, stated: str) -> str | None:
    """The hub states SHA-256 for a large file, and git's blob id for any other. A mirror's own tag says nothing."""
    if re.fullmatch("[0-9a-f]{64}", stated):
        digest = hashlib.sha256()
    elif re.fullmatch("[0-9a-f]{40}", stated):
        digest = hashlib.sha1(b"blob %d\0" % file.stat().st_size, usedforsecurity=False)
    else:
        return None
    with file.open("rb") as content:
        if hashlib.file_digest(content, lambda: digest).hexdigest() == stated:
            return None
    return f"{path} arrived damaged: its content does not have the hash {stated} that the hub states"


def failure_text(error: Exception) -> str:
    """One line, without the queries of URLs, which may hold signatures."""
    return " ".join(re.sub(r"\(Request ID: .*?\)|\?\S*", "", str(error)).split())[:400] or type(error).__name__
