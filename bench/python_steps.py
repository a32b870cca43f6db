"""What a Python step adds to a request, and what a second instance gains: python_steps [CHECKOUT...]

Other checkouts take turns with this one, and their lines begin with their paths.
"""

import http.client
import json
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from harness import models
from harness.calls import HEADER_LENGTH, head
from harness.handlers import graph, handler, python_node
from harness.server import Server, write_config
from launching import code_from
from load import checked_round, keep_calling, run
from turns import medians

CHAIN = 5
TIMED = ["model", "python", "short", "long"]


def caller(server, model, x):
    """A call with as little client in it as Python allows. It gives the status, and the bytes beyond the tensor's."""
    text = json.dumps({"inputs": [head("x", x)], "parameters": {"binary_data_output": True}}).encode()
    connection, body = http.client.HTTPConnection(server.rest_address), text + x.tobytes()

    def call():
        connection.request("POST", f"/v2/models/{model}/infer", body, {HEADER_LENGTH: len(text)})
        response = connection.getresponse()
        return response.status, len(response.read()) - x.nbytes

    return call


def check(reply):
    status, further_bytes = reply
    assert status == 200 and further_bytes > 0


def milliseconds(client, count):
    calls = run(keep_calling(client, [None] * count))
    for call in calls:
        check(call.answer)
    return [call.milliseconds for call in calls]


def rate(server, model, seconds=3):
    clients = [caller(server, model, np.zeros((1, 1), "f")) for _ in range(4)]
    return len(run(checked_round(clients, seconds, check))) / seconds


def chain(folder, length):
    streams = ["x", *(f"s{index}" for index in range(length))]
    for stream in streams[1:]:
        handler(folder / f"{stream}.py", f"return [Tensor('{stream}', inputs[0])]")
    return graph(folder, "x", streams[-1], *(python_node(b, f"IN:{a}", f"OUT:{b}") for a, b in pairwise(streams)))


def print_steps(servers, size, x, calls):
    measures = {
        (label, name): partial(milliseconds, caller(server, name, x), calls // 10)
        for label, server in servers.items()
        for name in TIMED
    }
    times = medians(measures, 10, pooled=True)
    for label in servers:
        model, python, short, long = (times[label, name] for name in TIMED)
        print(
            f"{label}{size}: an Identity model takes {model:.2f} ms, a handler {python - model:.2f} ms more, "
            f"a graph of one node {short - model:.2f} ms more, "
            f"and each further node {(long - short) / (CHAIN - 1):.2f} ms"
        )


def print_gain(servers):
    measures = {(label, n): partial(rate, server, f"busy{n}") for label, server in servers.items() for n in (1, 2)}
    rates = medians(measures, 3)
    for label in servers:
        one, two = rates[label, 1], rates[label, 2]
        figures = f"{one:.0f} requests/s with one instance, {two:.0f} with two ({two / one:.2f}x)"
        print(f"{label}A CPU-bound handler: {figures}")


with tempfile.TemporaryDirectory() as temporary, ExitStack() as stack:
    folder = Path(temporary)
    busy = handler(folder / "busy/h.py", "sum(n * n for n in range(200_000))\nreturn inputs")
    config = {
        "model": {"base_path": models.identity(folder / "m.onnx")},
        "python": {"base_path": handler(folder / "echo/h.py", "return inputs")},
        "short": {"base_path": chain(folder / "short", 1)},
        "long": {"base_path": chain(folder / "long", CHAIN)},
        **{f"busy{count}": {"base_path": busy, "instances": count} for count in (1, 2)},
    }
    start = partial(Server, "--config_path", write_config(folder / "config.json", config))
    environments = {"": {}} | {f"{other}, ": code_from(other) for other in sys.argv[1:]}
    running = {label: stack.enter_context(start(env=env)) for label, env in environments.items()}
    print_steps(running, "40 bytes", np.ones((1, 10), "f"), 3000)
    print_steps(running, "6 MB", np.ones((1500, 1000), "f"), 300)
    print_gain(running)
