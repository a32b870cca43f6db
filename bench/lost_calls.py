"""Counts the gRPC calls that fail as a server stops or renews a connection, for each way in which a client retries."""

import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from harness import models
from harness.calls import grpc_request
from harness.replicas import RETRIES, Callers
from harness.server import Server
from harness.traffic import ZEROS
from launching import LAUNCHERS, Launched

STOPS, CALLS_WHILE_RENEWING, CONNECTION_AGE_MS = 10, 20_000, 50
MESSAGE = grpc_request("m", ZEROS).SerializeToString()


@contextmanager
def bare_grpcio(*, renews):
    command = [sys.executable, LAUNCHERS / "bare_grpcio.py"] + [f"--max_connection_age_ms={CONNECTION_AGE_MS}"] * renews
    with Launched(command, lambda server: "serving" in server.log) as server:
        yield server.grpc_address


@contextmanager
def corkage(transport, *, renews):
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--model_name=m", "--model_path", models.adder(Path(folder, "m.onnx")), "--grpc_transport", transport]
        flags += [f"--grpc_channel_arguments=grpc.max_connection_age_ms={CONNECTION_AGE_MS}"] * renews
        with Server(*flags) as server:
            yield server.grpc_address


def while_stopping(start, addresses, stack):
    """One replica stays, and the others stop in turn."""
    addresses.append(stack.enter_context(start(renews=False)))
    replicas = [stack.enter_context(ExitStack()) for _ in range(STOPS)]
    addresses += [each.enter_context(start(renews=False)) for each in replicas]
    for replica in replicas:
        yield 200
        replica.close()
    yield 200


def while_renewing(start, addresses, stack):
    addresses.append(stack.enter_context(start(renews=True)))
    yield CALLS_WHILE_RENEWING


def count(event, start):
    with ExitStack() as servers, ExitStack() as clients:
        addresses, callers = [], {}
        for calls in event(start, addresses, servers):
            callers = callers or {each: clients.enter_context(Callers(addresses, each, MESSAGE)) for each in RETRIES}
            for each in callers.values():
                each.wait_for_more(calls // len(callers))
    return callers


if __name__ == "__main__":
    servers = {"bare grpcio": bare_grpcio} | {f"Corkage on {each}": partial(corkage, each) for each in ("grpcio", "h2")}
    texts = Counter()
    print(f"| Server | Event | {' | '.join(RETRIES)} |")
    for name, start in servers.items():
        for event in [while_stopping] if "h2" in name else [while_stopping, while_renewing]:
            callers = count(event, start).values()
            cells = [f"{each.failures.total()} of {len(each.outcomes):,}" for each in callers]
            print(f"| {name} | {event.__name__.replace('_', ' ')} | {' | '.join(cells)} |", flush=True)
            for retries, each in zip(RETRIES, callers, strict=True):
                texts.update({(name, event.__name__, retries, text[:100]): n for text, n in each.failures.items()})
    for key, number in texts.items():
        print(number, *key, sep="; ")
