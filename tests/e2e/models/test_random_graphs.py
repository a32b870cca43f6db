"""Whatever a random graph is sent, its answer is ONNX Runtime's or an error. `--graphs` sets how many are tried."""

from collections import Counter
from contextlib import suppress
from itertools import count, islice

import numpy as np
import onnxruntime
import pytest

from corkage.engines.onnx.mends import mended
from corkage.engines.onnx.model_info import read_onnx_info
from harness.calls import Refused, grpc_raw
from harness.random_graphs import RandomGraph

AT_ONCE = 20


def valid_graphs(folder):
    """Each graph's name and file, and the requests that ONNX Runtime answers, with those answers."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level, options.log_severity_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL, 4
    for seed in count():
        graph, answered = RandomGraph(seed), []
        path = graph.save(folder / f"{seed}.onnx")
        # Without this, ONNX Runtime would end the tests' own process, or answer with whatever was in memory.
        content = mended(path, read_onnx_info(path)) or path
        # Its errors have no common class.
        with suppress(Exception):
            session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
            for inputs in graph.requests():
                with suppress(Exception):
                    answered.append((inputs, dict(zip(graph.outputs, session.run(None, inputs), strict=True))))
        if len(answered) > 1:
            yield f"seed{seed}", path, answered


def is_same(expected, actual):
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype) or expected.dtype != np.float32:
        return np.array_equal(expected, actual)
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.allclose(actual, expected, rtol=1e-3, atol=max(1e-4 * largest, 1e-5), equal_nan=True)


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_no_answer_differs_from_onnx_runtimes(unpolled, tmp_path, pytestconfig):
    server, seen, wrong = unpolled.server, Counter(), []
    graphs = islice(valid_graphs(tmp_path), total := pytestconfig.getoption("--graphs"))
    while some := list(islice(graphs, AT_ONCE)):
        unpolled.serve(**{name: {"base_path": path} for name, path, _ in some}).raise_for_status()
        for name, _, answered in some:
            seen[backend := server.runtime(name)["backend"]] += 1
            for inputs, expected in answered:
                try:
                    actual = grpc_raw(server, name, inputs)
                except Refused:
                    seen["refused"] += 1
                    continue
                seen["answered"] += 1
                if not all(is_same(expected[output], actual[output]) for output in expected):
                    wrong.append(f"{name} on {backend}, for {inputs['x'].shape}: {actual} and not {expected}")
    print(dict(seen))
    assert not wrong, "\n".join(wrong)
    # Otherwise the test would pass by refusing, or by comparing ONNX Runtime with itself.
    assert seen["openvino"] > total / 5
    assert seen["answered"] > 4 * seen["refused"]
