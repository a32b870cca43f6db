"""Finds S3's credentials and region in the order of AWS's own tools. obstore reads variables, but no profile."""

import configparser
import json
import os
from datetime import datetime
from typing import Any
from urllib.request import ProxyHandler, Request, build_opener

from corkage.storage.interface import StorageError

_KEYS = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_WEB_IDENTITY = ("web_identity_token_file", "role_arn", "role_session_name")
# AWS's tools take these before a container's identity, so passing over them would sign as someone else.
_UNSUPPORTED = ("role_arn", "sso_session", "sso_start_url", "credential_process", "login_session")


def aws_config() -> dict[str, Any]:
    """The settings that obstore needs besides those that it finds in the environment."""
    name = os.environ.get("AWS_PROFILE")
    has_keys = _are_set("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
    profile = _read_profile(name) if name else {}
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or profile.get("region")
    config: dict[str, Any] = {"region": region} if region else {}

    if has_keys or (_are_set("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN") and "role_arn" not in profile):
        return config
    if profile.get("web_identity_token_file") and profile.get("role_arn"):
        return config | {key: profile[key] for key in _WEB_IDENTITY if key in profile}
    if "role_arn" not in profile and all(map(profile.get, _KEYS[:2])):
        return config | {key.removeprefix("aws_"): profile[key] for key in _KEYS if key in profile}
    if unsupported := [key for key in _UNSUPPORTED if key in profile]:
        raise StorageError(
            f"AWS_PROFILE: the profile {name!r} uses {unsupported[0]}, which is not supported; "
            "set the variables that `aws configure export-credentials --format env` prints"
        )
    if _are_set("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") or _are_set(
        "AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"
    ):
        return config
    if _are_set("AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        return config | {"credential_provider": _ask_container_agent}
    if name:
        raise StorageError(f"AWS_PROFILE: {' and '.join(_profile_files())} have no keys for the profile {name!r}")
    return config | {"skip_signature": True}


def _ask_container_agent() -> dict[str, Any]:
    """obstore does this itself only if the agent's token is in a file."""
    token = os.environ.get("AWS_CONTAINER_AUTHORIZATION_TOKEN")
    request = Request(
        os.environ["AWS_CONTAINER_CREDENTIALS_FULL_URI"], headers={"Authorization": token} if token else {}
    )
    with build_opener(ProxyHandler({})).open(request, timeout=5) as reply:
        given = json.load(reply)
    keys = {"access_key_id": given["AccessKeyId"], "secret_access_key": given["SecretAccessKey"]}
    return keys | {"token": given["Token"], "expires_at": datetime.fromisoformat(given["Expiration"])}


def _are_set(*variables: str) -> bool:
    return all(map(os.environ.get, variables))


def _profile_files() -> list[str]:
    return [
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ]


def _read_profile(name: str) -> dict[str, str]:
    files = configparser.RawConfigParser(strict=False)
    try:
        files.read(map(os.path.expanduser, _profile_files()), "utf-8-sig")
    except (configparser.Error, UnicodeError):
        # The parser's message is not passed on, because it quotes lines that may hold secrets.
        raise StorageError(f"AWS_PROFILE: {' or '.join(_profile_files())} is malformed") from None
    sections = [files[section] for section in (f"profile {name}", name) if section in files]
    return {key: value for section in sections for key, value in section.items()}
