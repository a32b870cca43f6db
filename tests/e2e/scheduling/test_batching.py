"""Mixed lengths, large requests and wrongly declared outputs in a real server."""

from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier

from harness import models
from harness.calls import BOTH_PROTOCOLS, grpc_raw, refusal, strings
from harness.handlers import handler
from harness.pipelines import node, pipeline
from harness.server import Server, write_config

ENGINES = ["openvino", "onnxruntime"]
SEQUENCES, COLUMN = ("FP32", [None, None]), ("FP32", [None, 1])
PADDING = {"inputs": {"x": 0}, "trim": ["y", "rows"]}
THREE_TOGETHER = {"max_batch_size": 3, "max_queue_delay_microseconds": 50_000_000}
REPORTS_ROWS = "x = np.asarray(inputs[0])\nreturn [Tensor('y', x), Tensor('rows', np.full_like(x, len(x)))]"
DECLARES_X = "declared_inputs = {{'x': ('FP32', {})}}"
WITH_A_SCALAR = [("Mul", "state rate", "y", {})], {"state": ("FP32", [2, None]), "rate": ("FP32", [])}, {"y": SEQUENCES}
FLOWERS = np.random.default_rng(0).random((40, 4), "f")
FOREST = RandomForestClassifier(5, random_state=0).fit(FLOWERS, FLOWERS.argmax(axis=1))


def forest(path, *, side):
    """It declares one row for its first input or output. LightGBM's exporter does that to the label."""
    model = to_onnx(FOREST, FLOWERS[:1])
    getattr(model.graph, side)[0].type.tensor_type.shape.dim[0].dim_value = 1
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batching")
    reporter = models.batch_reporter(folder / "rows.onnx")
    # Its answer depends on the batch, which is what the tests look at and what verification would forbid.
    reporting = {"base_path": reporter, "verify": "off"}
    code = handler(folder / "rows.py", REPORTS_ROWS, DECLARES_X.format([-1, -1]))

    def reduced(name, operator, axis, output):
        path, nodes = folder / f"{name}.onnx", [(operator, "x axes", "y")]
        return models.save_onnx(path, nodes, {"x": SEQUENCES}, {"y": output}, {"axes": [axis]})

    kinds = {engine: reporting | {"backend": engine} for engine in ENGINES} | {"python": {"base_path": code}}
    config = {}
    for name, kind in kinds.items():
        config[f"padded-{name}"] = kind | {"dynamic_batching": THREE_TOGETHER | {"padding": PADDING}}
        config[f"split-{name}"] = kind | {"dynamic_batching": {"max_batch_size": 4}}
    only_x = {"dynamic_batching": THREE_TOGETHER | {"padding": {"inputs": {"x": 0}}}}
    batched = {"dynamic_batching": {}}
    config |= {
        "sum": {"base_path": reduced("sum", "ReduceSum", 1, COLUMN)} | only_x,
        "untrimmed": reporting | only_x,
        "untrimmed-python": {"base_path": code} | only_x,
        "bounded": reporting | {"shape": "(1:4,-1)"} | batched,
        "images": {"base_path": models.identity(folder / "image.onnx", "UINT8", [None, 2, 2, 3])}
        | {"dynamic_batching": {"max_batch_size": 2}},
        "forest": {"base_path": forest(folder / "forest.onnx", side="output"), "dynamic_batching": THREE_TOGETHER},
        "fixed-forest": {"base_path": forest(folder / "fixed.onnx", side="input")} | batched,
        "fixed-python": {"base_path": handler(folder / "fixed.py", "pass", DECLARES_X.format([1, 4]))} | batched,
        "fixed-by-shape": {"base_path": reporter, "shape": "(1,4)"} | batched,
        "with-a-scalar": {"base_path": models.save_onnx(folder / "scalar.onnx", *WITH_A_SCALAR)} | batched,
        "fixed-output": {"base_path": reduced("total", "ReduceSum", 0, ("FP32", [1, None]))} | batched,
    }
    pipelines = [pipeline("pipeline", node("a", "split-openvino", "y rows", x="request.x"), y="a.y", rows="a.rows")]
    with Server(
        "--config_path", write_config(folder / "config.json", config, pipeline_config_list=pipelines)
    ) as running:
        yield running


def together(server, model, xs, name="x"):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda x, call: call(server, model, {name: x}), xs, BOTH_PROTOCOLS * len(xs)))


def of_lengths(*lengths):
    return [np.arange(1, length + 1, dtype="f")[None] * length for length in lengths]


@pytest.mark.parametrize("kind", [*ENGINES, "python"])
def test_different_lengths_share_a_batch_and_are_cut_back(server, kind):
    xs = of_lengths(2, 9, 5)
    answers = together(server, f"padded-{kind}", xs)
    assert [each["y"].tolist() for each in answers] == [x.tolist() for x in xs]
    assert [each["rows"].tolist() for each in answers] == [[[3] * 2], [[3] * 9], [[3] * 5]]


def test_padding_that_leaves_the_answers_alone_is_kept(server):
    assert server.runtime("sum")["warnings"] == []
    assert [each["y"].item() for each in together(server, "sum", of_lengths(1, 2, 3))] == [1, 6, 18]


@pytest.mark.parametrize("model", ["untrimmed", "untrimmed-python"])
def test_an_output_that_is_missing_from_trim_never_shows_padding(server, model):
    xs = of_lengths(2, 9, 5)
    assert [each["y"].tolist() for each in together(server, model, xs)] == [x.tolist() for x in xs]


@pytest.mark.parametrize("model", ["split-openvino", "split-onnxruntime", "split-python", "bounded", "pipeline"])
def test_a_request_larger_than_a_batch_is_split_and_joined(server, model):
    x = np.arange(22, dtype="f").reshape(11, 2)
    for answer in (call(server, model, {"x": x}) for call in BOTH_PROTOCOLS):
        assert answer["y"].tolist() == x.tolist()
        assert answer["rows"][:, 0].tolist() == [4] * 8 + [3] * 3


def test_more_images_than_a_batch_keep_their_order(server):
    files = [cv2.imencode(".png", np.full((2, 2, 3), shade, np.uint8))[1].tobytes() for shade in range(5)]
    assert grpc_raw(server, "images", {"x": strings(*files)})["y"][:, 0, 0, 0].tolist() == list(range(5))


def test_countless_empty_rows_are_refused(server):
    refused = refusal(grpc_raw, server, "split-onnxruntime", {"x": np.zeros((10**8, 0), "f")})
    assert "Too many rows" in refused.text


def test_an_output_that_wrongly_declares_one_row_is_batched_on_onnx_runtime(server):
    assert server.runtime("forest")["backend"] == "onnxruntime"
    answers = together(server, "forest", FLOWERS[:3, None], "X")
    assert [each["output_label"].tolist() for each in answers] == FOREST.predict(FLOWERS[:3])[:, None].tolist()
    (statistics,) = server.get("/v2/models/forest/stats")["model_stats"]
    assert (statistics["inference_count"], statistics["execution_count"]) == (3, 1)


@pytest.mark.parametrize(
    ("model", "ending"),
    [
        ("fixed-forest", "export the model with an open first axis"),
        ("fixed-python", "declare it with -1 there"),
        ("fixed-by-shape", "give it -1 in shape"),
        ("with-a-scalar", "but 'rate' is ()"),
        ("fixed-output", "but 'y' is (1,-1)"),
    ],
)
def test_batch_size_is_advised_only_where_it_would_help(server, model, ending):
    assert server.failure(model).endswith(ending)
    assert "batch_size" not in server.failure(model)
