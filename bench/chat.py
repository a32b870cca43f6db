"""Streamed chat on SmolLM2 with 8-bit weights, beside llama-server and openvino-genai: chat [CONTENDER...]

All contenders are started and checked, and then loaded in turn. A cell is the median round.
"""

import random
import statistics
import subprocess
import sys
from functools import partial
from itertools import count, repeat
from pathlib import Path

from load import beside, checked_round, run, span_seconds
from memory import megabytes
from text.contenders import HOME, over_http, running
from text.in_process_chat import ANSWER_TOKENS
from turns import medians

CONTENDERS = sys.argv[1:] or ["corkage", "llama", "limit"]
SECONDS, ROUNDS = 4, 5
WORDS = "the old ship left port at night with wine and salt for a small town where people wait by cold water"


def story(chance):
    """Each prompt is new, so that only the system message can come from a cache."""
    return f"{' '.join(chance.choices(WORDS.split(), k=32))}. Go on with this story at length."


def check_length(answer):
    assert answer.tokens == ANSWER_TOKENS, answer


async def one_round(contender, clients, seed):
    """No request starts after the round's time, and the clock runs until the last has ended."""
    chance = random.Random(seed)

    async def ask():
        return await contender.chat(story(chance))

    calls = await checked_round([ask] * clients, SECONDS, check_length)
    rate = sum(call.answer.tokens for call in calls) / span_seconds(calls)
    return rate, 1000 * statistics.median(call.answer.first_token_seconds for call in calls)


def measure(contender, clients, turns):
    return run(one_round(contender, clients, f"{clients} {next(turns)}"))


def slowest_liveness(server):
    """In milliseconds, while eight clients chat."""
    _, probes = run(beside(one_round(server, 8, "liveness"), server.check_liveness, repeat(0.02)))
    return max(probe.milliseconds for probe in probes)


def show(label, cells):
    row = " | ".join(f"{cells[name]:,.1f}" if name in cells else "" for name in CONTENDERS)
    print(f"| {label} | {row} |", flush=True)


def compare():
    with running(CONTENDERS, "chat") as contenders:
        for name, contender in contenders.items():
            assert "Paris" in run(contender.chat("What is the capital of France?")).text, name
        for clients in (1, 8):
            measures = {name: partial(measure, each, clients, count()) for name, each in contenders.items()}
            figures = medians(measures, ROUNDS, warm_up_rounds=1)
            for index, unit in enumerate(("tokens/s", "first token, ms")):
                show(f"{clients} at once, {unit}", {name: own[index] for name, own in figures.items()})
        servers = over_http(contenders)
        ours = {name: server for name, server in servers.items() if name.startswith("corkage")}
        show("slowest liveness, ms", {name: slowest_liveness(server) for name, server in ours.items()})
        show("MB afterwards", {name: megabytes(each.server) for name, each in servers.items()})


if __name__ == "__main__":
    subprocess.run([Path(__file__).parent / "text/setup", HOME], check=True)
    print("| |", " | ".join(CONTENDERS), "|")
    compare()
