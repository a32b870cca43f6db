"""Which of a repository's files a conversion needs."""

import posixpath
from collections.abc import Collection
from pathlib import Path

from corkage.errors import LoadError, short_repr
from corkage.formats.format import Place
from corkage.formats.generative_files import tool_template_fingerprint
from corkage.storage.interface import Folder
from corkage.tasks.model_folder import (
    CHAT_TEMPLATE,
    CHAT_TEMPLATE_JSON,
    DIFFUSION_INDEX,
    GENERATION_CONFIG,
    TEXT_FILES,
    JsonObject,
    read_json,
)

_INDEX = ".index.json"
# The first of these that a repository has is used. An index stands for the shards that it names.
_WEIGHTS = [
    f"{name}{ending}"
    for name in (
        *("model.safetensors", "diffusion_pytorch_model.safetensors"),
        *("pytorch_model.bin", "diffusion_pytorch_model.bin"),
    )
    for ending in ("", _INDEX)
]
_OTHER_SOURCES = (
    *("vocab.txt", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("preprocessor_config.json", "processor_config.json", "scheduler_config.json"),
    *(GENERATION_CONFIG, CHAT_TEMPLATE, CHAT_TEMPLATE_JSON),
)


class _Index(JsonObject):
    weight_map: dict[str, str]


def source_files(root: Folder, *, with_code: bool) -> list[str]:
    """What the converter needs beside the task's files and the shards. It is empty without PyTorch weights."""
    if DIFFUSION_INDEX in root.files():
        # Each part of the pipeline has a folder of its own.
        parts = {name: root.child(name) for name in root.folders()}
        files = [f"{name}/{file}" for name, part in parts.items() for file in _sources(part, (".model", *TEXT_FILES))]
        return files if any(map(_weights, parts.values())) else []
    templates = list(tool_template_fingerprint(Place(root)))
    return _sources(root, (".model", ".py") if with_code else (".model",)) + templates if _weights(root) else []


def shards_of(sources: list[str], downloads: Path, offered: Collection[str]) -> list[str]:
    """The files that the indexes among the downloaded sources name."""
    shards = []
    for path in sources:
        index = read_json(downloads / path, _Index) if path.endswith(_INDEX) else None
        for name in sorted(set(index.weight_map.values())) if index else ():
            if (shard := posixpath.join(posixpath.dirname(path), name)) not in offered:
                raise LoadError(f"{path} names {short_repr(name)}, which is not among the repository's files")
            shards.append(shard)
    return shards


def _sources(folder: Folder, endings: tuple[str, ...]) -> list[str]:
    return _weights(folder) + [name for name in folder.files() if name in _OTHER_SOURCES or name.endswith(endings)]


def _weights(folder: Folder) -> list[str]:
    return [name for name in _WEIGHTS if name in folder.files()][:1]
