"""Embeddings and rerank in FP32, beside llama-server, Infinity and openvino-genai.

For each model all contenders are started and checked, and then loaded in turn. A cell is the median round.
"""

import itertools
import random
import statistics
from functools import partial

import numpy as np

from load import beside, checked_round, keep_calling, run, span_seconds
from memory import megabytes
from text.comparison import Comparison
from text.contenders import WORDS, Limit, over_http, running

CONTENDERS = ["corkage", "corkage:FLAGS=--num_streams 1", "llama", "infinity:BATCH=4", "limit"]
# Each workload has its number of clients, and of texts in a request.
WORKLOADS = {"embed": {"embed-16": (16, 1), "embed-batch": (2, 32)}, "rerank": {"rerank": (2, 16)}}
PROBES = ["The ship left at night.", "Berlin has 3.5 million inhabitants.", "Wine is kept in a cold cellar. " * 9]


def endless_texts(seed):
    """They are distinct, so that no cache helps, and have 5 to 250 words, 54 on average."""
    chance, spread = random.Random(seed), statistics.NormalDist(3.6, 0.9)
    lengths = [min(250, round(np.exp(spread.inv_cdf((index + 0.5) / 32)))) for index in range(32)]
    while True:
        for length in chance.sample(lengths, 32):
            yield " ".join(chance.choices(WORDS.split(), k=length))


def texts_a_second(model, workload, contender, seconds, turn):
    """No request starts after the round's time, and the clock runs until the last has ended."""
    (clients, size), texts = WORKLOADS[model][workload], endless_texts(f"{workload} {turn}")

    async def ask():
        return len(await getattr(contender, model)(list(itertools.islice(texts, size))))

    calls = run(checked_round([ask] * clients, seconds, partial(np.testing.assert_equal, desired=size)))
    return size * len(calls) / span_seconds(calls)


def query_milliseconds(server, batch_size):
    """The median for queries of 3 to 30 words. With a batch size, they are sent while one such request runs."""
    chance = random.Random(0)
    pauses = (chance.uniform(0.01, 0.05) for _ in itertools.count())

    async def ask():
        await server.embed([" ".join(chance.choices(WORDS.split(), k=chance.randint(3, 30)))])

    if batch_size:
        _, calls = run(beside(server.embed(list(itertools.islice(endless_texts(0), batch_size))), ask, pauses))
    else:
        calls = run(keep_calling(ask, itertools.islice(pauses, 100)))
    return statistics.median(call.milliseconds for call in calls)


async def check(contenders, model):
    expected = await getattr(Limit(model), model)(PROBES)
    for name, contender in contenders.items():
        given = await getattr(contender, model)(PROBES)
        if model == "rerank" and not name.startswith(("corkage", "limit")):
            # A server that leaves out the token types does the same work, so it is still timed.
            print(f"{name} ranks the {'right' if np.argmax(given) == 1 else 'wrong'} document first")
        else:
            np.testing.assert_allclose(given, expected, atol=1e-4 if name.startswith("corkage") else 5e-3, err_msg=name)


def compare(comparison, model):
    with running(comparison.specs, model) as contenders:
        servers, show = over_http(contenders), comparison.show
        run(check(contenders, model))
        for workload in WORKLOADS[model]:
            show(f"{workload}, texts/s", comparison.medians(contenders, partial(texts_a_second, model, workload)))
        for label, size in {"a query alone": 0, "a query beside 1,000 texts": 1000}.items() if model == "embed" else ():
            show(f"{label}, ms", {name: query_milliseconds(each, size) for name, each in servers.items()})
        show(f"{model}, MB afterwards", {name: megabytes(each.server) for name, each in servers.items()})


if __name__ == "__main__":
    chosen = Comparison(__doc__, CONTENDERS)
    for each in WORKLOADS:
        compare(chosen, each)
