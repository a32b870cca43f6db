"""Runs the programs that read a GGUF file before its model's process does."""

import asyncio
import shutil
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from corkage.engines.genai.messages import Launch
from corkage.repository.model_process import Preparation, result_of
from corkage.runtime.child import Child
from corkage.runtime.threads import run_blocking
from corkage.servables.generation.language.recipe import LanguageRecipe


async def read_gguf(file: Path, private: Path) -> tuple[LanguageRecipe, Preparation | None]:
    """`private` is a folder that lasts as long as the model is served. Raises LoadError."""
    recipe, frequencies = await _run("corkage.servables.generation.language.gguf_file", file, str(private))
    return recipe, partial(_with_frequencies, frequencies, private) if frequencies else None


@asynccontextmanager
async def _with_frequencies(frequencies: list[float], private: Path, launch: Launch) -> AsyncIterator[Launch]:
    """The folder is as large as the model, so it is kept only until the process has read it."""
    folder = Path(tempfile.mkdtemp(dir=private))
    try:
        await _run("corkage.engines.genai.rope_frequencies", launch.path, str(folder), frequencies)
        yield launch._replace(path=folder)
    finally:
        await asyncio.shield(run_blocking(lambda: shutil.rmtree(folder, ignore_errors=True)))


async def _run(program: str, file: Path, *arguments: object) -> Any:
    child = Child(program)
    try:
        return await result_of(child, (str(file), *arguments), file.name)
    finally:
        child.kill("has done its work")
