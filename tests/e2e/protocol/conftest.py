import numpy as np
import openvino as ov
import pytest

from harness import models
from harness.calls import DTYPES
from harness.server import Server, write_config

MODEL_INFO = {"model_info.labels": "cat dog", "model_info.size.height": 8}


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("protocol")
    paths = {
        "add": models.adder(folder / "add.onnx"),
        "add_int64": models.adder(folder / "add_int64.onnx", 1, "INT64", [None]),
        "pair": models.sum_and_difference(folder / "pair.onnx"),
        "scalar": models.identity(folder / "scalar.onnx", "INT32", []),
        "team/add/ready": folder / "add.onnx",
        "zażółć 1%": folder / "add.onnx",
        "described": models.ir_copy(folder / "described.xml", ov.PartialShape("[1..4,2]"), rt_info=MODEL_INFO),
        "described_onnx": models.identity(folder / "described.onnx", metadata={"model_info labels": "cat dog"}),
        "padded": models.ir_copy(folder / "padded.xml", [-1, -1], np.uint8, output="y_string"),
        "lookup": models.save_onnx(
            folder / "lookup.onnx",
            [("Gather", "table x", "y")],
            {"x": ("INT64", [None])},
            {"y": ("FP32", [None])},
            {"table": np.float32([10, 20, 30])},
        ),
    }
    config = {name: {"base_path": path} for name, path in paths.items()}
    for datatype in DTYPES:
        path = models.identity(folder / f"{datatype}.onnx", datatype)
        backends = ["onnxruntime"] if datatype == "FP64" else ["openvino", "onnxruntime"]
        config |= {f"{datatype}-{backend}": {"base_path": path, "backend": backend} for backend in backends}
        config[datatype] = {"base_path": path}
    for name in ("scalar", "add_int64", "pair"):
        config[f"{name}-openvino"] = {"base_path": paths[name], "backend": "openvino"}
    config["batched"] = {"base_path": paths["add"], "dynamic_batching": {"max_batch_size": 8}}
    for version in (1, 2):
        models.adder(folder / f"versions/{version}/model.onnx", version)
    config["versions"] = {"base_path": "versions", "model_version_policy": {"all": {}}}
    (folder / "broken.onnx").write_bytes(b"not a model")
    config["broken"] = {"base_path": "broken.onnx"}

    limits = ["--max_request_bytes", 32 * 2**20, "--max_json_bytes", 8 * 2**20]
    with Server("--config_path", write_config(folder / "config.json", config), *limits) as running:
        yield running
