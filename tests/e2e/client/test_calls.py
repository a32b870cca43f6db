"""Each call, by both clients on both protocols."""

import array
from itertools import count, islice

import cv2
import ml_dtypes
import numpy as np
import pytest

import corkage_client as sdk
from harness import models
from harness.calls import DTYPES, assert_same_bits, strings
from harness.server import wait_until

ROW = np.float32([[1, 2, 3, 4]])


class Foreign:
    """Another framework's tensor, which speaks only DLPack."""

    def __init__(self, values):
        self.__dlpack__, self.__dlpack_device__ = values.__dlpack__, values.__dlpack_device__


def test_any_array_comes_back_as_it_went(client):
    base = np.arange(24).reshape(2, 3, 4)
    inputs = {name: base.astype(dtype) for name, dtype in DTYPES.items() if name != "BYTES"}
    inputs |= {"turned": base.T, "sliced": base[::-1, ::2], "scalar": np.float32(2), "empty": base[:0]}
    inputs |= {"strings": strings(b"a\0", b"\xff", ""), "large": np.random.default_rng(0).random((2**20,))}
    outputs = client.infer("echo", inputs, request_id="żółć")
    assert (outputs.id, outputs.model_version) == ("żółć", "1")
    for name, sent in inputs.items():
        assert_same_bits(outputs[name], np.asarray(sent))


