"""What OpenVINO's settings do for one client of a language model, in this process: chat_settings

The contenders answer in turn, one request each, so that a busy spell of the machine hits all of them alike.
"""

import asyncio
import random
import statistics
import subprocess
import time
from pathlib import Path

from chat import story
from text.contenders import HOME, MODELS
from text.in_process_chat import Batching, Stateful

REQUESTS = 12
SETTINGS = [
    {},
    {"KV_CACHE_PRECISION": "f16"},
    {"KV_CACHE_PRECISION": "f32"},
    {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
    {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 64},
    {"ENABLE_CPU_PINNING": False},
]


async def compare():
    contenders = {str(each or "defaults"): Batching(MODELS / "chat", each) for each in SETTINGS}
    contenders["the stateful pipeline"] = Stateful(MODELS / "chat")
    chance, rates = random.Random(0), {name: [] for name in contenders}
    for _ in range(1 + REQUESTS):
        text = story(chance)
        for name, contender in contenders.items():
            started = time.perf_counter()
            rates[name].append((await contender.chat(text)).tokens / (time.perf_counter() - started))
    for name, (_, *measured) in rates.items():
        print(f"| {name} | {statistics.median(measured):.1f} tokens/s |")


if __name__ == "__main__":
    subprocess.run([Path(__file__).parent / "text/setup", HOME], check=True)
    asyncio.run(compare())
