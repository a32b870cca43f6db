"""Drops the start of a chat that is too long, for a request that asks for that."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from corkage.errors import TooLong
from corkage.runtime.turns import Interruptible
from corkage.tasks.language.chats.messages import INSTRUCTING, Turn
from corkage.tasks.language.prompts import Prompt


def longest_end(
    messages: Sequence[Turn], most_tokens: int, prompt_of: Callable[[Sequence[Turn]], Interruptible[Prompt]]
) -> Interruptible[Prompt]:
    """The prompt of as many of the last turns as fit, or else of the shortest chat that makes sense.

    Instructions and the user's last message always stay, and a call goes only together with its results.
    """
    questions = [place for place, each in enumerate(messages) if each.role == "user"]
    last = questions[-1] if questions else -1
    rounds = [place for place, each in enumerate(messages) if place > last + 1 and each.role == "assistant"]
    starts = sorted({0, *questions, *rounds})

    def from_place(start: int) -> list[Turn]:
        return [each for at, each in enumerate(messages) if at >= start or at == last or each.role in INSTRUCTING]

    # Most chats fit whole, so the search begins there.
    best, low, high, middle = None, 0, len(starts), 0
    while low < high:
        prompt = None
        with suppress(TooLong):
            prompt = yield from prompt_of(from_place(starts[middle]))
        if prompt and len(prompt.ids) <= most_tokens:
            best, high = prompt, middle
        else:
            low = middle + 1
        middle = (low + high) // 2
    return best or (yield from prompt_of(from_place(starts[-1])))
