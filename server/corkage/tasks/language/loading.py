"""Reads a language model's files before its process does. For a GGUF file, other programs do that."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from corkage.config.model_settings import ModelSettings
from corkage.devices.targets import Target
from corkage.engines.files import is_gguf
from corkage.errors import LoadError
from corkage.runtime.children.hosts import HostProcess
from corkage.runtime.threads import run_blocking
from corkage.tasks.genai.gguf_corrections import Corrections
from corkage.tasks.genai.messages import Launch
from corkage.tasks.genai.shared_blocks import can_share_blocks
from corkage.tasks.generative import Preparation, Prepared, reading
from corkage.tasks.language.recipe import read_language_recipe
from corkage.tasks.language.sampling import penalties_for
from corkage.tasks.model_folder import DECODER_MODEL

if TYPE_CHECKING:
    from corkage.tasks.genai.gguf_as_ir import IrWriter
    from corkage.tasks.language.gguf.reader import GgufReader


async def prepare_language(main_file: Path, settings: ModelSettings, target: Target, private: Path) -> Prepared:
    if main_file.name == DECODER_MODEL:
        raise LoadError("text_generation takes no model with an encoder, such as T5; a Python handler can run it")
    preparation: Preparation = nullcontext
    if is_gguf(main_file.name):
        child: HostProcess[GgufReader] = HostProcess("corkage.tasks.language.gguf.reader")
        async with child:
            with reading(main_file):
                recipe, corrections = await child.host().read(main_file)
        # Those penalties need shifted logits, and only IR can be edited.
        if any(corrections) or settings.penalties == "frequency":
            preparation = partial(_as_corrected_ir, corrections, private)
    else:
        recipe = await run_blocking(lambda: read_language_recipe(main_file.parent))
    penalties = settings.penalties or penalties_for(recipe.sampling)
    settings = settings.model_copy(update={"max_length": recipe.context_for(settings), "penalties": penalties})
    if not await run_blocking(lambda: can_share_blocks(main_file.parent, settings, target)):
        settings = settings.model_copy(update={"enable_prefix_caching": False})
    return Prepared(settings, recipe, preparation)


@asynccontextmanager
async def _as_corrected_ir(corrections: Corrections, private: Path, launch: Launch) -> AsyncIterator[Launch]:
    """The folder is as large as the model, so it is kept only until the process has read it."""
    folder = Path(tempfile.mkdtemp(dir=private))
    try:
        child: HostProcess[IrWriter] = HostProcess("corkage.tasks.genai.gguf_as_ir")
        async with child:
            with reading(launch.path):
                await child.host().write(launch.path, folder, corrections)
        # OpenVINO's cache would keep another copy after each load, and never find one again.
        yield launch._replace(path=folder, settings=launch.settings.model_copy(update={"allow_cache": False}))
    finally:
        await asyncio.shield(run_blocking(lambda: shutil.rmtree(folder, ignore_errors=True)))
