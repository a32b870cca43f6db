"""The tokenizer of a GGUF file. Each function takes the keys below `tokenizer.ggml`, without that prefix."""

from typing import Any

from corkage.errors import UnreadableModel, short_repr

_CONTROL, _USER_DEFINED = 3, 4
_NAMES = {"bos": "bos_token", "eos": "eos_token", "eot": "eot_token", "padding": "pad_token", "unknown": "unk_token"}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# A file names only some of its end tokens, so llama.cpp also knows them by their text. Its `</s>` is left out here,
# since that is a piece of HTML in these vocabularies.
_ENDS = frozenset(
    (
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>"),
        *("<|return|>", "<|call|>", "<|flush|>", "<|calls|>", "<end_of_utterance>", "<eos>", "<turn|>"),
        *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
        *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
        *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    )
)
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


def tokenizer_of(own: dict[str, Any]) -> dict[str, Any]:
    """The same tokenizer as a tokenizer.json."""
    if own.get("model") != "gpt2" or own.get("pre") not in _SPLITTERS:
        raise UnreadableModel(
            f"its tokenizer is {short_repr(own.get('model'))} with the splitting {short_repr(own.get('pre'))}. "
            f"Only 'gpt2' with {', '.join(_SPLITTERS)} can be read; serve the model as OpenVINO IR"
        )
    tokens, is_llama = own["tokens"], "llama" in own["pre"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    # Converters have marked end tokens as plain text, which llama.cpp puts right too.
    kinds = [_CONTROL if text in _ENDS else kind for text, kind in zip(tokens, own["token_type"], strict=True)]
    added = [
        {"id": index, "content": tokens[index], "special": kind == _CONTROL, **flags}
        for index, kind in enumerate(kinds)
        if kind in (_CONTROL, _USER_DEFINED)
    ]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "NFC"} if own.get("normalizer.nfc", "qwen" in own["pre"]) else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": _SPLITTERS[own["pre"]]},
        "post_processor": _opening_with(own["bos_token_id"], tokens) if own.get("add_bos_token", is_llama) else None,
        "decoder": _BYTES,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": own["merges"], "ignore_merges": is_llama},
    }


def end_ids_of(own: dict[str, Any]) -> set[int]:
    """The tokens at which llama.cpp ends an answer."""
    ids = {text: index for index, text in enumerate(own["tokens"]) if text in _ENDS}
    # With these tokens, an answer has several messages, and `<|end|>` closes only one of them.
    if {"<|return|>", "<|call|>"} <= ids.keys() or {"<|flush|>", "<|calls|>"} <= ids.keys():
        ids.pop("<|end|>", None)
    return {*ids.values(), *(own[key] for role in _ENDING_ROLES if (key := f"{role}_token_id") in own)}


def special_tokens_of(own: dict[str, Any]) -> dict[str, str]:
    """They have the names by which a chat template prints them."""
    return {name: own["tokens"][own[key]] for role, name in _NAMES.items() if (key := f"{role}_token_id") in own}


def _opening_with(index: int, tokens: list[str]) -> dict[str, Any]:
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    opening = {"SpecialToken": {"id": "bos", "type_id": 0}}
    special = {"bos": {"id": "bos", "ids": [index], "tokens": [tokens[index]]}}
    return {"type": "TemplateProcessing", "single": [opening, first], "pair": [opening, first, second]} | {
        "special_tokens": special
    }
