"""Converts PyTorch weights with optimum-cli, which runs as a command since it needs other releases of our libraries."""

import asyncio
import json
import logging
import os
import posixpath
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from corkage.config.model_settings import ModelSettings
from corkage.config.tasks import Task
from corkage.errors import LoadError, short_repr
from corkage.formats.format import Place
from corkage.formats.generative_files import tool_template_fingerprint
from corkage.runtime.process import describe_exit
from corkage.runtime.threads import run_blocking
from corkage.storage.interface import Folder
from corkage.tasks.model_folder import (
    CHAT_TEMPLATE,
    CHAT_TEMPLATE_JSON,
    CONFIG,
    DIFFUSION_INDEX,
    GENERATION_CONFIG,
    TEXT_FILES,
    TOKENIZER_CONFIG,
    JsonObject,
    ModelConfig,
    other_modules,
    read_json,
)

log = logging.getLogger(__name__)

_CONVERTER = "optimum-cli"
_VOCODER = "microsoft/speecht5_hifigan"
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
_LAST_LINES = 8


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


def command_for(source: Path, task: Task, settings: ModelSettings) -> list[str]:
    """The command without its output folder. It needs only the JSON files, so it fails before any long download."""
    configs = [read_json(source / name, ModelConfig) for name in (CONFIG, TOKENIZER_CONFIG)]
    # Without its own code, such a model may load as a built-in one with the same name, and give other answers.
    if not settings.trust_remote_code and any(config and config.auto_map for config in configs):
        raise LoadError(f"converting {settings.source_model} runs its own code; to allow that, add --trust_remote_code")
    if others := other_modules(source):
        raise LoadError(
            f"{settings.source_model} has the module {short_repr(others[0])}, which this conversion would leave out. "
            f"Export it with `{_CONVERTER} export openvino --library sentence_transformers`, and serve that folder"
        )
    if not (program := shutil.which(_CONVERTER)):
        raise LoadError(
            f"{settings.source_model} has to be converted from PyTorch weights, which needs {_CONVERTER} on the PATH. "
            "This installs it, in an environment of its own: pipx install optimum-intel"
        )
    try:
        extra = shlex.split(settings.extra_quantization_params or "")
    except ValueError as error:
        raise LoadError(f"--extra_quantization_params: {error}") from None
    if task is Task.TEXT_TO_SPEECH:
        extra += "--model-kwargs", json.dumps({"vocoder": settings.vocoder or _VOCODER})
    takes_images = task is Task.TEXT_GENERATION and configs[0] and configs[0].vision_config
    return [
        *(program, "export", "openvino", "--model", str(source)),
        *("--library", "diffusers" if task is Task.IMAGE_GENERATION else "transformers"),
        *("--task", "image-text-to-text" if takes_images else task.kind.export),
        *("--weight-format", settings.weight_format or ("int8" if task.is_generative else "fp32")),
        *extra,
        *["--trust-remote-code"] * settings.trust_remote_code,
    ]


async def convert(command: list[str], output: Path) -> None:
    """Cancelling it ends the converter."""
    log.info("Converting with %s, which may take minutes", shlex.join([_CONVERTER, *command[1:]]))
    # These two would put this environment's libraries before the converter's own.
    environment = {key: value for key, value in os.environ.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
    environment |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
    with tempfile.TemporaryFile("w+", errors="replace", dir=output.parent) as said:
        try:
            # With nothing to read, transformers cannot ask whether to run a model's code.
            process = subprocess.Popen(
                [*command, output], stdin=subprocess.DEVNULL, stdout=said, stderr=said, env=environment
            )
        except OSError as error:
            raise LoadError(f"{command[0]} cannot be run: {error.strerror}") from None
        try:
            code = await run_blocking(process.wait)
        except asyncio.CancelledError:
            process.kill()
            process.wait()
            raise
        if code or not any(output.rglob("openvino_*model.xml")):
            said.seek(0)
            ending = "".join(f"\n  {line}" for line in said.read().splitlines()[-_LAST_LINES:])
            raise LoadError(f"{_CONVERTER} wrote no model, and ended with {describe_exit(code)}:{ending}")
