"""What a reply has to look like: the grammar that leads it there, and the check that it has arrived."""

from functools import cached_property

from corkage.engines.genai.messages import Grammar
from corkage.errors import InvalidField
from corkage.servables.generation.language.checker import Checker
from corkage.servables.generation.language.constraints import Constraint, ToolUse, grammar_for
from corkage.servables.generation.language.decoding import Decoder
from corkage.servables.generation.language.parts import Text, ToolCall
from corkage.servables.generation.language.reply_formats import ReplyFormat


class Shape:
    def __init__(
        self, checker: Checker, reply: ReplyFormat, use: ToolUse, content: Constraint | None, *, guides_calls: bool
    ) -> None:
        """With `guides_calls`, even a call that is neither forced nor strict follows a grammar."""
        self._checker, self.reply, self.use, self._content = checker, reply, use, content
        self._guides_calls = guides_calls

    @cached_property
    def _held_tools(self) -> dict[str, Constraint]:
        """The tools whose calls have to fit their schemas."""
        held = (tool for tool in self.use.tools if self.use.is_forced or tool.function.get("strict"))
        return {tool.name: Constraint.of_schema(tool.parameters) for tool in held}

    async def grammar(self) -> Grammar | None:
        """Raises InvalidField for one that the model's process must not be given."""
        guides_calls = self._guides_calls or bool(self._held_tools)
        if grammar := grammar_for(self.reply, self.use, self._content, guides_calls=guides_calls):
            compared = [*filter(None, [self._content]), *self._held_tools.values()]
            field = "response_format" if self._content and not self.use.is_forced else "tools"
            await self._checker.check_grammar(grammar, compared, field)
        return grammar

    async def verify(self, decoder: Decoder) -> None:
        calls = [part for part in decoder.parts if isinstance(part, ToolCall)]
        for call in calls:
            if schema := self._held_tools.get(call.name):
                await self._checker.check_answer(schema, call.arguments, "tools")
        if calls or decoder.finish == "length" or decoder.met_stop_string:
            return
        if self.use.is_forced:
            raise InvalidField("Invalid tools - no arguments fit the schema, so the model made no call", "tools")
        if content := self._content:
            is_whole = content.kind == "Regex" and not self.reply.is_thinking
            answer = (part.text for part in decoder.parts if isinstance(part, Text) and part.kind == "content")
            await self._checker.check_answer(content, "".join(decoder.text if is_whole else answer), "response_format")
