"""What a reply has to look like: the grammar that leads it there, and the check that it has arrived."""

import asyncio
from functools import cached_property

from corkage.errors import InvalidField
from corkage.tasks.genai.messages import Grammar
from corkage.tasks.language.constraints.checker import Checker, Objection
from corkage.tasks.language.constraints.grammar import (
    Constraint,
    ToolUse,
    call_heading,
    calls_framing,
    content_framing,
    json_grammar,
    pattern_grammar,
)
from corkage.tasks.language.replies.decoding import Decoder
from corkage.tasks.language.replies.formats import ReplyFormat, ToolFormat
from corkage.tasks.language.replies.parts import Text, ToolCall

_MOST_CHARACTERS = 2**20


class Shape:
    def __init__(
        self, checker: Checker, reply: ReplyFormat, use: ToolUse, content: Constraint | None, *, guides_calls: bool
    ) -> None:
        """With `guides_calls`, even a call that is neither forced nor strict follows a grammar."""
        self._checker, self.reply, self.use = checker, reply, use
        self._content, self._guides_calls = None if use.is_forced else content, guides_calls
        # However many answers a request has, it takes one of the checker's processes, and only until one fails.
        self._turn = asyncio.Lock()
        self._failure: InvalidField | None = None

    @cached_property
    def _held_tools(self) -> dict[str, Constraint]:
        """The tools whose calls have to fit their schemas."""
        held = (tool for tool in self.use.tools if self.use.is_forced or tool.function.get("strict"))
        return {tool.name: Constraint.of_schema(tool.parameters) for tool in held}

    async def grammar(self) -> Grammar | None:
        content, tools = self._content, self.reply.tools
        if content and content.kind == "Regex":
            _check_size("response_format", len(content.source))
            return pattern_grammar(self.reply, await self._ebnf("response_format", "pattern", content.source, share=1))
        calls = self._calls(tools) if tools and (content or self._held_tools or self._guides_calls) else []
        share, of_content, of_calls = 0.5 if content and calls else 1, None, None
        if content:
            _check_size("response_format", len(content.source))
            choices, framing = [("", content.source, True)], content_framing(self.reply)
            of_content = await self._ebnf("response_format", "schemas", choices, tuple(framing), share=share)
        if tools and calls:
            _check_size("tools", sum(len(source) for _, source, _ in calls))
            framing = calls_framing(tools, self.use, amid_text=not (content or self.use.is_forced))
            of_calls = await self._ebnf("tools", "schemas", calls, tuple(framing), share=share)
        return json_grammar(self.reply, self.use, of_content, of_calls)

    def _calls(self, tools: ToolFormat) -> list[tuple[str, str, bool]]:
        held = self._held_tools
        schemas = (held.get(tool.name) or Constraint.of_schema(tool.parameters) for tool in self.use.tools)
        pairs = zip(self.use.tools, schemas, strict=True)
        return [(call_heading(tools, tool), schema.source, tool.name in held) for tool, schema in pairs]

    async def verify(self, decoder: Decoder) -> None:
        """A grammar allows more than was asked for."""
        calls = [part for part in decoder.parts if isinstance(part, ToolCall)]
        for call in calls:
            if schema := self._held_tools.get(call.name):
                await self._compare(schema, call.arguments, "tools", "the model's call does not fit")
        if calls or decoder.finish == "length":
            return
        if self.use.is_forced:
            raise InvalidField.of("tools", "the model's answer ended without a valid call")
        if not (content := self._content) or (content.kind == "Regex" and decoder.met_stop_string):
            return
        is_whole = content.kind == "Regex" and not self.reply.is_thinking
        answer = (part.text for part in decoder.parts if isinstance(part, Text) and part.kind == "content")
        text = "".join(decoder.text if is_whole else answer)
        if decoder.met_stop_string:
            await self._compare(content, text, "stop", "a stop string has cut the JSON short")
        else:
            await self._compare(content, text, "response_format", "the model's answer does not fit")

    async def _ebnf(self, field: str, kind: str, *subject: object, share: float) -> str:
        try:
            return await self._checker.grammar(f"grammar_of_{kind}", *subject, share=share)
        except Objection as objection:
            raise InvalidField.of(field, f"it cannot be made into a grammar: {objection}") from None

    async def _compare(self, constraint: Constraint, text: str, field: str, complaint: str) -> None:
        async with self._turn:
            try:
                if not self._failure:
                    return await self._checker.compare(*constraint, text)
            except Objection as objection:
                self._failure = InvalidField.of(field, f"{complaint}: {objection}")
            raise self._failure


def _check_size(field: str, characters: int) -> None:
    if characters > _MOST_CHARACTERS:
        raise InvalidField.of(field, f"Expected: at most {_MOST_CHARACTERS} characters; Actual: {characters}")
