"""Prepares the start of the handler that serves another library's file."""

from contextlib import AsyncExitStack
from pathlib import Path

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.devices.targets import CPU
from corkage.engines.files import LABELS_FILE
from corkage.errors import LoadError, UnreadableModel
from corkage.runtime.threads import run_blocking
from corkage.servables.loading import read_labels
from corkage.servables.python.instance import Code, handler_kwargs
from corkage.storage.file_copy import FileCopy
from corkage.storage.interface import is_remote


def is_trusted(settings: ModelSettings) -> bool:
    return settings.trust_remote_code or not is_remote(settings.base_path)


async def library_code(
    handler: Path, files: list[Path], settings: ModelSettings, server: ServerSettings, resources: AsyncExitStack
) -> Code:
    """The handler reads a copy of the files, of which the main one is first, so that a restart gets the same model."""
    main, target = files[0].absolute(), settings.target_device or CPU
    if not (target.is_cpu or target.is_cuda):
        raise LoadError(f"PyTorch runs on CPU or CUDA, and not on {target}; convert the model to ONNX for that")
    if not main.is_file():
        raise UnreadableModel(f"{main} does not exist")
    is_download, labels_file = is_remote(settings.base_path), main.with_name(LABELS_FILE)
    copy = await run_blocking(lambda: FileCopy(files, server.cache_folder, is_download=is_download, is_for_code=True))
    resources.push_async_callback(run_blocking, copy.close)
    own = {
        "model_file": str(copy.place_of(main)),
        "is_trusted": is_trusted(settings),
        "labels": await run_blocking(lambda: read_labels(labels_file) if labels_file.is_file() else []),
        "device": str(target),
    }
    return Code(handler, {}, handler_kwargs(settings.name, main, [], []) | own, None)
