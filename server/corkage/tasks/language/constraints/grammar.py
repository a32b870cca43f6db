"""The grammar that holds a reply to a format, or to a call of a tool."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from corkage.tasks.genai.messages import Grammar
from corkage.tasks.language.chats.style import Tool
from corkage.tasks.language.replies.formats import HARMONY, THINK, THINK_END, ReplyFormat, ToolFormat

_ANY_TEXT = ("AnyText",)
_GAP = ("EBNF", r'root ::= "\n"? "\n"?')
_NOTHING = ("EBNF", 'root ::= ""')


class Constraint(NamedTuple):
    """What a text has to be."""

    kind: Literal["JSONSchema", "Regex"]
    source: str

    @classmethod
    def of_schema(cls, schema: dict[str, Any]) -> "Constraint":
        return cls("JSONSchema", json.dumps(schema))


class ToolUse(NamedTuple):
    """The tools that a reply may call, and how."""

    tools: Sequence[Tool] = ()
    is_forced: bool = False
    allows_several: bool = True


class Framing(NamedTuple):
    """The fixed texts around the JSON of a reply. With `between`, there may be several values."""

    opening: str = ""
    between: str | None = None
    closing: str = ""


def content_framing(reply: ReplyFormat) -> Framing:
    return Framing("<|channel|>final<|message|>" if reply.tools is HARMONY else "")


def calls_framing(tools: ToolFormat, use: ToolUse, *, amid_text: bool) -> Framing:
    """Amid free text, a call's grammar begins where the model has written the trigger."""
    start = tools.begin.partition("%s")[0]
    if amid_text:
        return Framing(start.removeprefix(tools.trigger))
    between = tools.end + tools.separator + start if tools.separator and use.allows_several else None
    return Framing(tools.opening + start, between, tools.end + tools.closing)


def call_heading(tools: ToolFormat, tool: Tool) -> str:
    """What stands between the start that all calls share and this tool's arguments."""
    return tool.name + tools.begin.partition("%s")[2]


def pattern_grammar(reply: ReplyFormat, pattern: str) -> Grammar:
    """The pattern is in EBNF. It describes all that the model writes, once any reasoning that has begun is over."""
    return _after_reasoning(reply, ("EBNF", pattern)) if reply.is_thinking else ("EBNF", pattern)


def json_grammar(reply: ReplyFormat, use: ToolUse, content: str | None, calls: str | None) -> Grammar | None:
    """Both are in EBNF, with their framings."""
    if calls and reply.tools and not (content or use.is_forced):
        return "TriggeredTags", [reply.tools.trigger], [("Tag", reply.tools.trigger, ("EBNF", calls), reply.tools.end)]
    choices = [("EBNF", each) for each in (content, calls) if each]
    return _after_reasoning(reply, ("Union", *choices) if choices[1:] else choices[0]) if choices else None


def _after_reasoning(reply: ReplyFormat, answer: Grammar) -> Grammar:
    """A model that reasons is left free to do so first."""
    if reply.is_thinking:
        return "Concat", ("Tag", "", _ANY_TEXT, THINK_END), _GAP, answer
    if reply.tools is HARMONY:
        analysis = ("Tag", "<|channel|>analysis<|message|>", _ANY_TEXT, "<|end|>")
        return "Concat", ("Union", _NOTHING, ("Concat", analysis, ("ConstString", "<|start|>assistant"))), answer
    if reply.may_think:
        return "Concat", ("Union", _NOTHING, ("Concat", ("Tag", THINK, _ANY_TEXT, THINK_END), _GAP)), answer
    return answer
