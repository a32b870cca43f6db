"""Finds where in a text each of its tokens lies, which the library has not said since its release 1.0.

Each character is normalised by itself, and the tokens' own spellings are then laid along the result.
"""

import json
import re
import string
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from corkage.errors import InferenceFailed, TooLarge
from corkage.tasks.model_folder import TOKENIZER
from corkage.tasks.tokenization import Tokenizer, library_tokenizer

Span = tuple[int, int]

_SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"
# Each character takes time and memory here, even where thousands make one unknown token.
_MOST_CHARACTERS = 2**17
_BEFORE_THE_MODEL = ("normalizer", "pre_tokenizer")
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
# A byte-level vocabulary spells the printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_AS_BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def _is_punctuation(unit: str) -> bool:
    return unit[0] in string.punctuation or unicodedata.category(unit[0])[0] == "P"


def _is_of_a_word(unit: str) -> bool:
    return unicodedata.category(unit[0]).startswith(("L", "M", "Nd", "Nl", "Pc"))


# Each of these pre-tokenizers ends a word between two such characters, and not only at a space.
_SPLITS: dict[str, Callable[[str, str], bool]] = {
    "BertPreTokenizer": lambda one, other: _is_punctuation(one) or _is_punctuation(other),
    "Punctuation": lambda one, other: _is_punctuation(one) or _is_punctuation(other),
    "Whitespace": lambda one, other: _is_of_a_word(one) != _is_of_a_word(other),
}


class _Misfit(Exception):
    """The tokens do not spell the text."""


class TokenSpans:
    def __init__(self, tokenizer_json: str, tokenizer: Tokenizer) -> None:
        document = json.loads(tokenizer_json)
        model, added = document["model"], {each["id"]: each["content"] for each in document.get("added_tokens") or ()}
        vocabulary, self._tokenizer, self._added = model["vocab"], tokenizer, added.keys()
        is_list = isinstance(vocabulary, list)
        ids = {token: id for id, (token, _) in enumerate(vocabulary)} if is_list else vocabulary
        self.spellings: dict[int, str] = {id: token for token, id in ids.items()} | added
        self.unknown_id: int | None = model.get("unk_id") if is_list else ids.get(model.get("unk_token"))
        self.subword_prefix: str = model.get("continuing_subword_prefix") or ""
        self._word_ending = model.get("end_of_word_suffix") or ""
        self._loses_whole_words = not is_list and "merges" not in model
        self._joins_unknowns = is_list or bool(model.get("fuse_unk"))
        splitting = json.dumps(document.get("pre_tokenizer"))
        self._is_byte_level = '"ByteLevel"' in splitting
        # A byte-level vocabulary has tokens for line ends and tabs, which lie where those do.
        marks_spaces = _SPACE_MARK in json.dumps([document.get(key) for key in _BEFORE_THE_MODEL], ensure_ascii=False)
        self._spaces = " " if self._is_byte_level else string.whitespace + _SPACE_MARK * marks_spaces
        self._any_space = re.compile(b"|".join(re.escape(each.encode()) for each in self._spaces))
        self._splits = next((rule for name, rule in _SPLITS.items() if f'"{name}"' in splitting), lambda *_: False)
        # This tokenizer's ids are the bytes of the normalised text.
        bytes_only = {"type": "BPE", "vocab": _BYTES, "merges": []}
        parts = {"normalizer": document.get("normalizer"), "pre_tokenizer": _AS_BYTES, "model": bytes_only}
        self._normaliser: Any = library_tokenizer({"version": "1.0", "added_tokens": [], **parts})
        self._normalised = lru_cache(2**14)(self._normalise)

    def of(self, text: str, ids: Sequence[int]) -> list[Span]:
        """The ids are those of the text, or of its start."""
        # Some normalisers join a letter with its marks, and have to be shown them together.
        for units in (_characters(text), _letters_with_marks(text)):
            with suppress(_Misfit):
                return self._laid_along(_Stream(text, units, self._normalised, self._spaces), ids)
        raise InferenceFailed(f"Inference failed - the tokens that {TOKENIZER} makes cannot be found in the text")

    def _laid_along(self, stream: "_Stream", ids: Sequence[int]) -> list[Span]:
        spans = []
        for id in ids:
            if id != self.unknown_id:
                spelling = self._spelling_of(id)
                spans.append(stream.take(spelling) if spelling else stream.ahead(is_empty=self._is_byte_level))
            elif self._loses_whole_words:
                spans.append(
                    stream.take_while(lambda unit: not (stream.is_after_space() or self._splits(stream.last(), unit)))
                )
            else:
                spans.append(
                    stream.take_while(
                        lambda unit: self._joins_unknowns and not stream.is_after_space() and self._is_unknown(unit)
                    )
                )
        return spans

    def _spelling_of(self, id: int) -> bytes:
        token = self.spellings[id]
        if id in self._added:
            content = b"".join(map(self._normalised, token))
        elif self._is_byte_level:
            content = bytes(_BYTES[each] for each in token.removesuffix(self._word_ending))
        elif byte := _ONE_BYTE.fullmatch(token):
            content = bytes.fromhex(byte[1])
        else:
            content = (token.removeprefix(self.subword_prefix) or token).removesuffix(self._word_ending).encode()
        return self._any_space.sub(b"", content)

    def _normalise(self, unit: str) -> bytes:
        return bytes(self._normaliser.encode_batch([unit], add_special_tokens=False)[0].ids)

    def _is_unknown(self, unit: str) -> bool:
        return self.unknown_id in self._tokenizer.ids_of(unit)


