"""config.json: the list of what to serve."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from corkage.config.fields import Section
from corkage.config.hub_settings import PULL_SETTINGS
from corkage.config.json_files import JsonFile, Location
from corkage.config.kind_settings import check_name
from corkage.config.model_settings import ModelSettings
from corkage.config.monitoring import Monitoring
from corkage.config.pipeline import Pipeline
from corkage.config.routing_settings import LoadingSettings
from corkage.config.server_settings import ServerSettings
from corkage.config.triton_config import TritonConfig
from corkage.config.unsupported import NO_CUSTOM_LOADERS
from corkage.errors import ConfigError

_MODELS, _GRAPHS, _PIPELINES = "model_config_list", "mediapipe_config_list", "pipeline_config_list"
_UNSUPPORTED_KEYS = {"custom_loader_config_list": NO_CUSTOM_LOADERS}


class ModelConfigItem(Section):
    config: ModelSettings

    @classmethod
    def refusal(cls, key: str) -> str:
        is_setting = key in ModelSettings.model_fields
        return 'a model\'s settings go inside {"config": {...}}' if is_setting else super().refusal(key)


class CustomNodeLibrary(Section):
    """Accepted so that the rest of the file applies. A pipeline that uses one fails to load."""

    name: str
    """The name of the library."""
    base_path: str
    """Its file, which is never read."""


class ConfigDocument(Section):
    """The config.json of Corkage."""

    unsupported_keys = _UNSUPPORTED_KEYS

    schema_url: str = Field(default="", alias="$schema")
    """Lets an editor check the file. The server ignores it."""
    model_config_list: list[ModelConfigItem]
    """The models. Each item is {"config": {...}}, with a model's settings inside."""
    mediapipe_config_list: list[ModelSettings] = Field(default_factory=list)
    """The graphs that a graph.pbtxt describes. Each item holds a model's settings directly."""
    pipeline_config_list: list[Pipeline] = Field(default_factory=list)
    """The pipelines."""
    custom_node_library_config_list: list[CustomNodeLibrary] = Field(default_factory=list)
    """OVMS's C libraries. The list is accepted, but a pipeline that uses one fails to load."""
    monitoring: Monitoring | None = None
    """The server reads this part only when it starts."""


@dataclass(frozen=True)
class ModelEntry:
    """One name that is to be served, with its settings, from whichever source asked for it."""

    settings: ModelSettings
    # A bad value makes this one entry fail to load, while the rest of the file applies.
    error: str | None = None
    # A pipeline has no folder of its own. Its `base_path` is the config file's.
    pipeline: Pipeline | None = None
    # This is added once the model's folder has been scanned.
    triton: TritonConfig = field(default_factory=TritonConfig)

    def with_loading_of(self, outer: LoadingSettings) -> "ModelEntry":
        settings = self.settings.with_loading_of(outer)
        return self if settings is self.settings else replace(self, settings=settings)


@dataclass
class Config:
    """What a config file asks for, and what is wrong with it."""

    entries: dict[str, ModelEntry] = field(default_factory=dict)
    locations: dict[str, Location] = field(default_factory=dict)
    monitoring: Monitoring | None = None
    warnings: list[str] = field(default_factory=list)
    # These are errors in the file's structure. The server applies nothing from a file that has any.
    problems: list[str] = field(default_factory=list)

    def require_valid(self) -> "Config":
        if self.problems:
            raise ConfigError("\n".join(self.problems))
        return self


def resolve_path(path: str, folder: Path) -> str:
    return path if "://" in path else str(folder.absolute() / path)


def resolve_python(python: str, folder: Path) -> str:
    """A bare name that is nothing in the folder, such as `python3.12`, is left for the PATH to find."""
    is_path = "/" in python or not shutil.which(python) or os.path.exists(folder / python)
    return str(folder.absolute() / os.path.expanduser(python)) if is_path else python


def in_hub_folder(settings: ModelSettings, hub_folder: str) -> ModelSettings:
    """For a `source_model`, whose `base_path` is the folder that it is fetched into. Raises ValueError."""
    if "://" in hub_folder:
        raise ValueError("source_model needs a local folder as --model_repository_path")
    return settings.model_copy(update={"base_path": resolve_path(f"{hub_folder}/{settings.source_model}", Path.cwd())})


