"""Where a request's time goes on the comparison's workloads: bench/run time_spent WORKLOAD,... [FLAG...]

The processor times come from the kernel's accounts of each thread, so measuring costs the server nothing.
"""

import os
import sys
import time
from collections import Counter
from pathlib import Path

import psutil

import h2load
from lab import prepare
from workloads import WORKLOADS, call, serving

SECONDS = 6
PARTS = ["Event loop", "HTTP/2 thread", "Engine's threads", "h2load", "Idle"]


def seconds_so_far():
    ended = os.times()
    spent = Counter({"h2load": ended.children_user + ended.children_system, "Idle": psutil.cpu_times().idle})
    for process in psutil.Process().children(recursive=True):
        for thread in process.threads():
            name = Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text()
            part = PARTS[0 if thread.id == process.pid else 1 if name.startswith(("h2corn", "tokio")) else 2]
            spent[part] += thread.user_time + thread.system_time
    return spent


def samples(server):
    totals = Counter()
    for name, _, value in server.series():
        totals[name] += value
    return totals


def profile(workload, flags):
    model, protocol, _ = WORKLOADS[workload]
    prepare([], [model])
    with serving(f"corkage:FLAGS=--metrics_enable {' '.join(flags)}", [model]) as server:
        h2load.rate(server, workload, 1, size := call(server, model, protocol)[1])
        counted, spent, started = samples(server), seconds_so_far(), time.monotonic()
        h2load.rate(server, workload, SECONDS, size)
        took, spent, counted = time.monotonic() - started, seconds_so_far() - spent, samples(server) - counted
    requests = counted["ovms_request_time_us_count"]
    in_engine = counted["ovms_inference_time_us_sum"] / counted["ovms_inference_time_us_count"]
    return [1e6 * took / requests, in_engine, *(1e6 * spent[part] / requests for part in PARTS)]


if __name__ == "__main__":
    print(f"| Microseconds | Between replies | A run of the engine | {' | '.join(PARTS)} |")
    for workload in sys.argv[1].split(","):
        print(f"| {workload} |", *(f"{figure:,.0f} |" for figure in profile(workload, sys.argv[2:])), flush=True)
