"""The grammar that holds a reply to a format, or to a call of a tool."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from corkage.engines.genai.messages import Grammar
from corkage.servables.generation.language.chat_style import Tool
from corkage.servables.generation.language.reply_formats import HARMONY, THINK, THINK_END, ReplyFormat, ToolFormat

_ANY_TEXT = ("AnyText",)
_GAP = ("EBNF", r'root ::= "\n"? "\n"?')

_LARGEST_INTEGER = 10**18 - 1
_LONGEST_BOUND = 32
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "enum", "const"}
# The first keywords hold a schema or a list of them, and the second a schema under each name.
_WITH_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_WITH_NAMED_SCHEMAS = ("properties", "$defs", "definitions")


class Constraint(NamedTuple):
    """What a text has to be. The two kinds are called as openvino-genai calls them."""

    kind: Literal["JSONSchema", "Regex"]
    source: str

    @classmethod
    def of_schema(cls, schema: dict[str, Any]) -> "Constraint":
        return cls("JSONSchema", json.dumps(schema, ensure_ascii=False))

    @property
    def grammar(self) -> Grammar:
        if self.kind == "Regex":
            return self.kind, self.source
        return self.kind, json.dumps(_for_grammar(json.loads(self.source)), ensure_ascii=False)


class ToolUse(NamedTuple):
    """The tools that a reply may call, and how."""

    tools: Sequence[Tool] = ()
    is_forced: bool = False
    allows_several: bool = True


def grammar_for(reply: ReplyFormat, use: ToolUse, content: Constraint | None, *, guides_calls: bool) -> Grammar | None:
    if content and content.kind == "Regex" and not use.is_forced:
        # A pattern describes all that the model writes from here on, once any reasoning that has begun is over.
        return _after_reasoning(reply, content.grammar) if reply.is_thinking else content.grammar
    choices = []
    if content and not use.is_forced:
        choices.append(_in_sequence("<|channel|>final<|message|>" if reply.tools is HARMONY else "", content.grammar))
    if reply.tools and use.tools:
        tags = [_call(reply.tools, tool) for tool in use.tools]
        if not content and not use.is_forced:
            return ("TriggeredTags", [reply.tools.trigger], tags) if guides_calls else None
        only_one = not (use.allows_several and reply.tools.separator)
        calls = ("TagsWithSeparator", tags, reply.tools.separator or " ", True, only_one)
        choices.append(("Tag", reply.tools.opening, calls, reply.tools.closing) if reply.tools.closing else calls)
    return _after_reasoning(reply, ("Union", *choices) if choices[1:] else choices[0]) if choices else None


def _call(tool_format: ToolFormat, tool: Tool) -> Grammar:
    return "Tag", tool_format.begin % tool.name, Constraint.of_schema(tool.parameters).grammar, tool_format.end


def _after_reasoning(reply: ReplyFormat, answer: Grammar) -> Grammar:
    """A model that reasons is left free to do so first."""
    if reply.is_thinking:
        return _in_sequence(("Tag", "", _ANY_TEXT, THINK_END), _GAP, answer)
    if reply.tools is HARMONY:
        analysis = ("Tag", "<|channel|>analysis<|message|>", _ANY_TEXT, "<|end|>")
        return "Union", answer, _in_sequence(analysis, "<|start|>assistant", answer)
    if reply.may_think:
        return "Union", answer, _in_sequence(("Tag", THINK, _ANY_TEXT, THINK_END), _GAP, answer)
    return answer


def _in_sequence(*parts: str | Grammar) -> Grammar:
    grammars = [("ConstString", part) if isinstance(part, str) else part for part in parts if part]
    return ("Concat", *grammars) if grammars[1:] else grammars[0]


def _for_grammar(schema: Any) -> Any:
    """The schema as the grammar gets it. The finished answer is compared with the schema as it was given."""
    if isinstance(schema, list):
        return [_for_grammar(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    bounded = schema | {key: _for_grammar(schema[key]) for key in _WITH_SCHEMAS if key in schema}
    for key in _WITH_NAMED_SCHEMAS:
        if isinstance(named := schema.get(key), dict):
            bounded[key] = {name: _for_grammar(each) for name, each in named.items()}
    for key in ("minLength", "maxLength"):
        # Compiling such a bound takes seconds, for which every other answer would pause.
        if isinstance(length := schema.get(key), int) and length > _LONGEST_BOUND:
            del bounded[key]
    # A small model that has begun a number often adds digits for ever.
    if schema.get("type") in ("integer", ["integer", "null"]) and _BOUNDS.isdisjoint(schema):
        bounded |= {"minimum": -_LARGEST_INTEGER, "maximum": _LARGEST_INTEGER}
    return bounded
