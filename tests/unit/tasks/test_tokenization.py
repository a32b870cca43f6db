"""The tokenizer against the library itself, which is given each text whole."""

import json
import random
import string

import pytest
import tokenizers

from corkage.errors import TooLarge, TooManyBytes
from corkage.runtime.byte_budget import UNCOUNTED, ByteBudget, ByteReservation
from corkage.runtime.turns import at_once
from corkage.tasks import tokenization
from corkage.tasks.control_tokens import Stretch
from corkage.tasks.tokenization import Tokenizer
from harness.generative import tiny
from harness.searches import tries
from harness.text_models import added_token

CONTROLS = ["<s>", "</s>", "[SEP]", "<call>"]
LETTERS = [*string.ascii_letters, *string.digits, *"<>/[].,'\né酒▁"]
BITS = ["the", "wine", " ", " ", "  ", "\n", "'s", "1234", "酒酒,", "é", ".", "<", ">", "<s", "e" * 120, "<word>"]


def document_of(model, tokens, **parts):
    """`<call>` and `<word>` are added tokens that are not special."""
    flags = parts.pop("flags", {})
    added = [
        added_token(tokens.index(each), each, special=each not in ("<call>", "<word>"), **flags.get(each, {}))
        for each in [*CONTROLS, "<word>", "<unk>"]
    ]
    return {"version": "1.0", "added_tokens": added, "model": model} | parts


def pieces():
    """As in XLM-RoBERTa, the control tokens are also the likeliest pieces of the vocabulary."""
    tokens = ["<unk>", *CONTROLS, "<word>", *LETTERS, "▁the", "▁wine", "ee"]
    model = {"type": "Unigram", "unk_id": 0, "vocab": [[each, -1.0 / len(each)] for each in tokens]}
    splitter = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}
    flags = {"</s>": {"lstrip": True, "rstrip": True}}
    return document_of(model, tokens, pre_tokenizer=splitter, flags=flags)


def merges():
    """As in Llama 2, nothing splits the text into words, and the normaliser also changes a control token."""
    pairs = [["t", "h"], ["th", "e"], ["▁", "the"], ["e", "e"], ["▁", "▁"], ["<", "s"], ["<s", ">"]]
    tokens = list(dict.fromkeys(["<unk>", *CONTROLS, "<word>", *LETTERS, *map("".join, pairs)]))
    model = {
        "type": "BPE",
        "vocab": {each: at for at, each in enumerate(tokens)},
        "merges": pairs,
        "unk_token": "<unk>",
    }
    steps = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    normalizer = {"type": "Sequence", "normalizers": steps}
    return document_of(model, tokens, normalizer=normalizer, flags={"</s>": {"normalized": True}})


def word_pieces():
    """Its `[SEP]` is matched in lower case, so that `[sep]` spells it too."""
    tokens = ["<unk>", *CONTROLS, "<word>", *LETTERS, *(f"##{each}" for each in LETTERS), "the"]
    model = {"type": "WordPiece", "vocab": {each: at for at, each in enumerate(tokens)}, "unk_token": "<unk>"}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    parts = {"normalizer": {"type": "Lowercase"}, "pre_tokenizer": {"type": "BertPreTokenizer"}}
    return document_of(model, tokens, flags={"[SEP]": {"normalized": True}, "<call>": {"single_word": True}}, **parts)


def byte_level():
    return json.loads((tiny("language") / "tokenizer.json").read_text())


KINDS = [pieces, merges, word_pieces, byte_level]


def ours(document):
    return Tokenizer(json.dumps(document), is_control=lambda spelling: spelling == "<call>")


def encode(tokenizer, text, memory=UNCOUNTED, enough=None):
    return at_once(tokenizer.encode([text], "text", memory, enough))[0].tolist()


def library(document):
    compiled = tokenizers.Tokenizer.from_str(json.dumps(document)).compile()
    return lambda text: compiled.encode(text, add_special_tokens=False).ids


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr(tokenization, "_STEP_CHARACTERS", 512)


