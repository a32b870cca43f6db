"""config.json: the list of what to serve."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from corkage.config.fields import Section
from corkage.config.json_files import JsonFile, Location
from corkage.config.model_settings import ModelSettings, check_name
from corkage.errors import ConfigError

_UNSUPPORTED_KEYS = {
    "custom_loader_config_list": "custom loaders are not supported; put the model's files in a folder or a bucket",
    "custom_node_library_config_list": "C custom nodes are not supported",
    "mediapipe_config_list": "graphs are not supported",
    "pipeline_config_list": "pipelines are not supported",
    "monitoring": "metrics are not supported",
}


class ModelEntry(Section):
    config: ModelSettings

    @classmethod
    def refusal(cls, key: str) -> str:
        is_setting = key in ModelSettings.model_fields
        return 'a model\'s settings go inside {"config": {...}}' if is_setting else super().refusal(key)


class ConfigDocument(Section):
    """The config.json of Corkage."""

    schema_url: str = Field(default="", alias="$schema")
    """Lets an editor check the file. The server ignores it."""
    model_config_list: list[ModelEntry]

    @classmethod
    def refusal(cls, key: str) -> str:
        return _UNSUPPORTED_KEYS.get(key) or super().refusal(key)


@dataclass(frozen=True)
class Entry:
    settings: ModelSettings
    # A bad value makes this one entry fail to load, while the rest of the file applies.
    fault: str | None = None


@dataclass
class Config:
    entries: dict[str, Entry] = field(default_factory=dict)
    locations: dict[str, Location] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Faults in the file's structure. The server applies nothing from a file that has any.
    problems: list[str] = field(default_factory=list)

    def require_sound(self) -> "Config":
        if self.problems:
            raise ConfigError("\n".join(self.problems))
        return self


def resolve_path(path: str, folder: Path) -> str:
    return path if "://" in path else str(folder.absolute() / path)


def read_config(file: JsonFile) -> Config:
    """Raises ConfigError only if the file is not JSON."""
    document = file.parse()
    config = Config()
    faults: dict[Location, list[str]] = {}
    try:
        ConfigDocument.model_validate(document)
    except ValidationError as failure:
        for error in failure.errors():
            message = f"{file.place(error['loc'])}: {error['msg']}"
            entry = error["loc"][:3]
            faults.setdefault(entry, []).append(message)
            is_bad_value = error["type"] == "value_error" and len(entry) == 3 and error["loc"][3:] != ("name",)
            if not is_bad_value:
                config.problems.append(message)

    listed = document.get("model_config_list") if isinstance(document, dict) else None
    for index, item in enumerate(listed if isinstance(listed, list) else []):
        location = ("model_config_list", index, "config")
        given = item.get("config") if isinstance(item, dict) else None
        if (name := _name_of(given)) is None:
            if not config.problems:
                config.problems.append(f"{file.place(location)}: expected an object with a name")
        elif name in config.entries:
            config.warnings.append(f"{file.place(location)}: {name!r} is listed twice; the first entry is used")
        else:
            config.locations[name] = location
            config.entries[name] = _entry(given, faults.get(location), file.path.parent)
    return config


def _name_of(given: Any) -> str | None:
    try:
        return check_name(given["name"])
    except (TypeError, KeyError, ValueError, AttributeError):
        return None


def _entry(given: Any, faults: list[str] | None, folder: Path) -> Entry:
    if faults:
        # Enough to find its versions, under which the fault is reported.
        given = {key: given[key] for key in ("name", "base_path") if isinstance(given.get(key), str)}
    settings = ModelSettings.model_validate(given)
    path = settings.base_path or (settings.name if (folder / settings.name).is_dir() else ".")
    return Entry(settings.model_copy(update={"base_path": resolve_path(path, folder)}), "\n".join(faults or ()) or None)
