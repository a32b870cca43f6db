import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from corkage.errors import UnreadableModel
from corkage.runtime.byte_budget import UNCOUNTED
from corkage.runtime.turns import at_once
from corkage.tasks.language.gguf.tokenizer import tokenizer_of
from corkage.tasks.language.replies.vocabulary import Vocabulary
from corkage.tasks.tokenization import Tokenizer
from harness.generative import tiny

SPACE = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
PIECES = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
SENTENCEPIECE = {
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    },
    "decoder": {"type": "Sequence", "decoders": [SPACE, {"type": "ByteFallback"}, {"type": "Fuse"}, STRIP]},
    "model": {
        "type": "BPE",
        "byte_fallback": True,
        "merges": ["▁ a"],
        "vocab": {text: i for i, text in enumerate(PIECES)},
    },
}


def opened(document):
    tokenizer = Tokenizer(text := json.dumps(document), lower_case=False, truncation_side=None)
    return tokenizer, Vocabulary(text, tokenizer)


def ids_of(tokenizer, text):
    return at_once(tokenizer.encode([text], "", UNCOUNTED))[0]


def of_gguf(splitting):
    """Every byte, a token for two digits, and one that opens a text."""
    vocabulary = json.loads((tiny("language") / "tokenizer.json").read_text())["model"]["vocab"]
    tokens = [*list(vocabulary)[:256], "12", "<s>"]
    keys = {"tokens": tokens, "token_type": [1] * 257 + [3], "merges": ["1 2"], "bos_token_id": 257, "pre": splitting}
    return opened(tokenizer_of(keys | {"model": "gpt2"}))


BYTE_LEVEL, WITH_SPACE = of_gguf("llama-bpe"), opened(SENTENCEPIECE)


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁"), min_size=1))
def test_the_bytes_of_a_texts_tokens_are_the_text(text):
    for (tokenizer, vocabulary), opening in ((BYTE_LEVEL, ""), (WITH_SPACE, " ")):
        assert vocabulary.text_of(ids_of(tokenizer, text).tolist()) == opening + text
        assert vocabulary.starts_with_space == bool(opening)


def test_another_kind_of_decoder_is_refused():
    with pytest.raises(UnreadableModel, match="decoder"):
        opened(SENTENCEPIECE | {"decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True}})


@pytest.mark.parametrize(
    ("splitting", "expected"),
    [
        ("gpt-2", ["0", "0", "12"]),
        ("llama-bpe", ["<s>", "0", "0", "1", "2"]),
        ("qwen2", ["0", "0", "1", "2"]),
        ("smollm", ["0", "0", "1", "2"]),
    ],
)
def test_each_gguf_tokenizer_splits_digits_in_its_own_way(splitting, expected):
    tokenizer, vocabulary = of_gguf(splitting)
    assert [vocabulary[each].decode() for each in tokenizer.single.row(ids_of(tokenizer, "0012")).ids] == expected
    assert (256 in ids_of(tokenizer, "12")) == (splitting in ("gpt-2", "llama-bpe"))
