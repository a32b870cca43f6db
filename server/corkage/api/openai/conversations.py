"""A chat as a client writes it, into the chat that a language model takes."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any, NamedTuple

from corkage.api.openai import text_schemas as schemas
from corkage.api.openai.media import read_media, rgba_pixels
from corkage.api.openai.replies import Context
from corkage.errors import InvalidField, TooLarge, short_repr
from corkage.runtime.threads import run_blocking
from corkage.runtime.turns import Interruptible
from corkage.tasks.language.chats.messages import PastCall, Turn
from corkage.tasks.language.chats.rendering import Chat
from corkage.tasks.language.chats.style import Tool
from corkage.tasks.language.constraints.grammar import Constraint, ToolUse
from corkage.tasks.language.model import LanguageModel
from corkage.tasks.language.sampling import Options
from corkage_client.wire.datatypes import Array

MOST_IMAGES = 64
_OPTIONS = [field.name for field in fields(Options)]


class Conversation(NamedTuple):
    """What chat completions and responses have in common."""

    # These are read only once, and off the event loop if they are many.
    messages: Iterable[schemas.ChatMessage]
    functions: Sequence[schemas.Function]
    tool_choice: str | schemas.NamedFunction | schemas.AllowedTools
    parallel_tool_calls: bool
    template_variables: dict[str, Any]
    reasoning_effort: str | None
    field: str
    # If it is given, the oldest turns may be dropped to leave room for an answer of this many tokens.
    room_to_make: int | None = None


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
    messages = await model.tokenizer.run(_messages(conversation.messages, urls), [context.call.memory.request_size])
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
    images = [await _image(model, url, number, context) for number, url in enumerate(urls, 1)]
    return Chat(
        messages, images if model.takes_images else None, tools, use, variables, field, conversation.room_to_make
    )


async def _image(model: LanguageModel, url: str, number: int, context: Context) -> Array:
    file = await run_blocking(lambda: read_media(url, context.settings, context.budget))

    def decode() -> Interruptible[Array]:
        yield
        return rgba_pixels(file, f"image {number}", context.budget)[0]

    return await model.tokenizer.turns.run(decode())


def _messages(given: Iterable[schemas.ChatMessage], urls: list[str]) -> Interruptible[list[Turn]]:
    """The URL of each image is added to `urls`."""
    messages = []
    for message in given:
        messages.append(_message(message, urls))
        yield
    return messages


def _message(given: schemas.ChatMessage, urls: list[str]) -> Turn:
    parts: list[str | int] = []
    for part in given.content:
        if part.type == "image_url" and part.image_url:
            parts.append(len(urls))
            urls.append(part.image_url.url)
        else:
            parts.append(getattr(part, part.type))
    if given.refusal:
        parts.append(given.refusal)
    calls = [PastCall(call.id, call.function.name, _arguments(call)) for call in given.tool_calls]
    return Turn(given.role, parts, given.name, given.reasoning_content, calls, given.tool_call_id)


def _arguments(call: schemas.PastToolCall) -> object:
    """Templates expect an object. What is not JSON reaches them as the text that it is."""
    if isinstance(arguments := call.function.arguments, str):
        with suppress(ValueError, RecursionError):
            return json.loads(arguments or "{}")
    return arguments


def _tool_use(conversation: Conversation) -> tuple[list[Tool], ToolUse]:
    """The tools that the prompt describes, and how the reply may use them."""
    tools = callable_tools = list(map(_tool, conversation.functions))
    choice = conversation.tool_choice
    for name, count in Counter(tool.name for tool in tools).most_common(1):
        if count > 1:
            raise InvalidField(f"Invalid tools - {short_repr(name)} is defined twice", "tools")
    if choice == "none":
        return [], ToolUse()
    if isinstance(choice, schemas.NamedFunction):
        return tools, ToolUse(_named(tools, [choice]), is_forced=True, allows_several=False)
    if isinstance(choice, schemas.AllowedTools):
        callable_tools, choice = _named(tools, choice.tools), choice.mode
    if choice == "required" and not callable_tools:
        raise InvalidField("Invalid tool_choice - a call is required, but there are no tools", "tool_choice")
    return tools, ToolUse(callable_tools, choice == "required", conversation.parallel_tool_calls)


def _tool(function: schemas.Function) -> Tool:
    given = ((key, getattr(function, key)) for key in schemas.Function.model_fields)
    return Tool(function.name, {key: value for key, value in given if value is not None})


def _named(tools: list[Tool], chosen: Sequence[schemas.NamedFunction]) -> list[Tool]:
    names = {each.name for each in chosen}
    if unknown := names - {tool.name for tool in tools}:
        raise InvalidField(f"Invalid tool_choice - {short_repr(min(unknown))} is not among the tools", "tool_choice")
    return [tool for tool in tools if tool.name in names]
