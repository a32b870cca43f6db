"""Raw rates and latencies from h2load, which sends one request again and again and does not read the answers."""

import re
import shutil
import struct
import subprocess
import tempfile

import numpy as np

from workloads import WORKLOADS, body_for, call, url_for


def require():
    if not shutil.which("h2load"):
        raise SystemExit("This benchmark needs h2load (Debian: nghttp2-client).")


def rate(server, workload, seconds, reply_size, more_options=()):
    model, protocol, clients = WORKLOADS[workload]
    body, options = body_for(model, protocol), ["--h1", "-H", "content-type: application/json"]
    if protocol == "grpc":
        body = struct.pack(">BI", 0, len(body)) + body
        options = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
    seconds *= 2 if model == "resnet50" else 1
    options += [*more_options, "-c", str(clients), "-D", str(seconds), "--warm-up-time", "1"]
    with tempfile.NamedTemporaryFile() as file:
        file.write(body), file.flush()
        command = ["h2load", *options, "-d", file.name, url_for(server, model, protocol)]
        report = subprocess.run(command, capture_output=True, text=True, timeout=90).stdout
    done = int(re.search(r"(\d+) succeeded", report)[1])
    received = int(re.search(r"\((\d+)\) data", report)[1])
    # This lets the server finish what the clients left behind.
    call(server, model, protocol)
    # A gRPC error is an HTTP 200 with no body, so count only as many replies as the bytes allow.
    return min(done, received / (0.9 * reply_size)) / seconds


def p99_milliseconds(server, workload, seconds):
    """In a round of its own, since writing down each request slows h2load."""
    with tempfile.NamedTemporaryFile() as times:
        rate(server, workload, seconds, 1, ["--log-file", times.name])
        return np.percentile(np.loadtxt(times.name, usecols=2, ndmin=1), 99) / 1000
