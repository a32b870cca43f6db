"""A chat as a client writes it, into the chat that a language model takes."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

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
_ChatBody = schemas.ChatRequest | schemas.ResponsesRequest


def options_of(request: schemas.TextRequest, **others: Any) -> Options:
    given = type(request).model_fields
    return Options(**{name: getattr(request, name) for name in _OPTIONS if name in given} | others)


def constraint_of(given: schemas.ResponseFormat | schemas.TextFormat | None) -> Constraint | None:
    if not given or given.type == "text":
        return None
    if given.type == "regex":
        return Constraint("Regex", given.pattern or "")
    if given.type == "json_object":
        return Constraint.of_schema({"type": "object"})
    schema = given.json_schema
    return Constraint.of_schema(schema.json_schema if isinstance(schema, schemas.NamedSchema) else schema or {})


async def chat_for(
    model: LanguageModel, request: _ChatBody, given: Iterable[schemas.ChatMessage], context: Context
) -> Chat:
    """The messages are read only once, and off the event loop if they are many."""
    if isinstance(request, schemas.ChatRequest):
        field, functions, effort = "messages", [tool.function for tool in request.tools], request.reasoning_effort
    else:
        field, functions, effort = "input", list(request.tools), request.reasoning.effort
    urls: list[str] = []
    messages = await model.tokenizer.run(_messages(given, urls), [context.call.memory.request_size])
    if urls and not model.takes_images:
        raise InvalidField.of(field, f"{context.call.name!r} takes no images")
    if len(urls) > MOST_IMAGES:
        raise TooLarge(f"Too many images - Expected: at most {MOST_IMAGES}; Actual: {len(urls)}")
    tools, use = _tool_use(request, functions)
    variables = dict(request.chat_template_kwargs)
    if reserved := variables.keys() & {"messages", "tools"}:
        raise InvalidField.of("chat_template_kwargs", f"{min(reserved)} is a field of the request itself")
    if effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"} | variables
    images = [await _image(model, url, number, context) for number, url in enumerate(urls, 1)]
    return Chat(messages, images if model.takes_images else None, tools, use, variables, field)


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


def _tool_use(request: _ChatBody, functions: Sequence[schemas.Function]) -> tuple[list[Tool], ToolUse]:
    """The tools that the prompt describes, and how the reply may use them."""
    tools = callable_tools = list(map(_tool, functions))
    choice = request.tool_choice
    for name, count in Counter(tool.name for tool in tools).most_common(1):
        if count > 1:
            raise InvalidField.of("tools", f"{short_repr(name)} is defined twice")
    if choice == "none":
        return [], ToolUse()
    if isinstance(choice, schemas.NamedFunction):
        return tools, ToolUse(_named(tools, [choice]), is_forced=True, allows_several=False)
    if isinstance(choice, schemas.AllowedTools):
        callable_tools, choice = _named(tools, choice.tools), choice.mode
    if choice == "required" and not callable_tools:
        raise InvalidField.of("tool_choice", "a call is required, but there are no tools")
    return tools, ToolUse(callable_tools, choice == "required", request.parallel_tool_calls)


def _tool(function: schemas.Function) -> Tool:
    given = ((key, getattr(function, key)) for key in schemas.Function.model_fields)
    return Tool(function.name, {key: value for key, value in given if value is not None})


def _named(tools: list[Tool], chosen: Sequence[schemas.NamedFunction]) -> list[Tool]:
    names = {each.name for each in chosen}
    if unknown := names - {tool.name for tool in tools}:
        raise InvalidField.of("tool_choice", f"{short_repr(min(unknown))} is not among the tools")
    return [tool for tool in tools if tool.name in names]
