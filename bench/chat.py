"""Streamed chat on SmolLM2 with 8-bit weights, beside llama-server and openvino-genai.

All contenders are started and checked, and then loaded in turn. A cell is the median round.
"""

import random
import statistics
from functools import partial
from itertools import repeat

from load import beside, checked_round, run, span_seconds
from memory import megabytes
from text.comparison import Comparison
from text.contenders import WORDS, over_http, running
from text.in_process_chat import ANSWER_TOKENS


def story(chance):
    """Each prompt is new, so that only the system message can come from a cache."""
    return f"{' '.join(chance.choices(WORDS.split(), k=32))}. Go on with this story at length."


def check_length(answer):
    assert answer.tokens == ANSWER_TOKENS, answer


async def chats(clients, contender, seconds, turn):
    chance = random.Random(f"{clients} {turn}")

    async def ask():
        return await contender.chat(story(chance))

    return await checked_round([ask] * clients, seconds, check_length)


def one_round(*arguments):
    """No request starts after the round's time, and the clock runs until the last has ended."""
    calls = run(chats(*arguments))
    rate = sum(call.answer.tokens for call in calls) / span_seconds(calls)
    return rate, 1000 * statistics.median(call.answer.first_token_seconds for call in calls)


def slowest_liveness(server, seconds):
    """In milliseconds, while eight clients chat."""
    _, probes = run(beside(chats(8, server, seconds, "liveness"), server.check_liveness, repeat(0.02)))
    return max(probe.milliseconds for probe in probes)


if __name__ == "__main__":
    comparison = Comparison(__doc__, ["corkage", "llama", "limit"])
    with running(comparison.specs, "chat") as contenders:
        for name, contender in contenders.items():
            assert "Paris" in run(contender.chat("What is the capital of France?")).text, name
        for clients in (1, 8):
            figures = comparison.medians(contenders, partial(one_round, clients))
            for index, unit in enumerate(("tokens/s", "first token, ms")):
                comparison.show(f"{clients} at once, {unit}", {name: own[index] for name, own in figures.items()})
        servers = over_http(contenders)
        ours = [name for name in servers if name.startswith("corkage")]
        waits = {name: slowest_liveness(servers[name], comparison.seconds) for name in ours}
        comparison.show("slowest liveness, ms", waits)
        comparison.show("MB afterwards", {name: megabytes(each.server) for name, each in servers.items()})
