"""Finds the answer whose grammar makes every step slow.

With an ambiguous pattern, working out which tokens may come next takes longer with each token, and soon seconds. All
answers share that step, and the library does not say whose time it was.
"""

from collections import Counter
from collections.abc import Collection

from corkage.engines.genai.answers import Answer

_SPARE_SECONDS, _SPARE_FACTOR = 0.2, 4
# Attending to this many tokens is about as much work as the rest of a token's step.
_TOKENS_AS_A_STEP = 2048
_MOST_SLOW_STEPS = 3


class SlowGrammars:
    def __init__(self, plain_step_seconds: float) -> None:
        """That is the time of a step for one short answer."""
        self._plain_step_seconds = plain_step_seconds
        self._slow_steps: Counter[Answer] = Counter()

    def culprit(self, running: Collection[Answer], step_seconds: float) -> Answer | None:
        """Call it after each step's replies."""
        # A step that has computed a prompt is slow by right.
        if step_seconds < _SPARE_SECONDS or not all(answer.was_decoding for answer in running):
            return None
        work = len(running) + sum(answer.size for answer in running) / _TOKENS_AS_A_STEP
        if step_seconds < _SPARE_SECONDS + _SPARE_FACTOR * work * self._plain_step_seconds:
            return None
        self._slow_steps = Counter({each: self._slow_steps[each] + 1 for each in running if each.request.has_pattern})
        # Of those that were in every slow step, the last to come is the likeliest cause.
        for answer, count in reversed(self._slow_steps.items()):
            if count >= _MOST_SLOW_STEPS:
                self._slow_steps.clear()
                return answer
        return None
