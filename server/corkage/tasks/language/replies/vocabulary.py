"""The bytes of each token. Text is decoded from these, since a token may hold only a part of a character."""

import json
import re
from typing import Any

from corkage.errors import UnreadableModel
from corkage.runtime.byte_budget import UNCOUNTED
from corkage.runtime.turns import at_once
from corkage.tasks.model_folder import TOKENIZER
from corkage.tasks.tokenization import Tokenizer

_SAMPLE = "It's 12 o'clock , isn't it ?\n\n\tZoë paid 5 € for 酒  🍷."
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# A byte-level tokenizer writes these bytes as themselves, and the others as the characters from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = dict(enumerate(sorted({*range(256)} - {*_VISIBLE}), 256))


class Vocabulary:
    """Raises UnreadableModel unless joining the tokens' bytes gives what the tokenizer's own decoder gives."""

    def __init__(self, tokenizer_json: str, tokenizer: Tokenizer) -> None:
        document = json.loads(tokenizer_json)
        entries = document["model"]["vocab"]
        texts = entries if isinstance(entries, dict) else {text: index for index, (text, _) in enumerate(entries)}
        to_bytes = _of_byte_level if _has_byte_level(document.get("decoder") or {}) else _of_sentencepiece
        self._bytes = {index: to_bytes(text) for text, index in texts.items()}
        added = document.get("added_tokens") or []
        self._bytes |= {token["id"]: token["content"].encode() for token in added}
        self.special_ids = frozenset(token["id"] for token in added if token["special"])
        self.size, self.longest = max(self._bytes) + 1, max(map(len, self._bytes.values()))

        ids = at_once(tokenizer.encode([_SAMPLE], "", UNCOUNTED))[0].tolist()
        ours, theirs = self.text_of(ids), tokenizer.decode(ids)
        # SentencePiece puts a space before a text, and its decoder takes that away again.
        self.starts_with_space = ours == f" {theirs}"
        if ours != theirs and not self.starts_with_space:
            raise UnreadableModel(f"{TOKENIZER} has a decoder that is neither byte-level nor SentencePiece's")

    def __getitem__(self, index: int) -> bytes:
        """A model may have more rows than its tokenizer has tokens, and those have no text."""
        return self._bytes.get(index, b"")

    def text_of(self, ids: list[int]) -> str:
        return b"".join(map(self.__getitem__, ids)).decode(errors="replace")


def _has_byte_level(decoder: dict[str, Any]) -> bool:
    return decoder.get("type") == "ByteLevel" or any(map(_has_byte_level, decoder.get("decoders", ())))


def _of_byte_level(text: str) -> bytes:
    try:
        return text.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:
        # The vocabulary also lists added tokens, which are written as they are.
        return text.encode()


def _of_sentencepiece(text: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(text)
    return bytes.fromhex(byte[1]) if byte else text.replace("▁", " ").encode()
