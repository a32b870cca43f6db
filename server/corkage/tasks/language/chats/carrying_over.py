"""Other ways to put what a template would leave out of a chat."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby

from corkage.tasks.language.chats.messages import INSTRUCTING, Draft, Turn, joined
from corkage.tasks.language.chats.own_text import OwnText
from corkage.tasks.language.replies.formats import HERMES

RESULT_MARKERS = ("<tool_response>", "</tool_response>")
_BEFORE_TOOLS = "You can call these functions:\n"
_AFTER_TOOLS = """

To call one, write:
<tool_call>
{"name": "the function's name", "arguments": {"a parameter": "its value"}}
</tool_call>"""


def with_instructions_first(draft: Draft) -> Draft:
    """For a template that prints only one system message."""
    instructions = [each for each in draft.messages if each.role in INSTRUCTING]
    others = [each for each in draft.messages if each.role not in INSTRUCTING]
    return draft._replace(messages=[_as_one(instructions[0].role, instructions), *others])


def with_instructions_from_the_user(draft: Draft) -> Draft:
    """For a template that prints none. Each stays in its place, and joins the user's messages that it touches."""
    messages: list[Turn] = []
    for is_said, group in groupby(draft.messages, lambda each: each.role in (*INSTRUCTING, "user")):
        run = list(group)
        messages += [_as_one("user", run)] if is_said and any(each.role != "user" for each in run) else run
    return draft._replace(messages=messages)


def with_one_call_a_turn(draft: Draft) -> Draft:
    """For a template that prints only a message's first call. Each call is then followed by its result."""
    runs = [list(run) for _, run in groupby(draft.messages, lambda each: each.role == "tool")]
    messages = runs[0]
    for run in runs[1:]:
        calls = {call.id: call for call in messages[-1].calls}
        is_answered = sorted(each.call_id or "" for each in run) == sorted(calls)
        if run[0].role == "tool" and is_answered and len(calls) == len(messages[-1].calls):
            turn = messages.pop()
            for result in run:
                messages += turn._replace(calls=[calls[result.call_id or ""]]), result
                turn = Turn("assistant")
        else:
            messages += run
    return draft._replace(messages=messages)


def _as_one(role: str, messages: Sequence[Turn]) -> Turn:
    return Turn(role, joined(*(each.parts for each in messages), between="\n\n"))


class HermesWords:
    """Tools, calls and results as text, in the format that most models know."""

    def __init__(self, own: OwnText) -> None:
        self._after_tools, self._begin, self._end = map(own.marked, (_AFTER_TOOLS, HERMES.begin, HERMES.end))
        self._opening, self._closing = map(own.marked, RESULT_MARKERS)

    def with_tools(self, draft: Draft) -> Draft:
        if not draft.functions:
            return draft
        listed = "\n".join(json.dumps(each, ensure_ascii=False) for each in draft.functions)
        first, *others = draft.messages
        parts = joined([_BEFORE_TOOLS + listed + self._after_tools], first.parts, between="\n\n")
        return Draft([first._replace(parts=parts), *others])

    def with_calls_and_results(self, draft: Draft) -> Draft:
        messages: list[Turn] = []
        for are_results, group in groupby(draft.messages, lambda message: message.role == "tool"):
            if are_results:
                runs = (run for each in group for run in ([self._opening], each.parts or [""], [self._closing]))
                messages.append(Turn("user", joined(*runs, between="\n")))
            else:
                messages += (self._with_calls(each) if each.calls else each for each in group)
        return draft._replace(messages=messages)

    def _with_calls(self, message: Turn) -> Turn:
        def runs() -> Iterator[Sequence[str | int]]:
            yield [part for part in message.parts if part != ""]
            for call in message.calls:
                yield [self._begin % call.name + json.dumps(call.arguments, ensure_ascii=False) + self._end]

        return message._replace(parts=joined(*runs(), between="\n"), calls=())
