"""Streamed chat on SmolLM2 with 8-bit weights, beside llama-server and openvino-genai: chat [CONTENDER...]

All contenders are started and checked, and then loaded in turn. A cell is the median round.
"""

import itertools
import random
import statistics
import subprocess
import sys
from itertools import repeat
from pathlib import Path

from load import beside, checked_round, run, span_seconds
from memory import megabytes
from text.contenders import HOME, over_http, running
from text.in_process_chat import ANSWER_TOKENS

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
            rounds = {name: [] for name in contenders}
            for turn, name in itertools.product(range(1 + ROUNDS), rounds):
                rounds[name].append(run(one_round(contenders[name], clients, f"{clients} {turn}")))
            for index, unit in enumerate(("tokens/s", "first token, ms")):
                # The first round only warms up.
                medians = {name: statistics.median(each[index] for each in own[1:]) for name, own in rounds.items()}
                show(f"{clients} at once, {unit}", medians)
        servers = over_http(contenders)
        ours = {name: server for name, server in servers.items() if name.startswith("corkage")}
        show("slowest liveness, ms", {name: slowest_liveness(server) for name, server in ours.items()})
        show("MB afterwards", {name: megabytes(each.server) for name, each in servers.items()})


if __name__ == "__main__":
    subprocess.run([Path(__file__).parent / "text/setup", HOME], check=True)
    print("| |", " | ".join(CONTENDERS), "|")
    compare()
