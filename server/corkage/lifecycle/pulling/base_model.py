"""An export on the hub often lacks the files that say how to pool, and names the model that has them."""

import hashlib
import logging
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from pydantic import Field

from corkage.config.task_settings import EmbeddingSettings
from corkage.errors import LoadError
from corkage.formats.format import Place
from corkage.formats.task_files import text_fingerprints
from corkage.storage.hub_client import failure_text, is_offered, model_info
from corkage.storage.hub_repository import HubRepository
from corkage.tasks import model_folder as files
from corkage.tasks.model_folder import JsonObject, read_json

log = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PYTORCH_WEIGHTS = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)")
_OF_TRANSFORMERS = (files.CONFIG, files.TOKENIZER, files.TOKENIZER_CONFIG)


class _Identity(JsonObject):
    """What an export shares with the model that it was made from."""

    name_or_path: str | None = Field(default=None, alias="_name_or_path", exclude=True)
    model_type: str | None = None
    hidden_size: int | None = None
    num_hidden_layers: int | None = None
    vocab_size: int | None = None


def needs_base_model(folder: Path, settings: EmbeddingSettings) -> bool:
    """For an embedding model."""
    is_stated = (folder / files.MODULES).is_file() or (folder / files.USUAL_POOLING_FOLDER / files.CONFIG).is_file()
    return not is_stated and None in (settings.pooling, settings.normalize, settings.max_length)


def add_base_model_files(name: str, revision: str | None, folder: Path) -> list[str]:
    """`folder` has the JSON files of the repository `name`. Gives the paths that it adds there. Raises LoadError."""
    own = read_json(folder / files.CONFIG, _Identity) or _Identity()
    try:
        # `_name_or_path` is often a folder on the exporter's machine.
        if not (base := _declared_base(name, revision, own)) or not is_offered(base):
            return []
        repository = HubRepository(base)
        paths = list(text_fingerprints(Place(repository.root)))
        if not {files.MODULES, files.CONFIG} <= set(paths):
            return []
        added = [path for path in paths if path not in _OF_TRANSFORMERS and not (folder / path).exists()]
        with tempfile.TemporaryDirectory() as downloads:
            repository.download([files.CONFIG, *added], Path(downloads))
            if (read_json(Path(downloads, files.CONFIG), _Identity) or _Identity()).model_dump() != own.model_dump():
                log.warning("%s names %s as its base model, but that has another architecture", name, base)
                return []
            _copy(added, Path(downloads), folder)
    except Exception as error:  # The library lets its HTTP client's exceptions through.
        raise LoadError(
            f"{name} does not say how to pool, and its base model cannot be looked up: {failure_text(error)}. "
            "To do without that, set pooling, normalize and max_length"
        ) from None
    log.info("%s does not say how to pool, so it gets the settings of its base model %s", name, base)
    return added


def with_base_model_files(location: str, commit: str, folder: Path, cache_folder: Path) -> Path:
    """For an `hf://` location, whose own folder is the hub library's. A later start needs no hub."""
    name = "/".join(location.removeprefix("hf://").partition("@")[0].split("/")[:2])
    own = [path for path in files.TEXT_FILES if path != files.TOKENIZER and (folder / path).is_file()]
    # One commit may hold several models, each with files of its own.
    key = hashlib.sha256(b"\0".join([f"{name}@{commit}".encode(), *((folder / path).read_bytes() for path in own)]))
    if not (kept := cache_folder / "base_models" / key.hexdigest()[:32]).is_dir():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=kept.parent) as staging:
            (draft := Path(staging, "draft")).mkdir()
            _copy(own, folder, draft)
            add_base_model_files(name, commit, draft)
            try:
                draft.rename(kept)
            except OSError:
                # Servers may share the cache, and another may have been quicker.
                if not kept.is_dir():
                    raise
    return kept


def _declared_base(name: str, revision: str | None, own: _Identity) -> str | None:
    """None for a model that was trained further or merged, since that may pool in another way than its base."""
    info = model_info(name, revision)
    card: Any = info.card_data or {}
    has_own_weights = any(_PYTORCH_WEIGHTS.fullmatch(file.rfilename) for file in info.siblings or ())
    if has_own_weights or card.get("base_model_relation") not in (None, "quantized"):
        return None
    declared = card.get("base_model") or own.name_or_path
    base = declared[0] if isinstance(declared, list) and len(declared) == 1 else declared
    return base if isinstance(base, str) and _NAME.fullmatch(base) and base != name else None


def _copy(paths: list[str], source: Path, target: Path) -> None:
    for path in paths:
        (target / path).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / path, target / path)
