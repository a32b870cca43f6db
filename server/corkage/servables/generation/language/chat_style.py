"""Turns a chat into a model's prompt. What its template can do is found out by trying it."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from os.path import commonprefix
from typing import Any, NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.errors import InvalidField, UnreadableModel
from corkage.servables.generation.language.chat_template import ChatTemplate, Message
from corkage.servables.generation.language.parts import ToolCall
from corkage.servables.generation.language.reply_formats import (
    HERMES,
    THINK_END,
    TOOL_FORMATS,
    ReplyFormat,
    ReplyParser,
)

_QUESTION, _ANSWER = "Which wine goes with it?", "a dry Riesling"
_LONGEST_TRIAL = 2**20
_TOOLS_INTRODUCTION = """\
You can call these functions:
{tools}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>

"""


class Tool(NamedTuple):
    name: str
    # This is the function's object as the client wrote it, since templates print it.
    function: dict[str, Any]

    @property
    def parameters(self) -> dict[str, Any]:
        """A schema for the arguments, which are always an object."""
        given = self.function.get("parameters") or {"properties": {}, "additionalProperties": False}
        return {"type": "object"} | given

    @property
    def described(self) -> dict[str, Any]:
        # Some templates fail on a function without these two.
        usual = {"description": "", "parameters": {"type": "object", "properties": {}}}
        missing = {key: value for key, value in usual.items() if key not in self.function}
        return {"type": "function", "function": self.function | missing}


_WINE = {"type": "string", "description": "A wine."}
_TRIAL_TOOL = Tool(
    "pour_a_glass", {"name": "pour_a_glass", "parameters": {"type": "object", "properties": {"x": _WINE}}}
)
_TRIAL_CALL = {"id": "abcde1234", "type": "function", "function": {"name": "pour_a_glass", "arguments": {"x": _ANSWER}}}


class ChatStyle:
    """A message's `content` is a string here, and a tool call's `arguments` an object."""

    def __init__(self, template: ChatTemplate, settings: ModelSettings) -> None:
        self._template, self._takes_parts, self.knows_tools = template, False, True
        question = [{"role": "user", "content": _QUESTION}]
        if _QUESTION not in self._try(question):
            # Some vision models' templates leave a message out unless its content is a list of parts.
            self._takes_parts = True
            if _QUESTION not in self.prompt(question, (), {}, _LONGEST_TRIAL):
                raise UnreadableModel("its chat template leaves out what the user says")
        self.knows_tools = _TRIAL_TOOL.name in self._try(question, _TRIAL_TOOL)
        own_format = self._find_tool_format(question) if self.knows_tools else "hermes3"
        self.tool_parser = settings.tool_parser or own_format
        suggested = "gptoss" if own_format == "gptoss" else "qwen3" if THINK_END in template.source else "none"
        self.reasoning_parser = settings.reasoning_parser or suggested

    def _try(self, messages: list[Message], *tools: Tool, **variables: Any) -> str:
        with suppress(InvalidField):
            return self.prompt(messages, tools, variables, _LONGEST_TRIAL)
        return ""

    def _find_tool_format(self, question: list[Message]) -> str | None:
        """The parser that can read a call back from the way that the template writes it."""
        call = {"role": "assistant", "content": "", "tool_calls": [_TRIAL_CALL]}
        whole = self._try([*question, call], _TRIAL_TOOL, add_generation_prompt=False)
        # The call begins where the prompt ends, which is either after the assistant's opening or before it.
        prompts = (self._try(question, _TRIAL_TOOL, add_generation_prompt=opens) for opens in (True, False))
        starts = [len(commonprefix([whole, prompt])) for prompt in prompts]  # noqa: RUF071
        for name, tool_format in TOOL_FORMATS.items():
            for start in starts:
                parts = ReplyParser(ReplyFormat(tool_format, [_TRIAL_TOOL.name])).feed(whole[start:], is_last=True)
                if any(isinstance(part, ToolCall) and _ANSWER in part.arguments for part in parts):
                    return name
        return None

    def prompt(self, messages: list[Message], tools: Sequence[Tool], variables: dict[str, Any], most: int) -> str:
        """It stops just past `most` characters."""
        if "developer" not in self._template.source:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        if not self.knows_tools:
            messages = _with_tools_as_text(messages, tools)
        elif tools:
            variables = variables | {"tools": [tool.described for tool in tools]}
        if self._takes_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return self._template.render(messages, variables, most)


def _with_tools_as_text(messages: list[Message], tools: Sequence[Tool]) -> list[Message]:
    """Tools, calls and results in the words of Hermes, for a template that would leave them out."""
    plain: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in group)
            plain.append({"role": "user", "content": "\n".join(results)})
        else:
            plain += map(_with_calls_as_text, group)
    if tools:
        listed = "\n".join(json.dumps(tool.function, ensure_ascii=False) for tool in tools)
        plain[0] = plain[0] | {"content": _TOOLS_INTRODUCTION.format(tools=listed) + plain[0]["content"]}
    return plain


def _with_calls_as_text(message: Message) -> Message:
    calls = [
        HERMES.begin % function["name"] + json.dumps(function["arguments"], ensure_ascii=False) + HERMES.end
        for function in (call["function"] for call in message.get("tool_calls", ()))
    ]
    content = "\n".join(filter(None, [message["content"], *calls]))
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
