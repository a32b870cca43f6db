"""Text into token ids, and token ids into the rows that a model takes."""

import json
import re
import sys
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from corkage.errors import InferenceFailed, InvalidField, TooLarge, UnreadableModel
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.turns import Interruptible, Turns, at_once
from corkage.tasks.control_tokens import ControlTokens, Text, length_of
from corkage.tasks.model_folder import TOKENIZER
from corkage_client.wire.datatypes import Array

MOST_TEXTS, MOST_CHARACTERS, MOST_UNBROKEN_CHARACTERS = 2**14, 2**22, 2**17
# Each text is as much work as this many characters, and less work than the second number is not worth a thread.
TEXT_CHARACTERS, _LITTLE_WORK = 128, 2**16
# The library cannot be interrupted, so it is given about this many characters at a time.
_STEP_CHARACTERS = 2**15
# It takes up to this many bytes for a character, which may be four tokens.
_CHARACTER_BYTES = 256
# This many characters on each side of a break in a text show whether a token spans it.
_CONTEXT = 256
_BREAKS = (re.compile(r"(?<=\S) "), re.compile(r"\b"))

Result = TypeVar("Result")


class Row(NamedTuple):
    """One text, or one pair of texts, as the model sees it."""

    ids: Array
    types: Array
    # This many tokens at its start are left out of the pooling.
    unpooled: int = 0

    @property
    def size(self) -> int:
        return self.ids.nbytes + self.types.nbytes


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

    def drop_types(self) -> None:
        """A model that was never given types has seen every token as of type 0."""
        self._gaps = [Row(gap.ids, np.zeros_like(gap.types)) for gap in self._gaps]
        self._text_types = [0] * len(self._text_types)

    def row(self, *texts: Array) -> Row:
        ids, types = [self._gaps[0].ids], [self._gaps[0].types]
        for text, text_type, gap in zip(texts, self._text_types, self._gaps[1:], strict=True):
            ids += text, gap.ids
            types += np.full(len(text), text_type), gap.types
        return Row(np.concatenate(ids), np.concatenate(types))


