"""Connects to a bucket, using the same environment variables as OVMS.

Without credentials, requests are anonymous. By default obstore would query the instance-metadata address instead.
"""

import configparser
import os
from datetime import timedelta
from typing import Any

from obstore.store import AzureStore, GCSStore, ObjectStore, S3Store

from corkage.repository.storage.interface import StorageError

_OPTIONS: dict[str, Any] = {
    # The default limit of 30 s on a whole request would end any large download.
    "client_options": {"allow_http": True, "connect_timeout": "5s", "read_timeout": "20s", "timeout": "24h"},
    # Few retries are needed, because the next poll tries again anyway.
    "retry_config": {"max_retries": 2, "retry_timeout": timedelta(seconds=10)},
}
# If one of these groups of variables is set, obstore finds the pod's or the task's identity by itself.
_AWS_IDENTITIES = (
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
)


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
    config: dict[str, Any] = {}
    if endpoint:
        config["endpoint"] = _as_url(endpoint)
    if not _are_set("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        if profile := os.environ.get("AWS_PROFILE"):
            config |= _aws_profile(profile)
        elif not any(_are_set(*variables) for variables in _AWS_IDENTITIES):
            config["skip_signature"] = True
    return S3Store(bucket, **config, **_OPTIONS)


def _are_set(*variables: str) -> bool:
    return all(map(os.environ.get, variables))


def _aws_profile(name: str) -> dict[str, str]:
    files = configparser.RawConfigParser(strict=False)
    paths = [
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ]
    try:
        files.read(map(os.path.expanduser, paths), "utf-8-sig")
    except (configparser.Error, UnicodeError):
        # The parser's message is not passed on, because it quotes lines that may hold secrets.
        raise StorageError(f"AWS_PROFILE: {' or '.join(paths)} is malformed") from None
    profile = {
        key: value for section in (f"profile {name}", name) if section in files for key, value in files[section].items()
    }
    if not profile.get("aws_access_key_id") or not profile.get("aws_secret_access_key"):
        raise StorageError(f"AWS_PROFILE: {paths[1]} has no keys for the profile {name!r}")
    if "AWS_REGION" in os.environ:
        profile.pop("region", None)
    wanted = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "region")
    return {key.removeprefix("aws_"): profile[key] for key in wanted if key in profile}


def _google(bucket: str) -> ObjectStore:
    config: dict[str, Any] = {} if os.environ.get("GOOGLE_APPLICATION_CREDENTIALS") else {"skip_signature": True}
    if endpoint := os.environ.get("STORAGE_EMULATOR_HOST"):
        config["base_url"] = _as_url(endpoint)
    return GCSStore(bucket, **config, **_OPTIONS)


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
