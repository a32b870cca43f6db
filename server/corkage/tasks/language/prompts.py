"""Text into a prompt that the engine can be trusted with."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from corkage.errors import InvalidField, TooLong, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.turns import Interruptible
from corkage.tasks.control_tokens import Stretch, length_of
from corkage.tasks.language.chats.carrying_over import RESULT_MARKERS
from corkage.tasks.language.chats.own_text import IMAGE, is_marker
from corkage.tasks.language.recipe import LanguageRecipe
from corkage.tasks.language.replies.formats import THINK, THINK_END, TOOL_FORMATS
from corkage.tasks.language.replies.vocabulary import Vocabulary
from corkage.tasks.tokenization import MOST_CHARACTERS, Tokenizer, is_read_whole
from corkage_client.wire.datatypes import Array

_VISION_TAG = "<ov_genai_"
# The server writes or reads these itself, whether or not the model's template has them.
_SERVERS_MARKERS = (THINK, THINK_END, *RESULT_MARKERS, *(x for each in TOOL_FORMATS.values() for x in each.markers))


class Prompt(NamedTuple):
    text: str
    # A vision model has more tokens than these, since each image becomes many.
    ids: Array
    images: Sequence[Array] = ()


class PromptMaker:
    """The engine checks neither a prompt's length nor its ids. `field` is what the request calls its prompt."""

    def __init__(self, recipe: LanguageRecipe, context: int) -> None:
        sources = [recipe.template or "", recipe.tool_template or ""]
        protocol = " ".join([*sources, *recipe.special_tokens.values(), *_SERVERS_MARKERS])
        self.tokenizer = Tokenizer(recipe.tokenizer_json, is_control=lambda spelling: is_marker(spelling, protocol))
        self.vocabulary = vocabulary = Vocabulary(recipe.tokenizer_json, self.tokenizer)
        self.context, self._known_ids = context, min(vocabulary.size, recipe.vocabulary_size or vocabulary.size)
        # A longer text cannot fit, whatever its tokens are.
        self.most_characters = min(context * vocabulary.longest, MOST_CHARACTERS)

    def of_chat(
        self, stretches: Sequence[Stretch], images: Sequence[Array], field: str, memory: ByteReservation
    ) -> Interruptible[Prompt]:
        """A chat template writes the special tokens itself. Each image is `IMAGE` in the text."""
        text, counted = "".join([each.text for each in stretches]), stretches
        if images:
            first, *others = text.split(IMAGE)
            text = first + "".join(f"{_VISION_TAG}image_{index}>{after}" for index, after in enumerate(others))
            counted = [each._replace(text=each.text.replace(IMAGE, "")) for each in stretches]
        ids = yield from self._encode(counted, field, memory)
        return Prompt(text, self._checked(ids, field), images)

    def of_completions(
        self, given: Sequence[str | Sequence[int]], memory: ByteReservation
    ) -> Interruptible[list[Prompt]]:
        prompts = []
        for each in given:
            if isinstance(each, str):
                ids = yield from self._encode([Stretch(each, is_trusted=True)], "prompt", memory)
                prompts.append(Prompt(each, self._checked(self.tokenizer.single.row(ids).ids, "prompt")))
            else:
                self.check_length(len(each), "prompt")
                ids = self._checked(np.array(each, object), "prompt")
                prompts.append(Prompt(self.vocabulary.text_of(list(each)), ids))
            yield
        return prompts

    def for_vision_model(self, prompt: Prompt, field: str) -> str:
        """Its engine tokenises the text itself, and would add the opening token once more."""
        if prompt.text.count(_VISION_TAG) != len(prompt.images):
            raise _not_plain_to_vision_model(_VISION_TAG, field)
        return prompt.text.removeprefix(self.vocabulary.text_of(self.tokenizer.single.opening.tolist()))

    def check_for_vision_model(self, stretches: Sequence[Stretch], field: str) -> Interruptible[None]:
        """Its engine takes every spelling of a control token for that token, whoever wrote it."""
        whole = "".join([each.text for each in stretches])
        trusted = IMAGE.join([each.text for each in stretches if each.is_trusted])
        for token in self.tokenizer.control_tokens:
            if whole.count(token) != trusted.count(token):
                raise _not_plain_to_vision_model(token, field)
            yield

    def check_length(self, tokens: int, field: str, *, is_exact: bool = True) -> None:
        if tokens >= self.context:
            actual = f"{'' if is_exact else 'at least '}{tokens}"
            detail = f"Expected: fewer than {self.context} tokens, which is the model's context; Actual: {actual}"
            raise TooLong(f"The prompt is too long - {detail}", field)

    def _encode(self, text: Sequence[Stretch], field: str, memory: ByteReservation) -> Interruptible[Array]:
        self.check_length(length_of(text) // self.vocabulary.longest, field, is_exact=False)
        (ids,) = yield from self.tokenizer.encode([text], field, memory, self.context)
        if not is_read_whole(text):
            self.check_length(len(ids), field, is_exact=False)
        return ids

    def _checked(self, ids: Array, field: str) -> Array:
        if not len(ids):
            raise InvalidField.of(field, "it has no tokens")
        self.check_length(len(ids), field)
        if len(strays := ids[(ids < 0) | (ids >= self._known_ids)]):
            detail = f"Expected: token ids from 0 to {self._known_ids - 1}; Actual: {short_repr(int(strays[0]))}"
            raise InvalidField.of(field, detail)
        return ids.astype(np.int32)


def _not_plain_to_vision_model(spelled: str, field: str) -> InvalidField:
    return InvalidField.of(field, f"a text holds {spelled}, which a vision model cannot read as plain text")
