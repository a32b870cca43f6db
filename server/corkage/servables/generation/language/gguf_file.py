"""Reads a language model's recipe from a GGUF file.

It is a program of its own, since the reader maps the file, and holds the interpreter for seconds.
"""

import json
import pickle
from pathlib import Path
from typing import Any

from corkage.errors import UnreadableModel, short_repr
from corkage.runtime.channel import Message
from corkage.runtime.child_side import answer_parent
from corkage.servables.generation.language.recipe import LanguageRecipe

_CONTROL, _USER_DEFINED = 3, 4
_TENSOR_COUNT = slice(8, 16)
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def _split_by(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


# A GGUF file only names the way that it splits text into words. openvino-genai's own tokenizer for such a file is of
# no use here, since it cuts every prompt to 8,192 tokens without a word.
_SPLITTERS = {
    "gpt-2": [_BYTES | {"use_regex": True}],
    "smollm": [{"type": "Digits", "individual_digits": True}, _BYTES | {"use_regex": True}],
    **dict.fromkeys(("llama-bpe", "llama3"), (_split_by(_WORDS % r"\p{N}{1,3}"), _BYTES)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_split_by(_WORDS % r"\p{N}"), _BYTES)),
}


def _read(path: Path, private: Path) -> LanguageRecipe:
    import gguf

    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    own = {name.removeprefix("tokenizer.ggml."): value for name, value in keys.items()}
    if own.get("model") != "gpt2" or own.get("pre") not in _SPLITTERS:
        raise UnreadableModel(
            f"its tokenizer is {short_repr(own.get('model'))} with the splitting {short_repr(own.get('pre'))}. "
            f"Only 'gpt2' with {', '.join(_SPLITTERS)} can be read; serve the model as OpenVINO IR"
        )
    # Without its tensors, the file is a tokenizer that openvino-genai can read.
    header = bytearray(reader.data[: reader.data_offset])
    header[_TENSOR_COUNT] = bytes(8)
    (copy := private / "tokenizer.gguf").write_bytes(header)
    ids = {name: own[key] for name in ("bos", "eos", "eot") if (key := f"{name}_token_id") in own}
    return LanguageRecipe(
        json.dumps(_tokenizer(own)),
        copy,
        {"default": keys["tokenizer.chat_template"]} if "tokenizer.chat_template" in keys else {},
        {f"{name}_token": own["tokens"][index] for name, index in ids.items()},
        keys.get(f"{keys['general.architecture']}.context_length"),
        len(own["tokens"]),
        stop_ids={index for name, index in ids.items() if name != "bos"},
    )


def _tokenizer(own: dict[str, Any]) -> dict[str, Any]:
    """The same tokenizer as a tokenizer.json."""
    tokens, is_llama = own["tokens"], "llama" in own["pre"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": tokens[index], "special": kind == _CONTROL, **flags}
        for index, kind in enumerate(own["token_type"])
        if kind in (_CONTROL, _USER_DEFINED)
    ]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "NFC"} if "qwen" in own["pre"] else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _SPLITTERS[own["pre"]]},
        "post_processor": _opening_with(own["bos_token_id"], tokens) if own.get("add_bos_token", is_llama) else None,
        "decoder": _BYTES,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": own["merges"], "ignore_merges": is_llama},
    }


def _opening_with(index: int, tokens: list[str]) -> dict[str, Any]:
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    opening = {"SpecialToken": {"id": "bos", "type_id": 0}}
    special = {"bos": {"id": "bos", "ids": [index], "tokens": [tokens[index]]}}
    return {"type": "TemplateProcessing", "single": [opening, first], "pair": [opening, first, second]} | {
        "special_tokens": special
    }


def _answer(message: Message) -> Message:
    """The reply is the recipe, or else a text that says why there is none."""
    try:
        return Message(pickle.dumps(_read(*map(Path, message.content))))
    except UnreadableModel as error:
        return Message(pickle.dumps(str(error)))
    except Exception as error:  # A damaged file raises whatever NumPy does.
        return Message(pickle.dumps(f"it is not a whole GGUF file: {str(error)[:200]}"))


if __name__ == "__main__":
    answer_parent(_answer)