class _Stream:
    """The normalised bytes of a text without its spaces. It reads no more of the text than it is asked for."""

    def __init__(self, text: str, units: Iterator[Span], normalised: Callable[[str], bytes], spaces: str) -> None:
        self._text, self._units, self._normalised, self._left_out = text, units, normalised, spaces
        self._bytes, self._at = bytearray(), 0
        # Each byte has here the place of the characters that it came from.
        self._sources: list[Span] = []
        self._spaces: set[int] = set()

    def take(self, spelling: bytes) -> Span:
        while self._has(len(spelling)) and not self._bytes.startswith(spelling, self._at):
            # Splitting a text into words may drop an unusual space that normalising has left.
            if not self._text[slice(*self._sources[self._at])].isspace():
                raise _Misfit
            self._at += 1
        if not self._has(len(spelling)):
            raise _Misfit
        self._at += len(spelling)
        return self._sources[self._at - len(spelling)][0], self._sources[self._at - 1][1]

    def take_while(self, goes_on: Callable[[str], bool]) -> Span:
        """It takes one character, and then each for which `goes_on` holds."""
        if not self._has(1):
            raise _Misfit
        start = self._sources[self._at][0]
        self._at += 1
        while self._has(1) and (
            self._bytes[self._at] >> 6 == 2 or goes_on(self._text[slice(*self._sources[self._at])])
        ):
            self._at += 1
        return start, self._sources[self._at - 1][1]

    def ahead(self, *, is_empty: bool) -> Span:
        """The place of a token that is only a space, which is at the next character."""
        start, end = self._sources[self._at] if self._has(1) else (len(self._text),) * 2
        return start, start if is_empty else end

    def last(self) -> str:
        return self._text[slice(*self._sources[self._at - 1])]

    def is_after_space(self) -> bool:
        return self._at in self._spaces

    def _has(self, count: int) -> bool:
        while len(self._bytes) < self._at + count and (span := next(self._units, None)):
            if span[1] > _MOST_CHARACTERS:
                raise TooLarge(f"The text is too long - Expected: at most {_MOST_CHARACTERS} characters; split it")
            for character in self._normalised(self._text[slice(*span)]).decode():
                is_space = character in self._left_out
                content = b"" if is_space else character.encode()
                if is_space:
                    self._spaces.add(len(self._bytes))
                self._bytes += content
                self._sources += [span] * len(content)
        return len(self._bytes) >= self._at + count


def _characters(text: str) -> Iterator[Span]:
    return zip(range(len(text)), range(1, len(text) + 1), strict=True)


def _letters_with_marks(text: str) -> Iterator[Span]:
    start = 0
    for place in range(1, len(text)):
        character = text[place]
        # The others are Korean vowels and finals, and Japanese half-width voicing marks.
        is_mark = (
            unicodedata.category(character)[0] == "M"
            or "\u1161" <= character <= "\u11ff"
            or character in "\uff9e\uff9f"
        )
        if not is_mark:
            yield start, place
            start = place
    yield start, len(text)