def read_config(file: JsonFile, hub_folder: str = "") -> Config:
    """Raises ConfigError only if the file is not JSON. `hub_folder` is the server's, if it matters."""
    document = file.parse()
    if not isinstance(document, dict):
        twice = " (the JSON is itself within a JSON string)" if str(document).lstrip().startswith("{") else ""
        return Config(problems=[f"{file.path}:1: expected an object with a model_config_list{twice}"])
    config = Config()
    faults: dict[Location, list[str]] = {}
    try:
        ConfigDocument.model_validate(document)
    except ValidationError as failure:
        for error in failure.errors():
            message = f"{file.place(error['loc'])}: {error['msg']}"
            depth = 3 if error["loc"][:1] == (_MODELS,) else 2
            entry, within = error["loc"][:depth], error["loc"][depth:]
            faults.setdefault(entry, []).append(message)
            is_an_entry = len(entry) == depth and entry[0] in (_MODELS, _GRAPHS, _PIPELINES)
            if error["type"] != "value_error" or not is_an_entry or within == ("name",):
                config.problems.append(message)
    if not config.problems and document.get("monitoring") is not None:
        config.monitoring = Monitoring.model_validate(document["monitoring"])

    for location, given in _listed(document):
        if (name := _name_of(given)) is None:
            if not config.problems:
                config.problems.append(f"{file.place(location)}: expected an object with a name")
        elif name in config.entries:
            config.warnings.append(f"{file.place(location)}: {name!r} is listed twice; the first entry is used")
        else:
            config.locations[name] = location
            message = "\n".join(faults.get(location, ()))
            config.entries[name] = _entry(location[0], given, message or None, file.path.parent)
            if config.entries[name].settings.source_model:
                config.entries[name] = _from_the_hub(config, name, given, hub_folder or ServerSettings().hub_folder)
    return config


def _from_the_hub(config: Config, name: str, given: Any, hub_folder: str) -> ModelEntry:
    settings = config.entries[name].settings
    try:
        if given.get("base_path"):
            raise ValueError("source_model cannot be combined with base_path; see --model_repository_path")
        for other in (
            each.settings for each in config.entries.values() if each.settings.source_model == settings.source_model
        ):
            if keys := [key for key in ("task", *PULL_SETTINGS) if getattr(other, key) != getattr(settings, key)]:
                raise ValueError(f"it shares its folder with {other.name!r}, so both need the same {keys[0]}")
        return ModelEntry(in_hub_folder(settings, hub_folder))
    except ValueError as error:
        return ModelEntry(ModelSettings(name=name, base_path=settings.base_path), str(error))


def _listed(document: Any) -> Iterator[tuple[Location, Any]]:
    for key in (_MODELS, _GRAPHS, _PIPELINES):
        listed = document.get(key)
        for index, item in enumerate(listed if isinstance(listed, list) else []):
            if key == _MODELS:
                yield (key, index, "config"), item.get("config") if isinstance(item, dict) else None
            else:
                yield (key, index), item


def _name_of(given: Any) -> str | None:
    try:
        return check_name(given["name"])
    except (TypeError, KeyError, ValueError, AttributeError):
        return None


def _entry(kind: str | int, given: Any, error: str | None, folder: Path) -> ModelEntry:
    if kind == _PIPELINES:
        empty = {"name": given["name"], "inputs": [], "nodes": [], "outputs": []}
        settings = ModelSettings(name=given["name"], base_path=str(folder.absolute()))
        return ModelEntry(settings, error, Pipeline.model_validate(empty if error else given))
    if error:
        # Enough to find its versions, under which the fault is reported.
        given = {key: given[key] for key in ("name", "base_path", "graph_path") if isinstance(given.get(key), str)}
    settings = ModelSettings.model_validate(given).with_verify_inputs_from(folder)
    path = settings.base_path or (settings.name if kind == _GRAPHS or os.path.isdir(folder / settings.name) else ".")
    paths = {"base_path": resolve_path(path, folder)}
    if settings.python:
        paths["python"] = resolve_python(settings.python, folder)
    return ModelEntry(settings.model_copy(update=paths), error)
