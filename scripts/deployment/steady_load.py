"""Clients that keep asking for the species of one iris.

Those on REST never send a request twice, so each failure shows. Those on gRPC have the retry policy of the manual,
since gRPC itself loses a call now and then without one.
"""

import http.client
import json
import threading
import time
from typing import NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from harness.replicas import RETRIES

FLOWER = [5.1, 3.5, 1.4, 0.2]
INPUT = {"name": "measurements", "datatype": "FP32", "shape": [1, 4]}
TIMEOUT_SECONDS = 10
SECONDS_BETWEEN_REQUESTS = 0.01
LONGEST_RUN_SECONDS = 900


class Outcome(NamedTuple):
    client: str
    seconds: float
    failure: str | None


def rest_caller(host, *, keep_alive):
    connection = http.client.HTTPConnection(host, 8000, timeout=TIMEOUT_SECONDS)
    body = json.dumps({"inputs": [INPUT | {"data": FLOWER}]}).encode()

    def call():
        try:
            connection.request("POST", "/v2/models/iris/infer", body)
            answer = connection.getresponse().read()
            assert b'"setosa"' in answer, answer
        except BaseException:
            connection.close()
            raise
        if not keep_alive:
            connection.close()

    return call


def grpc_caller(host, policy):
    options = {
        "grpc.lb_policy_name": policy,
        "grpc.dns_min_time_between_resolutions_ms": 1000,
        "grpc.use_local_subchannel_pool": 1,
        "grpc.enable_http_proxy": 0,
    }
    channel = grpc.insecure_channel(f"dns:///{host}:9000", [*options.items(), *RETRIES["policy"]])
    stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
    contents = [np.float32(FLOWER).tobytes()]
    request = service_pb2.ModelInferRequest(model_name="iris", inputs=[INPUT], raw_input_contents=contents)

    def call():
        answer = stub.ModelInfer(request, timeout=TIMEOUT_SECONDS)
        assert answer.raw_output_contents[1].endswith(b"setosa"), answer

    return call


class SteadyLoad:
    def __init__(self, callers):
        """`callers` are pairs of a name and a call. Each gets a thread."""
        self._outcomes, self._done = [], threading.Event()
        self._threads = [threading.Thread(target=self._repeat, args=each, daemon=True) for each in callers]

    def _repeat(self, name, call):
        deadline = time.monotonic() + LONGEST_RUN_SECONDS
        while not self._done.wait(SECONDS_BETWEEN_REQUESTS):
            began, failure = time.monotonic(), None
            try:
                call()
            except Exception as error:
                failure = " ".join(repr(error).split())[:300]
            self._outcomes.append(Outcome(name, time.monotonic() - began, failure))
            if began > deadline:
                self._outcomes.append(Outcome(name, 0, "the trial outlasted its load"))
                return

    def waiting(self):
        return len(self._outcomes)

    def take(self):
        """The outcomes since the last call."""
        taken = self._outcomes[:]
        del self._outcomes[: len(taken)]
        return taken

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()
