"""What OpenVINO's settings do for one client of a language model, in this process: chat_settings

The contenders answer in turn, one request each.
"""

import random
import time
from functools import partial

from chat import story
from load import run
from text.contenders import MODELS, install
from text.in_process_chat import Batching, Stateful
from turns import medians

REQUESTS = 12
SETTINGS = [
    {},
    {"KV_CACHE_PRECISION": "f16"},
    {"KV_CACHE_PRECISION": "f32"},
    {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0},
    {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 64},
    {"ENABLE_CPU_PINNING": False},
]


def tokens_a_second(contender, chance):
    text, started = story(chance), time.perf_counter()
    return run(contender.chat(text)).tokens / (time.perf_counter() - started)


def compare():
    contenders = {str(each or "defaults"): Batching(MODELS / "chat", each) for each in SETTINGS}
    contenders["the stateful pipeline"] = Stateful(MODELS / "chat")
    measures = {name: partial(tokens_a_second, each, random.Random(0)) for name, each in contenders.items()}
    for name, rate in medians(measures, REQUESTS, warm_up_rounds=1).items():
        print(f"| {name} | {rate:.1f} tokens/s |")


if __name__ == "__main__":
    install()
    compare()
