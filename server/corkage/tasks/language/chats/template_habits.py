"""How a chat template wants its messages, and what it can print. All of it is found out by trying."""

import re
from collections.abc import Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from corkage.errors import InvalidField, UnreadableModel
from corkage.runtime.turns import Interruptible, at_once
from corkage.tasks.language.chats.messages import Draft, PastCall, Turn
from corkage.tasks.language.chats.own_text import IMAGE
from corkage.tasks.language.chats.template import ChatTemplate, Writing
from corkage.tasks.language.replies.formats import TOOL_FORMATS, ReplyFormat, ReplyParser
from corkage.tasks.language.replies.parts import ToolCall

_LONGEST_TRIAL = 2**20
_FIRST, _SECOND = "Zinfandel", "Quincy"
_QUESTION = Turn("user", ["Which wine goes with it?"])
_WINE = {"type": "string", "description": "A wine."}
_FUNCTION: dict[str, Any] = {"name": "pour_a_glass", "parameters": {"type": "object", "properties": {"x": _WINE}}}
_CALL = Turn("assistant", calls=[PastCall("abcde1234", _FUNCTION["name"], {"x": "a dry Riesling"})])
_RESULT = Turn("tool", ["Poured."], call_id=_CALL.calls[0].id)
# Some templates fail on a function without these two.
_USUAL_KEYS = {"description": "", "parameters": {"type": "object", "properties": {}}}
# Templates look for the reasoning under each of these names.
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


