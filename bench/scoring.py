"""`corkage infer` on a million rows, beside ONNX Runtime with the same rows already in memory."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier

from harness.server import CORKAGE, Server, write_config
from turns import medians

ROWS, FEATURES, ROUNDS = 1_000_000, 20, 5
MODELS = {
    "boosted": GradientBoostingClassifier(n_estimators=100, max_depth=None, max_leaf_nodes=31, random_state=0),
    "shallow": GradientBoostingClassifier(n_estimators=100, max_depth=3, random_state=0),
    "forest": RandomForestClassifier(100, max_depth=12, random_state=0),
}


def in_batches(session, x, size):
    """The seconds, and the answers."""
    started = time.perf_counter()
    answers = [session.run(None, {"X": x[start : start + size]})[1] for start in range(0, len(x), size)]
    return time.perf_counter() - started, np.concatenate(answers)


def in_process(session, x):
    """The better of one call and batches that fit the caches."""
    return min(in_batches(session, x, size)[0] for size in (len(x), 8192))


def command(url, name, source, output):
    """Its seconds from start to exit, and its peak memory in MB."""
    Path(output).unlink(missing_ok=True)
    started = time.perf_counter()
    process = subprocess.Popen([*CORKAGE, "infer", url, name, source, "--output", output], stderr=subprocess.DEVNULL)
    # The kernel's own figure for a child includes what this process held when it forked.
    peak = 0
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max(peak, int(status.partition("VmHWM:")[2].partition("kB")[0] or 0) // 1000)
        time.sleep(0.02)
    assert process.returncode == 0
    return time.perf_counter() - started, peak


def command_seconds(name, url, suffix):
    return command(url, name, f"rows.{suffix}", f"scored.{suffix}")[0]


x, y = make_classification(ROWS, FEATURES, n_informative=10, random_state=0)
x = x.round(5)
table = pa.table({f"x{index}": column for index, column in enumerate(x.T)})
x = x.astype(np.float32)
with tempfile.TemporaryDirectory() as temporary:
    os.chdir(temporary)
    pyarrow.csv.write_csv(table, "rows.csv")
    pyarrow.csv.write_csv(table[: ROWS // 4], "quarter.csv")
    pyarrow.csv.write_csv(pa.concat_tables([table] * 4), "fourfold.csv")
    pyarrow.parquet.write_table(table, "rows.parquet")
    for name, model in MODELS.items():
        converted = to_onnx(model.fit(x[:5000], y[:5000]), x[:1], options={"zipmap": False})
        Path(f"{name}.onnx").write_bytes(converted.SerializeToString())
    config = write_config(Path("config.json").absolute(), {name: {"base_path": f"{name}.onnx"} for name in MODELS})
    with Server("--config_path", config, *sys.argv[1:]) as server:
        rest, grpc = f"http://{server.rest_address}", f"grpc://{server.grpc_address}"
        ways = {"CSV, REST": (rest, "csv"), "CSV, gRPC": (grpc, "csv"), "Parquet, REST": (rest, "parquet")}
        for name in MODELS:
            session = onnxruntime.InferenceSession(f"{name}.onnx", providers=["CPUExecutionProvider"])
            measures = {"in process": partial(in_process, session, x)}
            measures |= {way: partial(command_seconds, name, *how) for way, how in ways.items()}
            rates = {way: ROWS / seconds for way, seconds in medians(measures, ROUNDS).items()}
            _, expected = in_batches(session, x, 8192)
            for scored in (pyarrow.csv.read_csv("scored.csv"), pyarrow.parquet.read_table("scored.parquet")):
                np.testing.assert_allclose(scored["probabilities_1"], expected[:, 1], atol=1e-6)
            for way, rate in rates.items():
                print(f"{name}, {way}: {rate:,.0f} rows a second ({rate / rates['in process']:.2f})", flush=True)
        for source in ("quarter.csv", "rows.csv", "fourfold.csv"):
            print(f"{source}: {command(rest, 'boosted', source, 'scored.csv')[1]} MB at the peak")