@pytest.mark.parametrize(
    ("model", "value", "expected"),
    [
        ("a/dd", ROW, ROW + 1),
        ("a/dd", [[1, 2, 3, 4]], ROW + 1),
        ("a/dd", [ROW[0], ROW[0]], np.float32([[2, 3, 4, 5]] * 2)),
        ("a/dd", ROW.astype(">f4"), ROW + 1),
        ("a/dd", Foreign(ROW), ROW + 1),
        ("UINT8", array.array("B", [1, 2]), np.uint8([1, 2])),
        ("UINT8", memoryview(b"\1\2\3")[::2], np.uint8([1, 3])),
        ("UINT8", b"\1\2", np.uint8([1, 2])),
        ("UINT8", 7, np.uint8([7])),
        ("UINT8", [], np.uint8([])),
        ("UINT64", [1, 2**64 - 1], np.uint64([1, 2**64 - 1])),
        ("BF16", [0.3], np.uint16([0x3E9A]).view(ml_dtypes.bfloat16)),
        ("BOOL", (True, False), np.array([True, False])),
        ("BYTES", "żółć", strings("żółć")),
        ("BYTES", [b"a\0", "b"], strings(b"a\0", "b")),
        ("BYTES", np.array(["ab", "ć"]), strings("ab", "ć")),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_bare_value_takes_the_models_name_and_type(client, model, value, expected):
    assert_same_bits(client.infer(model, value)["y"], expected)


@pytest.mark.parametrize(
    ("model", "value", "complaint"),
    [
        ("UINT8", [300], "300 does not fit UINT8"),
        ("UINT8", [1.5], "1.5 does not fit UINT8"),
        ("UINT8", [True], "the model takes UINT8"),
        ("UINT8", [1, "2"], "only numbers"),
        ("UINT8", [[1], [1, 2]], "cannot be sent"),
        ("BYTES", ["a", None], "not NoneType"),
        ("a/dd", ROW.astype(complex), "no datatype for complex128"),
        ("a/dd", ROW.astype(np.float64), "Expected: FP32; Actual: FP64"),
        ("image", "absent.png", "No such file"),
        ("pair", ROW, "the inputs of 'pair' have a, b"),
        ("UINT8", np.zeros(2**25 + 1, np.uint8), "larger than max|too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_does_not_fit_is_refused(client, model, value, complaint):
    with pytest.raises(sdk.InvalidRequest, match=complaint):
        client.infer(model, value)
    assert client.is_live()


def test_image_paths_and_files(client, tmp_path):
    cv2.imwrite(path := tmp_path / "grey.png", np.full((4, 4, 3), 9, np.uint8))
    for value, images in ((path, 1), (str(path), 1), (path.read_bytes(), 1), ([path, path], 2)):
        assert_same_bits(client.infer("image", value)["y"], np.full((images, 2, 2, 3), 9, np.uint8))


def test_outputs_and_top_classes(client):
    assert list(client.infer("pair", {"a": [[5, 7]], "b": [[1, 2]]}, outputs=["sum"], version=1)) == ["sum"]
    assert client.infer("a/dd", ROW, top_k=2)["y"].tolist() == [b"5.000000:3", b"4.000000:2"]


def test_a_model_that_changes_its_inputs_is_asked_again(client, folder):
    for datatype in ("FP32", "INT8"):
        models.identity(folder / "changing.onnx", datatype, [None])
        client.load("changing")
        assert client.infer("changing", [1])["y"].dtype == DTYPES[datatype]


def test_health_metadata_status_and_devices(client):
    assert client.is_live() is True
    assert client.is_ready() is True
    assert client.is_ready("iris", version=1) is True
    assert client.is_ready("broken") is False
    assert client.is_ready("unknown") is False
    assert client.server_metadata()["name"] == "corkage"
    metadata = client.model_metadata("a/dd")
    assert (metadata.versions, metadata.inputs) == (("1",), {"x": sdk.TensorMetadata("x", "FP32", (-1, 4))})
    assert client.model_config("primes")["model_transaction_policy"] == {"decoupled": True}
    assert client.model_config("a/dd")["input"][0]["data_type"] == "TYPE_FP32"
    statuses = {status.name: status for status in client.status()}
    assert statuses["iris"] == sdk.ModelStatus("iris", "1", "READY", "")
    assert "not an ONNX model" in statuses["broken"].reason
    assert client.devices()["devices"][0]["name"] == "CPU"
    assert client.runtime("iris")["backend"] == "onnxruntime"
    before = client.statistics("a/dd")[0]["inference_stats"]["success"]["count"]
    client.infer("a/dd", ROW)
    assert client.statistics("a/dd")[0]["inference_stats"]["success"]["count"] == before + 1


def test_unload_load_and_wait(client):
    client.unload("iris")
    with pytest.raises(sdk.Timeout, match=r"'iris' did not become ready in time: .*it was unloaded"):
        client.wait_until_ready("iris", timeout=0.2)
    client.load("iris")
    client.wait_until_ready("iris")
    assert client.infer("iris", [[5.1, 3.5, 1.4, 0.2]])["species"].tolist() == [b"setosa"]


def test_typed_errors_carry_the_servers_message(client, folder):
    (folder / "held/errors-go").touch()
    for error, message, model, inputs in [
        (sdk.NotFound, "did you mean 'iris'", "irs", ROW),
        (sdk.Unavailable, "not an ONNX model", "broken", {"x": ROW}),
        (sdk.ServerFailure, "ZeroDivisionError", "held", {"x": ROW}),
        (sdk.NoContent, None, "split", np.zeros((0, 1, 4), "f")),
    ]:
        with pytest.raises(error, match=message) as raised:
            client.infer(model, inputs, parameters={"name": "errors"})
        assert raised.value.status


def test_streams(client, folder):
    assert [outputs["prime"].item() for outputs in client.stream("primes", 5)] == [2, 3, 5, 7, 11]
    assert [outputs["y"].tolist() for outputs in client.stream("a/dd", ROW)] == [(ROW + 1).tolist()]
    with pytest.raises(sdk.InvalidRequest, match="at least 1, not 0"):
        next(client.stream("primes", 0))
    replies = client.stream("failing", {"x": ROW})
    assert next(replies)["x"].tolist() == ROW.tolist()
    with pytest.raises(sdk.InvalidRequest, match="no more"):
        next(replies)

    (folder / "endless/closed").unlink(missing_ok=True)
    replies = client.stream("endless", {"x": np.zeros(2**14)})
    next(replies)
    replies.close()
    wait_until((folder / "endless/closed").exists)
    assert client.is_live()


def test_map_keeps_order_reads_lazily_and_fails_in_place(client):
    taken = count()
    results = client.map("a/dd", (np.full((1 + n % 7 * 500, 4), n, "f") for n in taken), concurrency=4)
    assert [outputs["y"][0, 0] for outputs in islice(results, 50)] == list(range(1, 51))
    results.close()
    assert next(taken) <= 54
    results = client.map("a/dd", [ROW, ROW[0], ROW])
    assert next(results)["y"].shape == (1, 4)
    with pytest.raises(sdk.InvalidRequest):
        next(results)
