"""`--list_models`, `--add_to_config` and `--remove_from_config`."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from corkage.config.editing import add_entry, remove_entry
from corkage.config.flags import only, validated
from corkage.config.model_settings import ModelSettings
from corkage.errors import UsageError
from corkage.formats.discovery import find_models
from corkage.formats.locations import open_storage
from corkage.storage.interface import is_remote

# These keys stay strings. Other flags are written as JSON values if they parse as JSON.
_TEXT_KEYS = ("name", "base_path", "mean", "scale", "graph_path", "subconfig", "python", "source_model")


def list_models(given: dict[str, Any]) -> None:
    if "model_repository_path" not in given:
        raise UsageError("--list_models needs --model_repository_path")
    root, _ = open_storage(given["model_repository_path"], None).list_root(force=True)
    for name in sorted({name for name, _ in find_models(root)}):
        print(name)


def add_to_config(given: dict[str, Any]) -> None:
    config_path = _config_path(given)
    settings = only(ModelSettings, given)
    repository = given.get("model_repository_path")
    if ("source_model" in settings) == ("base_path" in settings) and not (repository and "base_path" not in settings):
        raise UsageError("--add_to_config needs one of --model_path, --source_model and --model_repository_path")
    validated(ModelSettings, settings)
    entry = {"name": settings["name"]}
    if "source_model" not in settings:
        path = settings.pop("base_path", None) or f"{str(repository).rstrip('/')}/{settings['name']}"
        entry["base_path"] = _as_seen_from(config_path, path)
    if os.path.exists(settings.get("python", "")):
        settings["python"] = _as_seen_from(config_path, settings["python"])
    add_entry(config_path, entry | {key: _as_json(key, value) for key, value in settings.items()})
    print(f"Added {settings['name']!r} to {config_path}")


def remove_from_config(given: dict[str, Any]) -> None:
    config_path = _config_path(given)
    remove_entry(config_path, given["name"])
    print(f"Removed {given['name']!r} from {config_path}")


def _config_path(given: dict[str, Any]) -> Path:
    repository = os.environ.get("OVMS_MODEL_REPOSITORY_PATH")
    path = given.get("config_path") or (repository and f"{repository}/config.json")
    if not path or "name" not in given:
        raise UsageError(f"--{given['mode']} needs --model_name and --config_path")
    return Path(path, "config.json") if os.path.isdir(path) else Path(path)


def _as_seen_from(config_path: Path, path: str) -> str:
    """The path to write into the config file, where a relative path starts at the file's folder.

    A relative path that exists only from the current folder is rewritten to start there.
    """
    if is_remote(path) or os.path.isabs(path) or (config_path.parent / path).exists() or not os.path.exists(path):
        return path
    return os.path.relpath(path, config_path.parent)


def _as_json(key: str, value: str) -> object:
    if key not in _TEXT_KEYS:
        with suppress(ValueError):
            return json.loads(value)
    return value
