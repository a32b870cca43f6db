"""Settings as flags give them, on the command line or as the keywords of `Server`."""

from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from corkage.config.config_file import in_hub_folder, resolve_path, resolve_python
from corkage.config.fields import Section
from corkage.config.hub_settings import HubSettings
from corkage.config.model_settings import ModelSettings
from corkage.config.routing_settings import LOADING_SETTINGS
from corkage.config.server_settings import ServerSettings
from corkage.config.unsupported import UNSUPPORTED_KEYS
from corkage.errors import UsageError, suggestion

Settings = TypeVar("Settings", bound=Section)

_MODEL_FLAG_NAMES = {"name": "model_name", "base_path": "model_path"}
_OF_THE_PROCESS = dict.fromkeys(
    ["log_level", "log_path", "log_format"], 'logging belongs to your program; configure the logger "corkage"'
)


def flag_for(key: str) -> str:
    return f"--{_MODEL_FLAG_NAMES.get(key, key)}"


def only(settings: type[Section], given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key in settings.model_fields}


def validated(settings: type[Settings], given: dict[str, Any]) -> Settings:
    try:
        return settings.model_validate(only(settings, given))
    except ValidationError as failure:
        problems = [
            ": ".join(
                [
                    *map(flag_for, map(str, error["loc"][:1])),
                    *[part for part in error["loc"][1:] if isinstance(part, str)],
                    error["msg"],
                ]
            )
            for error in failure.errors()
        ]
        raise UsageError("\n".join(problems)) from None


def serving_settings(given: dict[str, Any]) -> tuple[ServerSettings, ModelSettings | None]:
    """The server's settings, and the one model that the flags name, if they do."""
    server = validated(ServerSettings, given)
    if server.port is None and server.rest_port is None:
        raise UsageError("at least one of --port and --rest_port is needed")
    model_flags = only(ModelSettings, given)
    if given.get("source_model"):
        return server, source_model_settings(server, given)
    validated(HubSettings, given)
    if model_flags.keys() <= set(LOADING_SETTINGS):
        if not server.config_path and not server.model_repository_path:
            raise UsageError(
                "nothing to serve: give --model_name and --model_path, --source_model, --config_path, "
                "or --model_repository_path"
            )
        return server, None
    if server.config_path:
        flags = ", ".join(flag_for(key) for key in model_flags if key not in LOADING_SETTINGS)
        raise UsageError(f"{flags} cannot be combined with --config_path; put each model's settings in the file")
    if "name" not in model_flags or not (model_flags.get("base_path") or server.model_repository_path):
        raise UsageError("one model needs both --model_name and --model_path")
    path = model_flags.get("base_path") or f"{server.model_repository_path}/{model_flags['name']}"
    return server, validated(ModelSettings, entry_at(path, given))


def entry_at(path: str, given: dict[str, Any]) -> dict[str, Any]:
    """The config entry that the flags make for the model at a path. Unless they name it, it is named after the path."""
    location = resolve_path(path, Path.cwd())
    entry = {"name": Path(location).stem.strip(". ") or "model", "base_path": location} | only(ModelSettings, given)
    if entry.get("python"):
        entry["python"] = resolve_python(str(entry["python"]), Path.cwd())
    return entry | {"base_path": location}


def source_model_settings(server: ServerSettings, given: dict[str, Any]) -> ModelSettings:
    """The settings of `--source_model`, whose `base_path` is the folder that it is fetched into."""
    if clash := {"base_path", "config_path"} & given.keys():
        raise UsageError(f"--source_model cannot be combined with {flag_for(min(clash))}; see --model_repository_path")
    source = validated(HubSettings, given).source_model
    try:
        return in_hub_folder(validated(ModelSettings, {"name": source} | given), server.hub_folder)
    except ValueError as error:
        raise UsageError(f"--{error}") from None


def settings_from_keywords(keywords: dict[str, Any]) -> tuple[ServerSettings, ModelSettings | None]:
    keys = {flag_for(key)[2:]: key for key in (*ModelSettings.model_fields, *ServerSettings.model_fields)}
    for keyword in keywords:
        if reason := (UNSUPPORTED_KEYS | _OF_THE_PROCESS).get(keyword):
            raise UsageError(f"{keyword}: {reason}")
        if keyword not in keys:
            raise UsageError(f"unknown keyword {keyword}{suggestion(keyword, keys)}")
    return serving_settings({keys[keyword]: value for keyword, value in keywords.items()})
