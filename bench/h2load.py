"""Raw rates and latencies from h2load, which sends one request again and again and does not read the answers."""

import math
import re
import shutil
import struct
import subprocess
import tempfile

import numpy as np

from workloads import WORKLOADS, body_for, url_for


def require():
    if not shutil.which("h2load"):
        raise SystemExit("This benchmark needs h2load (Debian: nghttp2-client).")


def rate_of(url, headers, body, clients, seconds, reply_size, more_options=()):
    """The replies a second that have about this size. An error has far fewer bytes, and over gRPC it is an HTTP 200.

    A round has a number of requests and not a time, since Triton can crash when its clients leave in mid-call.
    """
    is_grpc = headers.get("content-type") == "application/grpc"
    options = [*(["-H", "te: trailers"] if is_grpc else ["--h1"]), "-c", str(clients)]
    options += [part for name, value in headers.items() for part in ("-H", f"{name}: {value}")]

    def send(count, *more):
        command = ["h2load", *options, *more, "-n", str(clients * math.ceil(count / clients)), "-d", file.name, url]
        report = subprocess.run(command, capture_output=True, text=True, timeout=90).stdout
        done, received = (int(re.search(each, report)[1]) for each in (r"(\d+) succeeded", r"\((\d+)\) data"))
        return float(re.search(r"([\d.]+) req/s", report)[1]) * min(1, received / (0.9 * reply_size * done))

    with tempfile.NamedTemporaryFile() as file:
        file.write(struct.pack(">BI", 0, len(body)) * is_grpc + body), file.flush()
        # These warm the server up, and show how many requests fill the time.
        about = send(send(2 * clients) * seconds / 3)
        return send(about * seconds, *more_options)


def rate(server, workload, seconds, reply_size, more_options=()):
    model, protocol, clients = WORKLOADS[workload]
    request = url_for(server, model, protocol), {"content-type": f"application/{protocol}"}, body_for(model, protocol)
    # A round has to hold many replies, even of a slow model.
    return rate_of(*request, clients, seconds * {"resnet50": 4, "minilm": 2}.get(model, 1), reply_size, more_options)


def p99_milliseconds(server, workload, seconds):
    """In a round of its own, since writing down each request slows h2load."""
    with tempfile.NamedTemporaryFile() as times:
        rate(server, workload, seconds, 1, ["--log-file", times.name])
        return np.percentile(np.loadtxt(times.name, usecols=2, ndmin=1), 99) / 1000
