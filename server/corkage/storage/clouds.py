"""Connects to a bucket, using the same environment variables as OVMS.

Without credentials, requests are anonymous. By default obstore would query the instance-metadata address instead.
"""

import json
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

from obstore.store import AzureStore, GCSStore, ObjectStore, S3Store

from corkage.errors import short_repr
from corkage.storage.aws_credentials import aws_config
from corkage.storage.interface import StorageError

_OPTIONS: dict[str, Any] = {
    # The default limit of 30 s on a whole request would end any large download.
    "client_options": {"allow_http": True, "connect_timeout": "5s", "read_timeout": "20s", "timeout": "24h"},
    # Few retries are needed, because the next poll tries again anyway.
    "retry_config": {"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
}
# obstore cannot use any other kind of file.
_GOOGLE_CREDENTIALS = ("service_account", "authorized_user")


def connect(location: str) -> tuple[ObjectStore, str]:
    """The bucket, and the path within it."""
    scheme, _, rest = location.partition("://")
    bucket, _, path = rest.strip("/").partition("/")
    if scheme == "gs":
        return _google(bucket), path
    if scheme == "az":
        return _azure(bucket), path
    endpoint = os.environ.get("S3_ENDPOINT")
    if ":" in bucket:
        endpoint, (bucket, _, path) = bucket, path.partition("/")
    return _s3(bucket, endpoint), path


def _s3(bucket: str, endpoint: str | None) -> ObjectStore:
    config: dict[str, Any] = aws_config() | ({"endpoint": _as_url(endpoint)} if endpoint else {})
    return S3Store(bucket, **config, **_OPTIONS)


def _google(bucket: str) -> ObjectStore:
    config: dict[str, Any] = {}
    if credentials := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        _check_google_credentials(credentials)
    else:
        config["skip_signature"] = True
    if endpoint := os.environ.get("STORAGE_EMULATOR_HOST"):
        config["base_url"] = _as_url(endpoint)
    return GCSStore(bucket, **config, **_OPTIONS)


def _check_google_credentials(path: str) -> None:
    try:
        kind = json.loads(Path(path).read_bytes())["type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a JSON object with a type"
        raise StorageError(f"GOOGLE_APPLICATION_CREDENTIALS: {path} cannot be read: {cause}") from None
    if kind not in _GOOGLE_CREDENTIALS:
        raise StorageError(
            f"GOOGLE_APPLICATION_CREDENTIALS: credentials of the type {short_repr(kind)} are not supported; use a "
            "service account's key or `gcloud auth application-default login`, or mount the bucket as a folder"
        )


def _azure(container: str) -> ObjectStore:
    pairs = (part.strip().partition("=") for part in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    given = {key.lower(): value for key, _, value in pairs}
    account, endpoint = given.get("accountname"), given.get("blobendpoint")
    if not account and not endpoint:
        raise StorageError("az:// needs AZURE_STORAGE_CONNECTION_STRING, with an AccountName or a BlobEndpoint")
    host = f"{account}.blob.{given.get('endpointsuffix', 'core.windows.net')}"
    config: dict[str, Any] = {
        # The account name is only needed for signing with a key.
        "account_name": account or "unnamed",
        "endpoint": endpoint or f"{given.get('defaultendpointsprotocol', 'https')}://{host}",
    }
    if key := given.get("accountkey"):
        config["account_key"] = key
    elif signature := given.get("sharedaccesssignature"):
        config["sas_key"] = signature
    else:
        config["skip_signature"] = True
    return AzureStore(container, **config, **_OPTIONS)


def _as_url(endpoint: str) -> str:
    """The endpoint as a URL. As in OVMS, one without a scheme means plain HTTP."""
    return (endpoint if "://" in endpoint else f"http://{endpoint}").rstrip("/")