class Tokenizer:
    """A tokenizer.json without its padding and truncation, which often differ from what the model is meant for."""

    def __init__(
        self,
        tokenizer_json: str,
        *,
        lower_case: bool = False,
        truncation_side: str | None = None,
        is_control: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """Special tokens are control tokens, and so is each other added token whose spelling `is_control` accepts."""
        self.turns = Turns()
        try:
            document = json.loads(tokenizer_json)
            if lower_case:
                steps = [{"type": "Lowercase"}, *filter(None, [document.get("normalizer")])]
                document["normalizer"] = {"type": "Sequence", "normalizers": steps}
            self._controls = ControlTokens(document, is_control)
            self._library = library_tokenizer(document)
            self._controls.learn_places(self._library)
            examples = [each.ids for each in self._library.encode_batch(["a", "b"], add_special_tokens=False)]
            single, pair = self._library.encode_batch(["a", ("a", "b")])
        except Exception as error:  # The library raises plain Exceptions.
            raise UnreadableModel(f"{TOKENIZER} cannot be read: {str(error)[:300]}") from None
        self.single, self.pair = Template(single, examples[:1]), Template(pair, examples)
        own_side = (document.get("truncation") or {}).get("direction", "right")
        self.cuts_start = str(truncation_side or own_side).lower() == "left"
        self.habits = _habits(document, self.single)
        self.vocabulary_size: int = self._library.get_vocab_size()
        aliases = self._controls.aliases
        self.control_tokens = frozenset(aliases)
        paddings = (self._library.token_to_id(aliases.get(each, each)) for each in ("[PAD]", "<pad>", "<|endoftext|>"))
        self.padding_id = (document.get("padding") or {}).get("pad_id") or next(filter(None, paddings), 0)

    def decode(self, ids: list[int]) -> str:
        """For ids without control tokens."""
        return str(self._library.decode(ids, skip_special_tokens=False))

    def ids_of(self, short_text: str) -> list[int]:
        return list(self._library.encode_batch([short_text], add_special_tokens=False)[0].ids)

    def cut(self, ids: Array, most: int | None) -> Array:
        """Drops tokens on the side that the model's files name."""
        return ids[max(0, len(ids) - most) :] if self.cuts_start and most is not None else ids[:most]

    async def run(self, work: Interruptible[Result], lengths: Sequence[int]) -> Result:
        """Runs `work`, which tokenises texts of these lengths, on the model's own threads if it is much."""
        check_count(len(lengths))
        is_little = sum(lengths) + TEXT_CHARACTERS * len(lengths) < _LITTLE_WORK
        return at_once(work) if is_little else await self.turns.run(work)

    def encode(
        self, texts: Sequence[Text], field: str, memory: ByteReservation, enough: int | None = None
    ) -> Interruptible[list[Array]]:
        """Each text's tokens, without the special ones around it. `field` is what the request calls the texts.

        A text of more than `enough` tokens may lack its end, unless that is the side which `cut` keeps.
        """
        for index, length in enumerate(map(length_of, texts)):
            if length > MOST_CHARACTERS:
                detail = f"Expected: at most {MOST_CHARACTERS} characters; Actual: {length} in {field}[{index}]"
                raise TooLarge(f"The text is too large - {detail}")
        tokens: list[Array] = []
        waiting, work = list[str](), 0
        for index, given in enumerate(texts):
            text = given if isinstance(given, str) else (yield from self._controls.for_library(given))
            if waiting and work + len(text) > _STEP_CHARACTERS:
                tokens += _kept(self._step(waiting, field, memory), memory)
                waiting, work = [], 0
                yield
            if len(text) > _STEP_CHARACTERS:
                memory.add(0 if text is given else sys.getsizeof(text))
                wanted = None if is_read_whole(given) else enough
                tokens.append((yield from self._in_pieces(text, field, index, memory, wanted)))
            else:
                waiting.append(text)
                work += len(text) + TEXT_CHARACTERS
        return tokens + _kept(self._step(waiting, field, memory), memory) if waiting else tokens

    def _in_pieces(
        self, text: str, field: str, index: int, memory: ByteReservation, enough: int | None
    ) -> Interruptible[Array]:
        """Each piece is read after the end of the one before it, so that it is not taken for the start of a text."""
        pieces, count, start, repeated = [], 0, 0, 0
        while start < len(text) and (enough is None or count <= enough or self.cuts_start):
            end, repeated_next = yield from self._find_break(text, start, field, memory)
            if end - start > _STEP_CHARACTERS + MOST_UNBROKEN_CHARACTERS:
                detail = f"Expected: at most {MOST_UNBROKEN_CHARACTERS} characters without a break between words"
                raise TooLarge(f"The text is too large - {detail}; Actual: more in {field}[{index}]")
            (ids,) = _kept(self._step([text[max(0, start - _CONTEXT) : end]], field, memory), memory)
            pieces.append(ids[repeated:])
            count, start, repeated = count + len(ids) - repeated, end, repeated_next
            yield
        with memory.part() as copy:
            copy.take(4 * count)
            return np.concatenate(pieces)

    def _find_break(self, text: str, start: int, field: str, memory: ByteReservation) -> Interruptible[tuple[int, int]]:
        """Where the piece from `start` can end, and how many tokens the context before that place has."""
        last = min(len(text), start + _STEP_CHARACTERS + MOST_UNBROKEN_CHARACTERS + 1)
        for near in range(start + _STEP_CHARACTERS, last, _STEP_CHARACTERS // 8):
            far = near + _STEP_CHARACTERS // 8
            places = (found.start() for each in _BREAKS for found in islice(each.finditer(text, near, far), 4))
            for place in (each for each in places if each < far):
                contexts = [text[place - _CONTEXT : place], text[place - _CONTEXT : place + _CONTEXT]]
                before, around = self._step(contexts, field, memory)
                if np.array_equal(before, around[: len(before)]):
                    return place, len(before)
            yield
        return len(text), 0

    def _step(self, texts: list[str], field: str, memory: ByteReservation) -> list[Array]:
        with memory.part() as scratch:
            scratch.take(_CHARACTER_BYTES * sum(map(len, texts)))
            try:
                encodings = self._library.encode_batch(texts, add_special_tokens=False)
            except TypeError:
                raise InvalidField.of(field, "a text is not valid Unicode") from None
            except Exception as error:
                detail = f"{TOKENIZER} cannot split the text: {str(error)[:300]}"
                raise InferenceFailed(f"Inference failed - {detail}") from None
            return [np.array(each.ids, np.int32) for each in encodings]


def library_tokenizer(document: dict[str, Any]) -> Any:
    # Only a server with a task pays for this import.
    import tokenizers

    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(document | {"padding": None, "truncation": None}))
    # Before its release 1.0, the library has no such step.
    return loaded.compile() if hasattr(loaded, "compile") else loaded


def _habits(document: dict[str, Any], single: Template) -> dict[str, bool]:
    """What the tokenizer does, by the keys with which a tokenizer_config.json can say the same."""
    # Where a token is added, a false value of these two keys is only left over from the slow tokenizer.
    ends = {"add_bos_token": single.opening, "add_eos_token": single.closing}
    habits = {key: False for key, tokens in ends.items() if not len(tokens)}
    normalizer, splitter = document.get("normalizer") or {}, document.get("pre_tokenizer") or {}
    if normalizer.get("type") == "BertNormalizer":
        lowers, strips = normalizer.get("lowercase", True), normalizer.get("strip_accents")
        habits |= {"do_lower_case": lowers, "strip_accents": lowers if strips is None else strips}
        habits["tokenize_chinese_chars"] = normalizer.get("handle_chinese_chars", True)
    if splitter.get("type") == "ByteLevel":
        habits["add_prefix_space"] = splitter.get("add_prefix_space", True)
    return habits


def is_read_whole(text: Text) -> bool:
    """Whether `encode` gives all of this text's tokens, however few are enough."""
    return length_of(text) <= _STEP_CHARACTERS


def check_count(count: int) -> None:
    if count > MOST_TEXTS:
        raise TooLarge(f"Too many texts - Expected: at most {MOST_TEXTS} in one request; Actual: {count}")


def _kept(tokens: list[Array], memory: ByteReservation) -> list[Array]:
    memory.take(4 * sum(map(len, tokens)))
    return tokens
