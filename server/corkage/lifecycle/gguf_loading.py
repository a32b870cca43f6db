"""Runs the programs that read a GGUF file before its model's process does."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from corkage.runtime.children.hosts import HostProcess
from corkage.runtime.threads import run_blocking
from corkage.tasks.genai.gguf_corrections import Corrections
from corkage.tasks.genai.messages import Launch
from corkage.tasks.generative import Preparation, reading
from corkage.tasks.language.recipe import LanguageRecipe

if TYPE_CHECKING:
    from corkage.tasks.genai.gguf_as_ir import IrWriter
    from corkage.tasks.language.gguf.reader import GgufReader


async def read_gguf(file: Path, private: Path, penalties: str | None) -> tuple[LanguageRecipe, Preparation | None]:
    """`private` is a folder that lasts as long as the model is served. Raises LoadError."""
    child: HostProcess[GgufReader] = HostProcess("corkage.tasks.language.gguf.reader")
    async with child:
        with reading(file):
            recipe, corrections = await child.host().read(file)
    # Those penalties need shifted logits, and only IR can be edited.
    needs_ir = any(corrections) or penalties == "frequency"
    return recipe, partial(_as_corrected_ir, corrections, private) if needs_ir else None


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
