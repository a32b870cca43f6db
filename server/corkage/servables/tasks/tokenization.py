"""Text into token ids, and token ids into the rows that a model takes."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from corkage.errors import InferenceFailed, InvalidField, TooLarge, UnreadableModel
from corkage.servables.tasks.model_folder import TOKENIZER
from corkage_client.wire.datatypes import Array

# The library makes a Python object of each token, and this bounds how many exist at once.
MOST_CHARACTERS = 2**22


class Row(NamedTuple):
    """One text, or one pair of texts, as the model sees it."""

    ids: Array
    types: Array
    # This many tokens at its start are left out of the pooling.
    unpooled: int = 0


class Template:
    """The special tokens around one text or a pair, and each token's type."""

    def __init__(self, whole: Any, texts: list[list[int]]) -> None:
        """Learns them from the encoding of example texts, whose own tokens are given."""
        ids, types = np.array(whole.ids, np.int32), np.array(whole.type_ids, np.int32)
        self._gaps: list[Row] = []
        self._text_types: list[int] = []
        for text in texts:
            start = next((at for at in range(len(ids)) if ids[at : at + len(text)].tolist() == text), None)
            if start is None or not text:
                raise UnreadableModel(f"{TOKENIZER} does not keep a text whole when it adds its special tokens")
            self._gaps.append(Row(ids[:start], types[:start]))
            self._text_types.append(types[start])
            ids, types = ids[start + len(text) :], types[start + len(text) :]
        self._gaps.append(Row(ids, types))
        self.opening, self.closing = self._gaps[0].ids, self._gaps[-1].ids
        self.special_tokens = sum(len(gap.ids) for gap in self._gaps)

    def row(self, *texts: Array) -> Row:
        ids, types = [self._gaps[0].ids], [self._gaps[0].types]
        for text, text_type, gap in zip(texts, self._text_types, self._gaps[1:], strict=True):
            ids += text, gap.ids
            types += np.full(len(text), text_type), gap.types
        return Row(np.concatenate(ids), np.concatenate(types))


class Tokenizer:
    """A tokenizer.json without its padding and truncation, which often differ from what the model is meant for."""

    def __init__(self, tokenizer_json: str, *, lower_case: bool, truncation_side: str | None) -> None:
        # Only a server with a task pays for this import.
        import tokenizers

        self._lower_case = lower_case
        try:
            document = json.loads(tokenizer_json)
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(document | {"padding": None, "truncation": None}))
            # Before its release 1.0, the library has no such step.
            self._library: Any = loaded.compile() if hasattr(loaded, "compile") else loaded
            examples = [each.ids for each in self._library.encode_batch(["a", "b"], add_special_tokens=False)]
            single, pair = self._library.encode_batch(["a", ("a", "b")])
        except Exception as error:  # The library raises plain Exceptions.
            raise UnreadableModel(f"{TOKENIZER} cannot be read: {str(error)[:300]}") from None
        self.single, self.pair = Template(single, examples[:1]), Template(pair, examples)
        own_side = (document.get("truncation") or {}).get("direction", "right")
        self._cuts_start = str(truncation_side or own_side).lower() == "left"
        self.vocabulary_size: int = self._library.get_vocab_size()
        paddings = map(self._library.token_to_id, ("[PAD]", "<pad>", "<|endoftext|>"))
        self.padding_id = (document.get("padding") or {}).get("pad_id") or next(filter(None, paddings), 0)

    def decode(self, ids: list[int]) -> str:
        return str(self._library.decode(ids, skip_special_tokens=False))

    def cut(self, ids: Array, most: int | None) -> Array:
        """Drops tokens on the side that the model's files name."""
        return ids[max(0, len(ids) - most) :] if self._cuts_start and most is not None else ids[:most]

    def encode(self, texts: Sequence[str], field: str) -> Iterator[Array]:
        """Each text's tokens, without special ones. `field` is what the request calls the texts."""
        for index, text in enumerate(texts):
            if len(text) > MOST_CHARACTERS:
                detail = f"Expected: at most {MOST_CHARACTERS} characters; Actual: {len(text)} in {field}[{index}]"
                raise TooLarge(f"The text is too large - {detail}")
        texts = [text.lower() for text in texts] if self._lower_case else texts
        try:
            encodings = self._library.encode_batch(texts, add_special_tokens=False)
        except TypeError:
            raise InvalidField(f"Invalid {field} - a text is not valid Unicode", field) from None
        except Exception as error:
            raise InferenceFailed(f"Inference failed - {TOKENIZER} cannot split the text: {str(error)[:300]}") from None
        return (np.array(each.ids, np.int32) for each in encodings)
