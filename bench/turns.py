"""Contenders are measured in turn, round by round, so that a busy spell of the machine hits all of them alike."""

import numpy as np


def in_turns(measures, rounds, *, warm_up_rounds=0):
    """`measures` has a function without arguments for each contender. This gives what each returned in each round."""
    table = [{name: measure() for name, measure in measures.items()} for _ in range(warm_up_rounds + rounds)]
    return {name: [row[name] for row in table[warm_up_rounds:]] for name in measures}


def medians(measures, rounds, *, warm_up_rounds=0, pooled=False):
    """Where a round gives several figures, each has its own median, unless they are `pooled` as samples of one."""
    results = in_turns(measures, rounds, warm_up_rounds=warm_up_rounds)
    return {name: np.median(own, axis=None if pooled else 0) for name, own in results.items()}
