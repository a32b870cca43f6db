"""What `corkage check` looks at: the models of a config file, or those in a folder."""

import os
from pathlib import Path
from typing import NamedTuple

from corkage.config.config_file import Config, ModelEntry, read_config
from corkage.config.json_files import JsonFile
from corkage.config.kind_settings import check_name
from corkage.config.model_settings import ModelSettings
from corkage.config.triton_config import TRITON_CONFIG
from corkage.formats.discovery import find_models, is_one_model
from corkage.formats.locations import open_storage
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


def config_subject(path: Path) -> CheckedModels:
    file = JsonFile(path)
    return CheckedModels(str(path), read_config(file), file)


def folder_subject(location: str, cache_dir: Path | None, *, may_be_one_model: bool) -> CheckedModels:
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
