"""What `corkage check` looks at: the models of a config file, or those in a folder."""

import os
from pathlib import Path
from typing import NamedTuple

from corkage.config.config_file import Config, ModelEntry, read_config
from corkage.config.json_files import JsonFile
from corkage.config.kind_settings import check_name
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.config.triton_config import TRITON_CONFIG
from corkage.formats.discovery import find_models, is_one_model
from corkage.formats.locations import open_storage
from corkage.formats.table import names_a_file
from corkage.storage.interface import Folder, StorageError, is_remote


class CheckedModels(NamedTuple):
    location: str
    config: Config
    # A folder has no file.
    file: JsonFile | None

    def place(self, name: str) -> str:
        """Where a model is named, as a message begins."""
        if name not in self.config.entries:
            return f"{name}, in a subconfig"
        return f"{self.file.place(self.config.locations[name])} ({name})" if self.file else name


def find_subject(path: str | None, server: ServerSettings) -> CheckedModels:
    if not path and not server.config_path and server.model_repository_path:
        return _folder_subject(server.model_repository_path, server.cache_dir, may_be_one_model=False)
    location = path or str(server.config_path or "config.json")
    if Path(location).name == TRITON_CONFIG:
        location = os.path.dirname(location) or "."
    # A transformer's folder has a config.json too.
    if (own := Path(location, "config.json")).is_file() and JsonFile(own).mentions("model_config"):
        return _config_subject(own, server)
    is_model = names_a_file(location) and not is_config_file(Path(location))
    if is_remote(location) or Path(location).is_dir() or is_model:
        return _folder_subject(location, server.cache_dir, may_be_one_model=True)
    return _config_subject(Path(location), server)


def is_config_file(path: Path) -> bool:
    """XGBoost's models are JSON too."""
    return path.suffix.lower() == ".json" and not (path.is_file() and JsonFile(path).mentions("gradient_booster"))


def _config_subject(path: Path, server: ServerSettings) -> CheckedModels:
    file = JsonFile(path)
    return CheckedModels(str(path), read_config(file, server.hub_folder), file)


def _folder_subject(location: str, cache_dir: Path | None, *, may_be_one_model: bool) -> CheckedModels:
    base = location.rstrip("/") if is_remote(location) else os.path.abspath(location)
    root, file_name = open_storage(base, cache_dir).list_root(force=True)
    config = Config()
    if file_name or (may_be_one_model and is_one_model(root)):
        paths = [(Path(base).stem if file_name else Path(base).name, base)]
    else:
        found = [*find_models(root), *((name, name) for name in sorted(root.folders()) if _is_tritons(root, name))]
        paths = [(name, f"{base}/{path}") for name, path in found]
        if may_be_one_model and (others := sorted(name for name in root.files() if name.endswith(".json"))):
            config.warnings.append(f"no config was read; if {' or '.join(others[:5])} is one, check that file")
    for name, path in paths:
        try:
            config.entries.setdefault(name, ModelEntry(ModelSettings(name=check_name(name), base_path=path)))
        except ValueError as error:
            config.warnings.append(f"passed over: {error}")
    if not config.entries:
        raise StorageError(f"{location} holds no config.json and no model, such as NAME/1/model.onnx")
    return CheckedModels(location, config, None)


def _is_tritons(root: Folder, name: str) -> bool:
    """The server passes over a folder with no version, but its owner has to hear of it. An ensemble often has none."""
    try:
        return TRITON_CONFIG in root.child(name).files()
    except StorageError:
        return False
