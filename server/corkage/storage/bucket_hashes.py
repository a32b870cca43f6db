"""Checks a file against what its bucket states about the object."""

import base64
import hashlib
import hmac
import re
import urllib.request
from datetime import UTC, datetime, timedelta
from email.message import Message
from pathlib import Path
from urllib.parse import quote, urlencode

import obstore
from obstore.store import AzureStore, ObjectStore, S3Store

from corkage.storage.interface import StoredObject

_TIMEOUT_SECONDS = 20
_SIGNED_FOR = timedelta(minutes=10)


def damage_in(file: Path, store: ObjectStore, key: str, stated: StoredObject) -> str | None:
    """How the file differs from the object. One that was uploaded in parts may have only its size to go by."""
    if (size := file.stat().st_size) != stated.size:
        return f"it has {size} bytes, and not {stated.size}"
    if not size or not (md5 := _stated_md5(store, key, stated)):
        return None
    with file.open("rb") as content:
        actual = hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    return None if actual == md5 or _has_encrypted_tag(store, key) else f"its MD5 is {actual}, and not {md5}"


def _stated_md5(store: ObjectStore, key: str, stated: StoredObject) -> str | None:
    if isinstance(store, AzureStore):
        headers = _headers(_azure_url(store, key), {"If-Match": stated.tag or "*"})
        return base64.b64decode(headers.get("Content-MD5", "")).hex()
    tag = (stated.tag or "").strip('"').lower()
    return tag if re.fullmatch("[0-9a-f]{32}", tag) else None


def _has_encrypted_tag(store: ObjectStore, key: str) -> bool:
    """Under a key from KMS, an ETag looks like an MD5 and is none. No such object can be read anonymously."""
    if not isinstance(store, S3Store) or store.config.get("skip_signature"):
        return False
    return "kms" in _headers(obstore.sign(store, "HEAD", key, _SIGNED_FOR), {}).get("x-amz-server-side-encryption", "")


def _azure_url(store: AzureStore, key: str) -> str:
    config = store.config
    signature = _azure_signature(store) if "account_key" in config else config.get("sas_key", "").lstrip("?")
    return f"{config['endpoint'].rstrip('/')}/{config['container_name']}/{quote(key)}?{signature}"


def _azure_signature(store: AzureStore) -> str:
    """A shared access signature for reading blobs. obstore's own is wrong for a name that needs escaping."""
    expiry = f"{datetime.now(UTC) + _SIGNED_FOR:%Y-%m-%dT%H:%M:%SZ}"
    grant = {"sp": "r", "ss": "b", "srt": "o", "st": "", "se": expiry, "sip": "", "spr": "", "sv": "2019-12-12"}
    signed = "\n".join([store.config["account_name"], *grant.values(), ""])
    digest = hmac.digest(base64.b64decode(store.config["account_key"]), signed.encode(), "sha256")
    return urlencode({name: value for name, value in grant.items() if value} | {"sig": base64.b64encode(digest)})


def _headers(url: str, conditions: dict[str, str]) -> Message:
    """obstore does not pass on the headers that hold checksums and the kind of encryption."""
    request = urllib.request.Request(url, headers=conditions, method="HEAD")
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
        headers: Message = reply.headers
        return headers
