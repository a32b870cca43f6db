"""MiniLM, ResNet-50 and DETR, against ONNX Runtime in process."""

from importlib.resources import files

import cv2
import numpy as np
import onnxruntime
import openvino as ov
import pytest

from harness import hub, models
from harness.calls import BOTH_PROTOCOLS, flat_json, refusal, strings
from harness.server import Server, write_config

MEAN, SCALE = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
IMAGE_FLAGS = ["--layout", "NHWC:NCHW", "--mean", MEAN, "--scale", SCALE, "--color_format", "RGB:BGR"]
# A temple in Beijing, photographed by danielbuechele (CC BY 2.0), as it ships with scikit-learn.
PHOTOGRAPH = (files("sklearn.datasets") / "images/china.jpg").read_bytes()

pytestmark = pytest.mark.slow


def in_process(path, inputs):
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, inputs)[0]


def check_as_onnx_and_ir(path, folder, inputs):
    expected = in_process(path, inputs)
    config = {
        "onnx": {"base_path": path},
        "ir": {"base_path": models.save_ir(folder / "ir/1/model.xml", ov.Core().read_model(path)).parents[1]},
        "onnxruntime": {"base_path": path, "backend": "onnxruntime"},
    }
    with Server("--config_path", write_config(folder / "config.json", config)) as server:
        assert [server.runtime(name)["backend"] for name in config] == ["openvino", "openvino", "onnxruntime"]
        assert [server.runtime(name)["verification"]["status"] for name in ("onnx", "ir")] == ["agrees", "unchecked"]
        for name in config:
            for call in (*BOTH_PROTOCOLS, flat_json):
                (answer,) = call(server, name, inputs).values()
                np.testing.assert_allclose(answer, expected, atol=1e-3)


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    return hub.resnet50(tmp_path_factory.mktemp("resnet") / "resnet50.onnx")


@pytest.fixture(scope="module")
def prepared_photograph():
    pixels = cv2.imdecode(np.frombuffer(PHOTOGRAPH, np.uint8), cv2.IMREAD_COLOR_RGB).astype("f")
    return np.float32((cv2.resize(pixels, (224, 224)) - MEAN) / SCALE).transpose(2, 0, 1)[None].copy()


def test_minilm(tmp_path):
    ids = np.array([[101, 7592, 2088, 102, 0], [101, 1037, 5835, 4511, 102]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64), "token_type_ids": 0 * ids}
    check_as_onnx_and_ir(hub.download(hub.MINILM, "onnx/model.onnx"), tmp_path, inputs)


def test_a_text_that_is_too_long_does_not_spoil_the_next():
    def ones(length):
        return dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((1, length), np.int64))

    with Server("--model_name", "m", "--model_path", hub.download(hub.MINILM, "onnx/model.onnx")) as server:
        for length in (1, 8):
            (before,) = flat_json(server, "m", ones(length)).values()
            assert refusal(flat_json, server, "m", ones(600)).status == 400
            assert np.array_equal(*flat_json(server, "m", ones(length)).values(), before)
        assert (
            "table of 30522 rows"
            in refusal(flat_json, server, "m", ones(2) | {"input_ids": np.array([[1, 30522]])}).text
        )


def test_resnet(resnet, prepared_photograph, tmp_path):
    check_as_onnx_and_ir(resnet, tmp_path, {"image": prepared_photograph})


def test_resnet_classifies_a_jpeg_as_the_reference_does(resnet, prepared_photograph):
    expected = in_process(resnet, {"image": prepared_photograph})
    assert hub.labels(hub.RESNET)[str(expected.argmax())].split(",")[0] in ("palace", "monastery", "bell cote", "stupa")
    with Server("--model_name", "resnet", "--model_path", resnet, *IMAGE_FLAGS) as server:
        for call in BOTH_PROTOCOLS:
            logits = call(server, "resnet", {"image": strings(PHOTOGRAPH)})["logits"]
            assert logits.argmax() == expected.argmax()
            np.testing.assert_allclose(logits, expected, atol=1e-2)


def test_detr_finds_what_the_reference_does(tmp_path):
    path = hub.detr(tmp_path / "detr.onnx")
    pixels = cv2.imdecode(np.frombuffer(PHOTOGRAPH, np.uint8), cv2.IMREAD_COLOR_RGB)
    prepared = np.float32((pixels - MEAN) / SCALE).transpose(2, 0, 1)[None].copy()
    logits, boxes = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]).run(
        None, {"image": prepared}
    )
    assert "boat" in {hub.labels(hub.DETR).get(str(best)) for best in logits[0].argmax(1)}
    with Server("--model_name", "detr", "--model_path", path, *IMAGE_FLAGS) as server:
        assert server.runtime("detr")["verification"]["status"] == "agrees"
        for call in BOTH_PROTOCOLS:
            answer = call(server, "detr", {"image": strings(PHOTOGRAPH)})
            np.testing.assert_allclose(answer["logits"], logits, atol=1e-2)
            np.testing.assert_allclose(answer["boxes"], boxes, atol=1e-3)
