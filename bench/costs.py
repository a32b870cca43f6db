"""What each costly input takes: the server's peak memory over idle, and the longest wait of a liveness probe.

    bench/run costs [FLAG...]

Each input gets a fresh server, whose memory is capped at 1 GiB over idle. The exit code is 1 if any takes more than
three times --max_request_bytes, or if one below 1 MB holds up a probe for 0.25 s.
"""

import multiprocessing
import resource
import socket
import sys
import tempfile
import time
from pathlib import Path

from harness.costly import COSTLY, LIMIT, MEGABYTE, costly_server
from memory import reset_peak, status_bytes


def probe(port, started, longest):
    """This runs in a process of its own, so that the sender's work is not taken for the server's."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        while True:
            before = time.perf_counter()
            connection.sendall(b"GET /v2/health/live HTTP/1.1\r\nhost: localhost\r\n\r\n")
            while not connection.recv(1000).endswith(b"}"):
                pass
            longest.value = max(longest.value, time.perf_counter() - before) if started.is_set() else 0
            started.set()
            time.sleep(0.005)


def measure(send, flags):
    with tempfile.TemporaryDirectory() as folder, costly_server(Path(folder), *flags) as server:
        processes = multiprocessing.get_context("spawn")
        started, longest = processes.Event(), processes.Value("d", 0, lock=False)
        prober = processes.Process(target=probe, args=(server.rest_port, started, longest))
        prober.start()
        started.wait()
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (status_bytes(server, "VmData") + 2**30,) * 2)
        reset_peak(server)
        idle, before = status_bytes(server, "VmRSS"), time.perf_counter()
        try:
            outcome, took = send(server), time.perf_counter() - before
            server.get("/v2/health/live")
            return outcome, took, status_bytes(server, "VmHWM") - idle, longest.value
        finally:
            prober.kill()


if __name__ == "__main__":
    print("| Input | Outcome | Seconds | Peak over idle, MiB | Longest probe, ms |\n|---|---|---|---|---|")
    has_failed = False
    for send, (expected, is_small) in COSTLY.items():
        outcome, took, peak, wait = measure(send, sys.argv[1:])
        is_within = outcome == expected and peak <= 3 * LIMIT and (wait < 0.25 or not is_small)
        has_failed |= not is_within
        figures = f"{outcome} | {took:.1f} | {peak / MEGABYTE:.0f} | {wait * 1000:.0f} |"
        print(f"| {send.__name__.replace('_', ' ')} | {figures}{'' if is_within else ' TOO COSTLY'}", flush=True)
    sys.exit(has_failed)
