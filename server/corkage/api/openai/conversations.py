"""A chat as a client writes it, into the chat that a language model takes."""

import asyncio
import json
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, NamedTuple

from corkage.api.openai import text_schemas as schemas
from corkage.api.openai.media import read_media, rgba_pixels
from corkage.api.openai.replies import Context
from corkage.errors import InvalidField, TooLarge, short_repr
from corkage.runtime.threads import offload_if_large, run_blocking
from corkage.servables.generation.language.chat_style import Tool
from corkage.servables.generation.language.chat_template import Message
from corkage.servables.generation.language.chats import Chat
from corkage.servables.generation.language.constraints import Constraint, ToolUse
from corkage.servables.generation.language.model import LanguageModel
from corkage.servables.generation.language.prompts import image_tag
from corkage.servables.generation.language.sampling import Options
from corkage_client.wire.datatypes import Array

MOST_IMAGES = 64
_OPTIONS = [field.name for field in fields(Options)]


class Conversation(NamedTuple):
    """What chat completions and responses have in common."""

    messages: Sequence[schemas.ChatMessage]
    functions: Sequence[schemas.Function]
    tool_choice: str | schemas.NamedFunction
    parallel_tool_calls: bool
    template_variables: dict[str, Any]
    reasoning_effort: str | None
    field: str


def options_of(request: schemas.TextRequest, **others: Any) -> Options:
    given = type(request).model_fields
    return Options(**{name: getattr(request, name) for name in _OPTIONS if name in given} | others)


def constraint_of(kind: str, schema: dict[str, Any] | None, pattern: str | None = None) -> Constraint | None:
    if kind == "regex":
        return Constraint("Regex", pattern or "")
    return (
        None if kind == "text" else Constraint.of_schema(schema or {} if kind == "json_schema" else {"type": "object"})
    )


def constraint_of_format(given: schemas.ResponseFormat | None) -> Constraint | None:
    if not given:
        return None
    return constraint_of(given.type, given.json_schema.json_schema if given.json_schema else None, given.pattern)


async def chat_for(model: LanguageModel, conversation: Conversation, context: Context) -> Chat:
    field, urls = conversation.field, list[str]()
    size = context.call.memory.request_size
    messages = await offload_if_large(size, lambda: [_message(each, urls) for each in conversation.messages])
    if urls and not model.takes_images:
        raise InvalidField(f"Invalid {field} - {context.call.name!r} takes no images", field)
    if len(urls) > MOST_IMAGES:
        raise TooLarge(f"Too many images - Expected: at most {MOST_IMAGES}; Actual: {len(urls)}")
    tools, use = _tool_use(conversation)
    variables = dict(conversation.template_variables)
    if reserved := variables.keys() & {"messages", "tools"}:
        text = f"Invalid chat_template_kwargs - {min(reserved)} is a field of the request itself"
        raise InvalidField(text, "chat_template_kwargs")
    if effort := conversation.reasoning_effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    images = [await _image(url, number, context) for number, url in enumerate(urls, 1)]
    return Chat(messages, images, tools, use, variables, field)


async def _image(url: str, number: int, context: Context) -> Array:
    file = await run_blocking(lambda: read_media(url, context.settings, context.budget))
    return (await asyncio.to_thread(rgba_pixels, file, f"image {number}", context.budget))[0]


def _message(given: schemas.ChatMessage, urls: list[str]) -> Message:
    """The URL of each image is added to `urls`."""
    texts = []
    for part in given.content:
        if part.type == "image_url" and part.image_url:
            texts.append(image_tag(len(urls)))
            urls.append(part.image_url.url)
        else:
            texts.append(getattr(part, part.type))
    message: Message = {"role": given.role, "content": "\n".join(texts)}
    message |= {key: value for key in ("name", "tool_call_id", "reasoning_content") if (value := getattr(given, key))}
    if given.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": _arguments(call)}}
            for call in given.tool_calls
        ]
    return message


def _arguments(call: schemas.PastToolCall) -> object:
    """Templates expect an object. What is not JSON reaches them as the text that it is."""
    if isinstance(arguments := call.function.arguments, str):
        with suppress(ValueError, RecursionError):
            return json.loads(arguments or "{}")
    return arguments


def _tool_use(conversation: Conversation) -> tuple[list[Tool], ToolUse]:
    keys, choice = set(schemas.Function.model_fields), conversation.tool_choice
    tools = [Tool(each.name, each.model_dump(include=keys, exclude_none=True)) for each in conversation.functions]
    for name, count in Counter(tool.name for tool in tools).most_common(1):
        if count > 1:
            raise InvalidField(f"Invalid tools - {short_repr(name)} is defined twice", "tools")
    if choice == "none":
        return [], ToolUse()
    if isinstance(choice, schemas.NamedFunction):
        if not (named := [tool for tool in tools if tool.name == choice.name]):
            raise InvalidField(f"Invalid tool_choice - {short_repr(choice.name)} is not among the tools", "tool_choice")
        return tools, ToolUse(named, is_forced=True, allows_several=False)
    if choice == "required" and not tools:
        raise InvalidField("Invalid tool_choice - a call is required, but there are no tools", "tool_choice")
    return tools, ToolUse(tools, choice == "required", conversation.parallel_tool_calls)
