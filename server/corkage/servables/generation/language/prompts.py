"""Text into a prompt that the engine can be trusted with."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from corkage.errors import InvalidField, TooLong, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.turns import Interruptible
from corkage.servables.generation.language.recipe import LanguageRecipe
from corkage.servables.generation.language.vocabulary import Vocabulary
from corkage.servables.tasks.control_tokens import Stretch
from corkage.servables.tasks.tokenization import Tokenizer, is_read_whole
from corkage_client.wire.datatypes import Array

_VISION_TAG = "<ov_genai_"
_IMAGE_TAG = re.compile(rf"{_VISION_TAG}image_\d+>")


def image_tag(index: int) -> str:
    """What stands for an image in a vision model's prompt."""
    return f"{_VISION_TAG}image_{index}>"


class Prompt(NamedTuple):
    text: str
    # A vision model has more tokens than these, since each image becomes many.
    ids: Array
    images: Sequence[Array] = ()


class PromptMaker:
    """The engine checks neither a prompt's length nor its ids. `field` is what the request calls its prompt."""

    def __init__(self, recipe: LanguageRecipe, context: int) -> None:
        self.tokenizer = Tokenizer(recipe.tokenizer_json)
        self.vocabulary = vocabulary = Vocabulary(recipe.tokenizer_json, self.tokenizer)
        self._context, self._known_ids = context, min(vocabulary.size, recipe.vocabulary_size or vocabulary.size)
        # A longer text cannot fit, whatever its tokens are.
        self.most_characters = context * vocabulary.longest

    async def of_chat(self, text: str, images: Sequence[Array], field: str, memory: ByteReservation) -> Prompt:
        """A chat template writes the special tokens itself."""
        plain = _IMAGE_TAG.sub("", text) if images else text
        ids = await self.tokenizer.run(self._encode(plain, field, memory), [len(plain)])
        return Prompt(text, self._checked(ids, field), images)

    async def of_completions(self, given: Sequence[str | Sequence[int]], memory: ByteReservation) -> list[Prompt]:
        return await self.tokenizer.run(self._of_completions(given, "prompt", memory), list(map(len, given)))

    def _of_completions(
        self, given: Sequence[str | Sequence[int]], field: str, memory: ByteReservation
    ) -> Interruptible[list[Prompt]]:
        prompts = []
        for each in given:
            if isinstance(each, str):
                ids = yield from self._encode(each, field, memory)
                prompts.append(Prompt(each, self._checked(self.tokenizer.single.row(ids).ids, field)))
            else:
                self.check_length(len(each), field)
                prompts.append(
                    Prompt(self.vocabulary.text_of(list(each)), self._checked(np.array(each, object), field))
                )
            yield
        return prompts

    def for_vision_model(self, prompt: Prompt, field: str) -> str:
        """Its engine tokenises the text itself, and would add the opening token once more."""
        if prompt.text.count(_VISION_TAG) != len(prompt.images):
            detail = f"its text holds {_VISION_TAG}, or the chat template leaves out a message with an image"
            raise InvalidField(f"Invalid {field} - {detail}", field)
        return prompt.text.removeprefix(self.vocabulary.text_of(self.tokenizer.single.opening.tolist()))

    def check_length(self, tokens: int, field: str, *, is_exact: bool = True) -> None:
        if tokens >= self._context:
            actual = f"{'' if is_exact else 'at least '}{tokens}"
            detail = f"Expected: fewer than {self._context} tokens, which is the model's context; Actual: {actual}"
            raise TooLong(f"The prompt is too long - {detail}", field)

    def _encode(self, text: str, field: str, memory: ByteReservation) -> Interruptible[Array]:
        self.check_length(len(text) // self.vocabulary.longest, field, is_exact=False)
        (ids,) = yield from self.tokenizer.encode([[Stretch(text, is_trusted=True)]], field, memory, self._context)
        if not is_read_whole(text):
            self.check_length(len(ids), field, is_exact=False)
        return ids

    def _checked(self, ids: Array, field: str) -> Array:
        if not len(ids):
            raise InvalidField(f"Invalid {field} - it has no tokens", field)
        self.check_length(len(ids), field)
        if len(strays := ids[(ids < 0) | (ids >= self._known_ids)]):
            detail = f"Expected: token ids from 0 to {self._known_ids - 1}; Actual: {short_repr(int(strays[0]))}"
            raise InvalidField(f"Invalid {field} - {detail}", field)
        return ids.astype(np.int32)