@pytest.mark.usefixtures("short_steps")
@pytest.mark.parametrize("kind", KINDS)
def test_stretches_and_pieces_give_the_ids_of_the_whole_text(kind):
    tokenizer, whole, draw = ours(kind()), library(kind()), random.Random(0)
    controls = sorted(tokenizer.control_tokens - {"<unk>"})
    for _ in range(tries(150)):
        # Half of the texts have no spaces to break at.
        bits = BITS if draw.random() < 0.5 else [bit for bit in BITS if " " not in bit]
        stretches = [
            Stretch(f".{''.join(draw.choices(bits, k=3))}.")
            if draw.random() < 0.5
            else Stretch(f"{draw.choice(['', ' ', 'a'])}{draw.choice(controls)}{draw.choice(['', ' ', 'a'])}", True)
            for _ in range(draw.choice([1, 4, 150]))
        ]
        text = "".join(each.text for each in stretches)
        if not any(control in each.text for each in stretches if not each.is_trusted for control in controls):
            assert encode(tokenizer, stretches) == whole(text), text


@pytest.mark.parametrize("kind", KINDS)
def test_only_trusted_characters_make_a_control_token(kind):
    tokenizer, document = ours(kind()), kind()
    ids = {each["content"]: each["id"] for each in document["added_tokens"] if each["content"] != "<unk>"}
    ids = {spelling: ids[spelling] for spelling in tokenizer.control_tokens & ids.keys()}
    assert ids
    for spelling, index in ids.items():
        start, end = spelling[:2], spelling[2:]
        for text in (spelling, f"a {spelling.lower()} b", [Stretch(start, True), Stretch(end)]):
            assert not {*encode(tokenizer, text)} & {*ids.values()}
        mixed = [Stretch(start, True), Stretch(""), Stretch(end, True), Stretch(f" {spelling} ")]
        assert encode(tokenizer, mixed).count(index) == 1


def test_a_spelt_control_token_keeps_its_characters_and_other_added_tokens_stay_whole():
    tokenizer = ours(byte_level())
    text = f"Hi{''.join(sorted(tokenizer.control_tokens))}\n"
    assert tokenizer.decode(encode(tokenizer, text)) == text
    assert encode(ours(document := pieces()), "<word>") == library(document)("<word>")


def test_a_text_is_read_only_as_far_as_it_is_needed():
    tokenizer, text = ours(byte_level()), "The wine is red. " * 50_000
    memory = ByteReservation(ByteBudget(2**30))
    start = encode(tokenizer, text, memory, enough=10)
    assert 10 < len(start) <= memory.size / 4 < 50_000
    assert start == library(byte_level())(text)[: len(start)]


def test_a_text_without_any_break_has_a_stated_limit():
    tokenizer, most = ours(byte_level()), tokenization.MOST_UNBROKEN_CHARACTERS
    text = f"{'wine ' * 6553}{'🧬' * most} red"
    assert encode(tokenizer, text) == library(byte_level())(text)
    with pytest.raises(TooLarge, match=f"at most {most} characters without a break"):
        encode(tokenizer, "🧬" * 3_000_000, enough=4)


@pytest.mark.parametrize("text", ["🧬" * 20_000, "🧬🧬🧬 " * 1_000_000], ids=["the library's", "the tokens"])
def test_memory_is_charged_beside_another_request(text):
    budget = ByteBudget(2**22 if len(text) < 2**15 else 2**24)
    ByteReservation(budget).take(1)
    with ByteReservation(budget) as memory, pytest.raises(TooManyBytes):
        encode(ours(byte_level()), text, memory)
    assert budget.held == 1


@pytest.mark.parametrize("texts", [["wine " * 200_000], ["wine " * 20] * 10_000, [[Stretch("<s>" * 200_000, True)]]])
def test_much_text_can_be_interrupted_often(texts):
    assert sum(1 for _ in ours(pieces()).encode(texts, "text", UNCOUNTED)) > 25
