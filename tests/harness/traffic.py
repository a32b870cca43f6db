"""Clients that keep calling a model while a test changes it."""

import threading
from collections import Counter

import numpy as np

from harness.calls import grpc_raw, rest_binary
from harness.server import wait_until

ZEROS = {"x": np.zeros((1, 4), "f")}


def amount(server, name, **options):
    """What an adder adds."""
    return grpc_raw(server, name, ZEROS, **options)["y"][0, 0]


class Traffic:
    """Counts each (version, first value) that comes back, on both protocols. Any failure fails the test."""

    def __init__(self, server, name, clients=4, inputs=ZEROS, output="y"):
        self._output = output
        self.answers, self._failures, self._done = Counter(), [], threading.Event()
        self._recent = []
        calls = [(rest_binary, grpc_raw)[index % 2] for index in range(clients)]
        self._threads = [threading.Thread(target=self._call, args=(call, server, name, inputs)) for call in calls]

    def _call(self, call, *arguments):
        while not self._done.is_set():
            try:
                recent, answer = self._recent, call(*arguments)
                recent.append(key := (int(answer.version), answer[self._output].flat[0].item()))
                self.answers[key] += 1
            except Exception as error:
                self._failures.append(error)
                return

    def wait_for(self, version, value):
        seen = self.answers[version, value]
        wait_until(lambda: self._failures or self.answers[version, value] > seen, f"{value} from version {version}")
        assert not self._failures

    def next_answers(self, count):
        """Counts the answers to that many calls which begin from now on."""
        self._recent = recent = []
        wait_until(lambda: self._failures or len(recent) >= count, f"{count} answers")
        assert not self._failures
        return Counter(recent[:count])

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()
        assert not self._failures
