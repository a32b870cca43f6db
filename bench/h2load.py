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


def rate_of(url, headers, body, clients, seconds, reply_size, more_options=()):
    """The replies a second that have about this size. An error has far fewer bytes, and over gRPC it is an HTTP 200."""
    is_grpc = headers.get("content-type") == "application/grpc"
    body = struct.pack(">BI", 0, len(body)) + body if is_grpc else body
    options = [*(["-H", "te: trailers"] if is_grpc else ["--h1"]), *more_options, "-c", str(clients)]
    options += [part for name, value in headers.items() for part in ("-H", f"{name}: {value}")]
    options += ["-D", f"{seconds * 1000:.0f}ms", "--warm-up-time", f"{min(seconds * 400, 1000):.0f}ms"]
    with tempfile.NamedTemporaryFile() as file:
        file.write(body), file.flush()
        report = subprocess.run(["h2load", *options, "-d", file.name, url], capture_output=True, text=True, timeout=90)
    done = int(re.search(r"(\d+) succeeded", report.stdout)[1])
    received = int(re.search(r"\((\d+)\) data", report.stdout)[1])
    return min(done, received / (0.9 * reply_size)) / seconds


def rate(server, workload, seconds, reply_size, more_options=()):
    model, protocol, clients = WORKLOADS[workload]
    request = url_for(server, model, protocol), {"content-type": f"application/{protocol}"}, body_for(model, protocol)
    # A round has to hold many replies, even of a slow model.
    found = rate_of(*request, clients, seconds * {"resnet50": 5, "minilm": 2}.get(model, 1), reply_size, more_options)
    # This lets the server finish what the clients left behind.
    call(server, model, protocol)
    return found


def p99_milliseconds(server, workload, seconds):
    """In a round of its own, since writing down each request slows h2load."""
    with tempfile.NamedTemporaryFile() as times:
        rate(server, workload, seconds, 1, ["--log-file", times.name])
        return np.percentile(np.loadtxt(times.name, usecols=2, ndmin=1), 99) / 1000
