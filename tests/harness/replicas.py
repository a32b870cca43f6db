"""gRPC clients that keep calling a set of replicas, with each of the ways in which a client may retry."""

import threading
from collections import Counter

import grpc

from harness.server import ROOT, wait_until

POLICY = (ROOT / "examples/clients/retry_policy.json").read_text()
RETRIES = {
    "off": [("grpc.enable_retries", 0)],
    "default": [],
    "policy": [("grpc.service_config", POLICY)],
}
INFER = "/inference.GRPCInferenceService/ModelInfer"


def balanced_channel(addresses, retries):
    options = [("grpc.lb_policy_name", "round_robin"), ("grpc.use_local_subchannel_pool", 1), *RETRIES[retries]]
    # gRPC would send the whole list as the host's name, which h2corn refuses.
    return grpc.insecure_channel(f"ipv4:{','.join(addresses)}", [*options, ("grpc.default_authority", "localhost")])


class Callers:
    """Counts the calls, and the failures by their status and text. Each thread has a channel of its own."""

    def __init__(self, addresses, retries, message, threads=4):
        self.outcomes, self._done = [], threading.Event()
        channels = [balanced_channel(addresses, retries) for _ in range(threads)]
        self._threads = [threading.Thread(target=self._call, args=(each, message)) for each in channels]

    def _call(self, channel, message):
        with channel:
            infer = channel.unary_unary(INFER)
            while not self._done.is_set():
                try:
                    infer(message, timeout=60)
                    self.outcomes.append(None)
                except grpc.RpcError as error:
                    self.outcomes.append(f"{error.code().name}: {error.details()}")

    @property
    def failures(self):
        return Counter(filter(None, self.outcomes))

    def wait_for_more(self, count):
        total = len(self.outcomes) + count
        wait_until(lambda: len(self.outcomes) >= total, f"{count} calls")

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()
