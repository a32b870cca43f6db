"""Reads a language model's recipe from a GGUF file.

It is a program of its own, since the reader maps the file, and holds the interpreter for seconds.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from corkage.errors import UnreadableModel
from corkage.runtime.children.hosts import run_host
from corkage.tasks.genai.gguf_corrections import TYPES_WITH_OFFSETS, Corrections, WeightsWithOffsets
from corkage.tasks.language.gguf.contents import ROPE_FACTORS, GgufContents
from corkage.tasks.language.gguf.tokenizer import end_ids_of, special_tokens_of, tokenizer_of
from corkage.tasks.language.recipe import LanguageRecipe

_PART_COUNT, _TEMPLATE, _TOKENIZER = "split.count", "tokenizer.chat_template", "tokenizer.ggml."


def _read(path: Path) -> tuple[LanguageRecipe, Corrections]:
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    parts = {path: reader} | {part: gguf.GGUFReader(part) for part in _later_parts(path, keys.get(_PART_COUNT, 1))}
    tensors = {tensor.name: tensor for part in parts.values() for tensor in part.tensors}
    contents = GgufContents(keys, {name: tensor.tensor_type.name for name, tensor in tensors.items()})
    own = {name.removeprefix(_TOKENIZER): value for name, value in keys.items() if name.startswith(_TOKENIZER)}
    recipe = LanguageRecipe(
        json.dumps(tokenizer_of(own)),
        keys.get(_TEMPLATE),
        special_tokens_of(own),
        contents.context,
        len(own["tokens"]),
        contents.sampling,
        end_ids_of(own),
        tool_template=keys.get(f"{_TEMPLATE}.tool_use"),
    )
    factors = tensors[ROPE_FACTORS].data if ROPE_FACTORS in tensors else None
    weights = [each for part, opened in parts.items() for each in _weights_with_offsets(part, opened, contents)]
    return recipe, Corrections(_frequencies(contents, factors), weights)


def _later_parts(path: Path, count: int) -> list[Path]:
    if count < 2:
        return []
    first, *later = (f"-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1))
    if not path.name.endswith(first):
        raise UnreadableModel(f"it is one of {count} parts, and the first, whose name ends in {first}, is missing")
    parts = [path.with_name(path.name.removesuffix(first) + ending) for ending in later]
    if missing := [part.name for part in parts if not part.is_file()]:
        raise UnreadableModel(f"it is one of {count} parts, and {missing[0]} is missing")
    return parts


def _frequencies(contents: GgufContents, factors: Any) -> list[float]:
    """It is empty for those that the library takes anyway."""
    count = contents.head_size // 2
    factors = np.ones(count) if factors is None else factors.astype(float)
    if factors.shape != (count,) or not ((divisors := factors * contents.position_scale) > 0).all():
        raise UnreadableModel(f"{ROPE_FACTORS} and rope.scaling.factor have to give {count} factors above 0")
    return [] if (divisors == 1).all() else (contents.rope_base ** -(np.arange(count) / count) / divisors).tolist()


def _weights_with_offsets(part: Path, reader: gguf.GGUFReader, contents: GgufContents) -> Iterator[WeightsWithOffsets]:
    for tensor in reader.tensors:
        if (kind := tensor.tensor_type.name) in TYPES_WITH_OFFSETS:
            head_size = contents.head_size if contents.has_paired_rows(tensor.name) else 0
            yield WeightsWithOffsets(tensor.name, kind, part.name, tensor.data_offset, tensor.data.shape, head_size)


class GgufReader:
    async def read(self, file: Path) -> tuple[LanguageRecipe, Corrections]:
        return _read(file)


if __name__ == "__main__":
    # A damaged file raises whatever NumPy does.
    run_host(GgufReader(), lambda error: f"it is not a whole GGUF file: {str(error)[:200]}")
