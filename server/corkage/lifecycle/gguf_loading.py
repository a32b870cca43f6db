"""Runs the programs that read a GGUF file before its model's process does."""

import asyncio
import pickle
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from corkage.lifecycle.model_process import Preparation, result_of
from corkage.runtime.children.child import Child
from corkage.runtime.threads import run_blocking
from corkage.tasks.genai.gguf_corrections import Corrections
from corkage.tasks.genai.messages import Launch
from corkage.tasks.language.recipe import LanguageRecipe


async def read_gguf(file: Path, private: Path, penalties: str | None) -> tuple[LanguageRecipe, Preparation | None]:
    """`private` is a folder that lasts as long as the model is served. Raises LoadError."""
    recipe, corrections = await _run("corkage.tasks.language.gguf.reader", file)
    # Those penalties need shifted logits, and only IR can be edited.
    needs_ir = any(corrections) or penalties == "frequency"
    return recipe, partial(_as_corrected_ir, corrections, private) if needs_ir else None


@asynccontextmanager
async def _as_corrected_ir(corrections: Corrections, private: Path, launch: Launch) -> AsyncIterator[Launch]:
    """The folder is as large as the model, so it is kept only until the process has read it."""
    folder = Path(tempfile.mkdtemp(dir=private))
    try:
        await _run("corkage.tasks.genai.gguf_as_ir", launch.path, str(folder), pickle.dumps(corrections))
        # OpenVINO's cache would keep another copy after each load, and never find one again.
        yield launch._replace(path=folder, settings=launch.settings.model_copy(update={"allow_cache": False}))
    finally:
        await asyncio.shield(run_blocking(lambda: shutil.rmtree(folder, ignore_errors=True)))


async def _run(program: str, file: Path, *arguments: object) -> Any:
    child = Child(program)
    try:
        return await result_of(child, (str(file), *arguments), file.name)
    finally:
        child.kill("has done its work")
