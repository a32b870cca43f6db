"""A chat into a model's prompt, and into the format that the reply will have."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.errors import InvalidField, LoadError
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.threads import offload_if_large
from corkage.servables.generation.language.chat_style import ChatStyle, Tool
from corkage.servables.generation.language.chat_template import ChatTemplate, Message
from corkage.servables.generation.language.constraints import ToolUse
from corkage.servables.generation.language.prompts import Prompt, PromptMaker
from corkage.servables.generation.language.recipe import LanguageRecipe
from corkage.servables.generation.language.reply_formats import (
    HARMONY,
    HERMES,
    THINK,
    THINK_END,
    TOOL_FORMATS,
    ReplyFormat,
)
from corkage_client.wire.datatypes import Array

# Writing a message or a tool with a template is about as much work as decoding this many bytes.
_MESSAGE_WORK = 2**12


class Chat(NamedTuple):
    messages: list[Message]
    # Each has its tag in a message's text.
    images: Sequence[Array]
    # The prompt describes these tools, and `use` says which of them the reply may call.
    tools: Sequence[Tool]
    use: ToolUse
    template_variables: dict[str, Any]
    # This is what the request calls its messages.
    field: str


class Chats:
    def __init__(self, recipe: LanguageRecipe, settings: ModelSettings, prompts: PromptMaker) -> None:
        self._prompts, self.warnings = prompts, list[str]()
        self._style: ChatStyle | None = None
        self._why_no_chat = "it has no chat template"
        if "default" in recipe.templates:
            try:
                self._style = ChatStyle(ChatTemplate(recipe.templates, recipe.special_tokens), settings)
            except (LoadError, InvalidField) as error:
                self._why_no_chat = str(error)
                self.warnings.append(f"it serves only completions, and no chat: {error}")

    async def read(self, chat: Chat, memory: ByteReservation) -> tuple[Prompt, ReplyFormat]:
        if not (style := self._style):
            raise InvalidField(f"Invalid model - {self._why_no_chat}; use /v1/completions", "model")
        self._prompts.check_length(len(chat.messages), chat.field, is_exact=False)
        work = _MESSAGE_WORK * (len(chat.messages) + len(chat.tools)) + memory.request_size
        arguments = chat.messages, chat.tools, chat.template_variables, self._prompts.most_characters
        text = await offload_if_large(work, style.prompt, *arguments)
        prompt = await self._prompts.of_chat(text, chat.images, chat.field, memory)
        return prompt, _reply_format(style, chat.use, text)

    def describe(self) -> dict[str, Any]:
        style = self._style
        return {
            "chat": bool(style),
            "tool_parser": style and style.tool_parser,
            "reasoning_parser": style and style.reasoning_parser,
        }


def _reply_format(style: ChatStyle, use: ToolUse, prompt: str) -> ReplyFormat:
    tools = TOOL_FORMATS.get(style.tool_parser or "") if use.tools else None
    if "gptoss" in (style.tool_parser, style.reasoning_parser):
        tools = HARMONY
    elif use.is_forced:
        tools = tools or HERMES
    elif use.tools and not style.tool_parser:
        raise InvalidField(
            "Invalid tools - no parser reads this model's tool calls. Force a call with tool_choice, or give the "
            "model a tool_parser; none leaves the calls in the content",
            "tools",
        )
    # A template turns reasoning off by closing it before it has begun.
    ending = prompt[-64:].rstrip()
    may_think = style.reasoning_parser == "qwen3" and not ending.endswith(THINK_END)
    return ReplyFormat(tools, {tool.name for tool in use.tools}, may_think, may_think and ending.endswith(THINK))