class TemplateHabits:
    def __init__(self, template: ChatTemplate) -> None:
        self._template, self._own = template, template.own
        self._needs_parts, self._roles_with_parts, self._image = False, set[str](), ""
        self._takes_text_with_reasoning = True
        if not self._prints("user"):
            # Some vision models' templates leave a message out unless its content is a list of parts.
            self._needs_parts = True
            if _FIRST not in self._must_try(_chat_with("user", _FIRST)):
                raise UnreadableModel("its chat template leaves out what the user says")
        for role in ("system", "developer", "user", "assistant", "tool"):
            self._learn_parts(role)
        self._learn_image()
        # A template that prints any role as it comes has not seen this one in training.
        self.knows_developer = "developer" in template.source and self._prints("developer")
        self.knows_tools = _FUNCTION["name"] in self._try(Draft([_QUESTION], [_FUNCTION]))
        self.tool_format = self._find_tool_format() if self.knows_tools else None
        self._learn_reasoning()
        self.reply_markers = self._find_reply_markers()

    def render(self, draft: Draft, writing: Writing) -> Interruptible[str]:
        """Each image is `IMAGE` in the text."""
        messages = []
        for message in draft.messages:
            messages.append(self._for_template(message))
            yield
        tools = [
            {"type": "function", "function": each | {key: each.get(key, usual) for key, usual in _USUAL_KEYS.items()}}
            for each in draft.functions
        ]
        text = yield from self._template.render(messages, tools, writing)
        return text.replace(self._image, IMAGE) if self._image and draft.images else text

    def _for_template(self, message: Turn) -> dict[str, Any]:
        role, parts, name, reasoning, calls, call_id = message
        if reasoning and calls and not self._takes_text_with_reasoning:
            reasoning, parts = "\n\n".join(filter(None, [reasoning, *message.texts])), ()
        written: dict[str, Any] = {"role": self._own.marked(role), "content": self._content(role, parts)}
        if name:
            written["name"] = name
        if call_id:
            written["tool_call_id"] = call_id
        if reasoning:
            written |= dict.fromkeys(_REASONING_KEYS, reasoning)
        if calls:
            written["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in calls
            ]
        return written

    def _content(self, role: str, parts: Sequence[str | int]) -> str | list[dict[str, str]]:
        if len(parts) == 1 and isinstance(text := parts[0], str):
            return [_part(text)] if self._needs_parts else text
        prints_all = (self._image and role == "user") or all(isinstance(part, str) for part in parts)
        if parts and prints_all and role in self._roles_with_parts:
            return list(map(_part, parts))
        return self._content(role, ["\n".join(part if isinstance(part, str) else IMAGE for part in parts)])

    def _must_try(self, draft: Draft, **variables: Any) -> str:
        text = at_once(self.render(draft, Writing(variables, _LONGEST_TRIAL, "messages")))
        self._own.learn_joined_tokens(text)
        return self._own.with_joined_tokens(text)

    def _try(self, draft: Draft, **variables: Any) -> str:
        with suppress(InvalidField):
            return self._must_try(draft, **variables)
        return ""

    def _prints(self, role: str) -> bool:
        return _FIRST in self._try(_chat_with(role, _FIRST))

    def _learn_parts(self, role: str) -> None:
        """A template that takes only a string prints a list as Python or JSON would, or refuses it."""
        self._prints(role)
        self._roles_with_parts.add(role)
        between = re.search(f"{_FIRST}(.*){_SECOND}", self._try(_chat_with(role, _FIRST, _SECOND)), re.DOTALL)
        if not between or "type" in between[1]:
            self._roles_with_parts.remove(role)

    def _learn_image(self) -> None:
        """An image's placeholder is what it adds to a prompt, if each further image adds the same."""
        if "user" not in self._roles_with_parts:
            return
        self._image = IMAGE
        none, one, two = (self._try(_chat_with("user", _FIRST, *[0] * count, _SECOND)) for count in range(3))
        start = len(commonprefix([none, one]))  # noqa: RUF071
        added = one[start : start + len(one) - len(none)].strip()
        is_whole = self._own.marked(self._own.plain(added)) == added
        self._image = added if is_whole and [each.count(added) for each in (none, one, two)] == [0, 1, 2] else ""

    def _learn_reasoning(self) -> None:
        """The trials also show the control tokens that a template joins only when it reasons, or only when not."""
        reasoned = _CALL._replace(reasoning=_FIRST)
        for is_on in (True, False):
            self._try(Draft([_QUESTION], [_FUNCTION]), enable_thinking=is_on, thinking=is_on)
        alone, beside_text = (
            self._try(Draft([_QUESTION, turn, _RESULT], [_FUNCTION]))
            for turn in (reasoned, reasoned._replace(parts=[_SECOND]))
        )
        # gpt-oss's template prints either of the two as reasoning, and refuses a call that has both.
        self._takes_text_with_reasoning = bool(beside_text) or _FIRST not in alone

    def _find_reply_markers(self) -> set[str]:
        """The control tokens that reasoning and a call add to an assistant's turn."""
        chat = Draft([_QUESTION, _CALL._replace(reasoning=_FIRST)], [_FUNCTION])
        _, _, turn = self._try(chat, add_generation_prompt=False).rpartition(_QUESTION.texts[0])
        return self._own.tokens_in(turn) - self._own.tokens_in(self._try(_chat_with("assistant", _FIRST)))

    def _find_tool_format(self) -> str | None:
        """The parser that can read a call back from the way that the template writes it."""

        def tried(*messages: Turn, opens: bool) -> str:
            return self._own.plain(self._try(Draft(messages, [_FUNCTION]), add_generation_prompt=opens))

        whole, (call,) = tried(_QUESTION, _CALL, opens=False), _CALL.calls
        # The call begins where the prompt ends, which is either after the assistant's opening or before it.
        starts = [len(commonprefix([whole, tried(_QUESTION, opens=opens)])) for opens in (True, False)]  # noqa: RUF071
        for name, tool_format in TOOL_FORMATS.items():
            for start in starts:
                parts = ReplyParser(ReplyFormat(tool_format, [call.name])).feed(whole[start:], is_last=True)
                if any(isinstance(part, ToolCall) and call.arguments["x"] in part.arguments for part in parts):
                    return name
        return None


def _part(part: str | int) -> dict[str, str]:
    return {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}


def _chat_with(role: str, *parts: str | int) -> Draft:
    """A message in the place that is usual for its role."""
    message = Turn(role, parts)
    if role == "tool":
        return Draft([_QUESTION, _CALL, _RESULT._replace(parts=parts)], [_FUNCTION])
    return Draft({"user": [message], "assistant": [_QUESTION, message, _QUESTION]}.get(role, [message, _QUESTION]))
