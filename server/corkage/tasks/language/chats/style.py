"""Turns a chat into the text of a model's prompt, with nothing left out."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from corkage.config.task_settings import LanguageSettings
from corkage.errors import InvalidField
from corkage.runtime.turns import Interruptible
from corkage.tasks.control_tokens import any_of
from corkage.tasks.language.chats import carrying_over
from corkage.tasks.language.chats.carrying_over import RESULT_MARKERS, HermesWords
from corkage.tasks.language.chats.messages import Draft, Turn
from corkage.tasks.language.chats.omissions import Item, Kind, Numbering
from corkage.tasks.language.chats.own_text import IMAGE
from corkage.tasks.language.chats.template import ChatTemplate, Writing, check_characters
from corkage.tasks.language.chats.template_habits import TemplateHabits
from corkage.tasks.language.replies.formats import HARMONY, HERMES, THINK, THINK_END, TOOL_FORMATS

Rewording = Callable[[Draft], Draft]


class Tool(NamedTuple):
    name: str
    # This is the function's object as the client wrote it, since templates print it.
    function: dict[str, Any]

    @property
    def parameters(self) -> dict[str, Any]:
        """A schema for the arguments, which are always an object."""
        given = self.function.get("parameters") or {"properties": {}, "additionalProperties": False}
        return {"type": "object"} | given


class Written(NamedTuple):
    # Its control tokens are in the alphabet of the style's `own`, and each image is `IMAGE`.
    text: str
    # These are indices of the chat's images, in the order of the text.
    images: list[int]


class ChatStyle:
    def __init__(self, template: ChatTemplate, settings: LanguageSettings, special_tokens: set[str]) -> None:
        """A reply's text lacks the special tokens, unless its parser needs them."""
        self.own, self._habits = template.own, TemplateHabits(template)
        own_format = self._habits.tool_format if self._habits.knows_tools else "hermes3"
        self.tool_parser = settings.tool_parser or own_format
        suggested = "gptoss" if own_format == "gptoss" else "qwen3" if THINK_END in template.source else "none"
        self.reasoning_parser = settings.reasoning_parser or suggested

        self._hermes = hermes = HermesWords(self.own)
        self._always = [] if self._habits.knows_tools else [hermes.with_calls_and_results, hermes.with_tools]
        self._remedies: list[tuple[set[Kind], Rewording]] = [
            ({"instructions"}, carrying_over.with_instructions_first),
            ({"instructions"}, carrying_over.with_instructions_from_the_user),
            ({"call"}, carrying_over.with_one_call_a_turn),
            ({"call", "result"}, hermes.with_calls_and_results),
        ]
        if own_format in ("hermes3", None):
            self._remedies.append(({"tool"}, hermes.with_tools))
        self._writes_result_markers = RESULT_MARKERS[0] in template.source
        self._plain_result_markers = [each for each in RESULT_MARKERS if each not in self.own.control_tokens]
        # Harmony's markers begin and end whole messages, and never stay in a reply's content.
        calls = TOOL_FORMATS.get(self.tool_parser or "", HERMES)
        in_replies = {THINK, THINK_END, *(() if calls is HARMONY else calls.markers)}
        in_replies |= self._habits.reply_markers - special_tokens - {*RESULT_MARKERS}
        self._reply_markers = any_of(in_replies.intersection(self.own.control_tokens))

    def write(self, given: Draft, writing: Writing) -> Interruptible[Written]:
        """The request's texts have to be valid Unicode."""
        messages, characters = [], 0
        for message in given.messages:
            check_characters(characters := characters + sum(map(len, message.texts)), writing)
            messages.append(self._as_understood(message))
            yield
        draft = given._replace(messages=messages)
        rewordings = yield from self._rewordings_for(draft, writing)
        if self._writes_result_markers or self._hermes.with_calls_and_results in rewordings:
            self._check_results_stand_apart(draft, writing.field)
        draft = _reworded(draft, rewordings)
        text = yield from self._habits.render(draft, writing)
        if text.count(IMAGE) != len(images := draft.images):
            detail = "the model's chat template leaves out an image, or a text spells the placeholder of one"
            raise InvalidField.of(writing.field, detail)
        return Written(text, images)

    def _as_understood(self, message: Turn) -> Turn:
        if message.role == "developer" and not self._habits.knows_developer:
            return message._replace(role="system")
        if message.role == "assistant":
            # The model wrote the markers of its reasoning and its calls as tokens, so it reads them as tokens too.
            mark, markers = self.own.marked, self._reply_markers
            return message._replace(parts=[mark(x, markers) if isinstance(x, str) else x for x in message.parts])
        return message

    def _rewordings_for(self, draft: Draft, writing: Writing) -> Interruptible[list[Rewording]]:
        """What it takes for the template to print the whole chat, which is usually nothing."""
        numbering, chosen = Numbering(), list[Rewording]()
        numbered = yield from numbering.copy_of(draft)
        writing = writing._replace(added_characters=numbering.added_characters)

        def missing_with(*rewordings: Rewording) -> Interruptible[list[Item]]:
            text = yield from self._habits.render(_reworded(numbered, [*rewordings, *self._always]), writing)
            return numbering.missing_from(text)

        missing = yield from missing_with()
        for kinds, remedy in self._remedies if missing else ():
            if any(item.kind in kinds for item in missing):
                with suppress(InvalidField):
                    if len(still_missing := (yield from missing_with(*chosen, remedy))) < len(missing):
                        chosen, missing = [*chosen, remedy], still_missing
        if missing:
            field = "tools" if missing[0].kind == "tool" else writing.field
            raise InvalidField.of(field, f"the model's chat template leaves out {missing[0]}")
        return chosen + self._always

    def _check_results_stand_apart(self, draft: Draft, field: str) -> None:
        """Where the markers of a result are not tokens, a text that spells them could not be told from a result."""
        if not self._plain_result_markers or not (draft.functions or any(each.calls for each in draft.messages)):
            return
        for place, message in enumerate(draft.messages, 1):
            text = "".join(message.texts) if message.role in ("user", "tool") else ""
            if marker := next((each for each in self._plain_result_markers if each in text), None):
                detail = f"message {place} holds {marker}, which this model would take for the edge of a tool's result"
                raise InvalidField.of(field, detail)


def _reworded(draft: Draft, rewordings: Sequence[Rewording]) -> Draft:
    for rewording in rewordings:
        draft = rewording(draft)
    return draft
