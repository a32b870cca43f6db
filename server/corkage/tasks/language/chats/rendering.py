"""A chat into a model's prompt, and into the format that the reply will have."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from corkage.config.task_settings import LanguageSettings
from corkage.errors import InvalidField, LoadError
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.turns import Interruptible
from corkage.tasks.language.chats.messages import Draft, Turn
from corkage.tasks.language.chats.style import ChatStyle, Tool
from corkage.tasks.language.chats.template import ChatTemplate, Writing
from corkage.tasks.language.chats.truncation import longest_end
from corkage.tasks.language.constraints.grammar import ToolUse
from corkage.tasks.language.prompts import Prompt, PromptMaker
from corkage.tasks.language.recipe import LanguageRecipe
from corkage.tasks.language.replies.formats import (
    HARMONY,
    HERMES,
    THINK,
    THINK_END,
    TOOL_FORMATS,
    ReplyFormat,
)
from corkage_client.wire.datatypes import Array

# Writing a message or a tool with a template is about as much work as tokenising this many characters.
_MESSAGE_WORK = 2**10
_as_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class Chat(NamedTuple):
    messages: list[Turn]
    # It is None unless the model takes images.
    images: Sequence[Array] | None
    # The prompt describes these tools, and `use` says which of them the reply may call.
    tools: Sequence[Tool]
    use: ToolUse
    template_variables: dict[str, Any]
    # This is what the request calls its messages.
    field: str
    # If it is given, the oldest turns may be dropped to leave room for an answer of this many tokens.
    room_to_make: int | None = None


class Chats:
    def __init__(self, recipe: LanguageRecipe, settings: LanguageSettings, prompts: PromptMaker) -> None:
        self._prompts, self.warnings = prompts, list[str]()
        self._style: ChatStyle | None = None
        self._why_no_chat = "it has no chat template"
        if (source := recipe.template) is not None:
            try:
                tokens = recipe.special_tokens, prompts.tokenizer.control_tokens
                special = {prompts.vocabulary.text_of([each]) for each in prompts.vocabulary.special_ids}
                self._style = ChatStyle(ChatTemplate(source, recipe.tool_template, *tokens), settings, special)
            except (LoadError, InvalidField) as error:
                self._why_no_chat = str(error)
                self.warnings.append(f"it serves only completions, and no chat: {error}")

    async def read(self, chat: Chat, memory: ByteReservation) -> tuple[Prompt, ReplyFormat]:
        if not (style := self._style):
            raise InvalidField.of("model", f"{self._why_no_chat}; use /v1/completions")
        work = _MESSAGE_WORK * (len(chat.messages) + len(chat.tools)) + memory.request_size
        prompt = await self._prompts.tokenizer.run(self._prompt(style, chat, memory), [work])
        return prompt, _reply_format(style, chat.use, prompt.text)

    def _prompt(self, style: ChatStyle, chat: Chat, memory: ByteReservation) -> Interruptible[Prompt]:
        prompts, functions = self._prompts, [tool.function for tool in chat.tools]
        writing = Writing(chat.template_variables, prompts.most_characters, chat.field)

        def prompt_of(messages: Sequence[Turn]) -> Interruptible[Prompt]:
            prompts.check_length(len(messages), chat.field, is_exact=False)
            text, order = yield from style.write(Draft(messages, functions), writing)
            stretches, images = list(style.own.stretches(text)), []
            if chat.images is not None:
                yield from prompts.check_for_vision_model(stretches, chat.field)
                images = [chat.images[index] for index in order]
            return (yield from prompts.of_chat(stretches, images, chat.field, memory))

        given: dict[str, Sequence[object]] = {
            chat.field: chat.messages,
            "tools": functions,
            "chat_template_kwargs": [chat.template_variables],
        }
        for field, values in given.items():
            yield from _check_unicode(values, field)
        if chat.room_to_make is None:
            return (yield from prompt_of(chat.messages))
        most_tokens = prompts.context - min(chat.room_to_make, prompts.context // 4)
        return (yield from longest_end(chat.messages, most_tokens, prompt_of))

    def describe(self) -> dict[str, Any]:
        style = self._style
        return {
            "chat": bool(style),
            "tool_parser": style and style.tool_parser,
            "reasoning_parser": style and style.reasoning_parser,
        }


def _check_unicode(values: Sequence[object], field: str) -> Interruptible[None]:
    """JSON can spell a lone surrogate, which would pass for a piece of one of the template's own tokens."""
    for value in filter(None, values):
        try:
            _as_json(value).encode()
        except (UnicodeEncodeError, RecursionError):
            raise InvalidField.of(field, "a text is not valid Unicode, or is nested too deeply") from None
        yield


def _reply_format(style: ChatStyle, use: ToolUse, prompt: str) -> ReplyFormat:
    tools = TOOL_FORMATS.get(style.tool_parser or "") if use.tools else None
    if "gptoss" in (style.tool_parser, style.reasoning_parser):
        tools = HARMONY
    elif use.is_forced:
        tools = tools or HERMES
    elif use.tools and not style.tool_parser:
        raise InvalidField.of(
            "tools",
            "no parser reads this model's tool calls. Force a call with tool_choice, or give the "
            "model a tool_parser; none leaves the calls in the content",
        )
    # A template turns reasoning off by closing it before it has begun.
    ending = prompt[-64:].rstrip()
    may_think = style.reasoning_parser == "qwen3" and not ending.endswith(THINK_END)
    return ReplyFormat(tools, {tool.name for tool in use.tools}, may_think, may_think and ending.endswith(THINK))
