"""What metrics add to a small request. The counting is always on, so it is timed by itself."""

import statistics
import time
import timeit
import urllib.request

import h2load
from corkage.telemetry.counters import CallLabels, Counters
from lab import prepare
from workloads import call, serving

BATCH = 16
counters, caller = Counters(), CallLabels("KServe", "REST", "ModelInfer")


def count_a_batch():
    """All that the service and the scheduler do for it, the reading of the clock included."""
    queued = time.monotonic()
    counters.count_run([(time.monotonic() - queued, BATCH)], rows=BATCH, took=1e-4)
    counters.succeeded[caller].add(time.monotonic() - queued, BATCH)


prepare([], ["tiny"])
counting = statistics.median(timeit.repeat(count_a_batch, number=1000, repeat=9)) / 1000 / BATCH
with serving("corkage:FLAGS=--metrics_enable", ["tiny"]) as server:
    size = call(server, "tiny", "json")[1]
    rate = statistics.median(h2load.rate(server, "tiny-json", 2, size) for _ in range(3))
    url = f"http://{server.rest_address}/metrics"
    scrape = statistics.median(timeit.repeat(lambda: urllib.request.urlopen(url).read(), number=1, repeat=30))
print(f"Counting takes {counting * 1e6:.2f} of a request's {1e6 / rate:.0f} microseconds ({counting * rate:.1%})")
print(f"A scrape takes {scrape * 1000:.1f} ms")
