import base64
import subprocess
import sys

import cv2
import numpy as np
import ovmsclient
import pytest
from google.protobuf.json_format import ParseDict
from ovmsclient.tfs_compat.base.errors import InvalidInputError, ModelNotFoundError
from ovmsclient.tfs_compat.protos.tensorflow_serving.apis import get_model_metadata_pb2, prediction_service_pb2_grpc

from harness import models, tfs
from harness.calls import DTYPES, refusal
from harness.handlers import handler
from harness.server import Connection, Server, write_config
from harness.tfs import call_predict, post_predict, predict_request, tfs_content

X = np.float32([[1, 2, 3, 4], [5, 6, 7, 8]])
RED = cv2.imencode(".png", np.full((4, 4, 3), [0, 0, 255], np.uint8))[1].tobytes()
B64 = {"b64": base64.b64encode(RED).decode()}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tfs")
    for version in (1, 2):
        models.adder(folder / f"add/{version}/m.onnx", version)
    (folder / "broken.onnx").write_text("not a model")
    uneven = "return [Tensor('a', np.zeros(1)), Tensor('b', np.zeros(2))]"
    config = {
        "add": {"model_version_policy": {"all": {}}},
        "team/pair": {"base_path": models.sum_and_difference(folder / "pair.onnx")},
        "pair": {"base_path": "pair.onnx"},
        "scalar": {"base_path": models.identity(folder / "scalar.onnx", "INT32", [])},
        "text": {"base_path": models.identity(folder / "text.onnx", "BYTES", [None])},
        "image": {"base_path": models.ir_copy(folder / "image.xml", [-1, 1, 1, 3], np.uint8, layout="NHWC")},
        "echo": {"base_path": handler(folder / "echo.py", "return inputs")},
        "uneven": {"base_path": handler(folder / "uneven.py", uneven)},
        "broken": {"base_path": "broken.onnx"},
    }
    with Server("--config_path", write_config(folder / "config.json", config), "--metrics_enable") as running:
        yield running


@pytest.fixture(params=["REST", "gRPC"])
def client(request, server):
    if request.param == "REST":
        return ovmsclient.make_http_client(server.rest_address)
    return ovmsclient.make_grpc_client(server.grpc_address)


def test_ovmsclient_predicts(client):
    assert client.predict({"x": X}, "add").tolist() == (X + 2).tolist()
    assert client.predict({"x": X}, "add", 1).tolist() == (X + 1).tolist()
    both = client.predict({"a": X[:, :2], "b": X[:, 2:]}, "team/pair")
    assert (both["sum"].tolist(), both["difference"].tolist()) == ([[4, 6], [12, 14]], [[-2, -2], [-2, -2]])
    assert client.predict({"x": [RED, RED]}, "image").tolist() == [[[[0, 0, 255]]]] * 2
    assert client.predict({"x": ["żółć", "b"]}, "text").tolist() in (["żółć", "b"], ["żółć".encode(), b"b"])


def test_ovmsclient_reads_metadata_and_status(client):
    port = {"shape": [-1, 4], "dtype": "DT_FLOAT"}
    assert client.get_model_metadata("add") == {"model_version": 2, "inputs": {"x": port}, "outputs": {"y": port}}
    assert client.get_model_metadata("add", 1)["model_version"] == 1
    available = {"state": "AVAILABLE", "error_code": 0, "error_message": "OK"}
    assert client.get_model_status("add") == {1: available, 2: available}
    assert client.get_model_status("add", 2) == {2: available}
    failed = client.get_model_status("broken")[1]
    assert failed["state"] == "LOADING"
    assert failed["error_code"] == 2
    assert "broken.onnx" in failed["error_message"]


def test_ovmsclient_tells_errors_apart(client):
    for call in (client.get_model_status, client.get_model_metadata, lambda *spec: client.predict({"x": X}, *spec)):
        for spec in (("missing",), ("add", 7)):
            with pytest.raises(ModelNotFoundError):
                call(*spec)
    with pytest.raises(InvalidInputError, match="Invalid input shape"):
        client.predict({"x": X[:, :3]}, "add")


@pytest.mark.parametrize(
    ("model", "document", "expected"),
    [
        ("add", {"instances": [[1, 2, 3, 4]], "signature_name": "any"}, {"predictions": [[3, 4, 5, 6]]}),
        ("add", {"instances": [{"x": [1, 2, 3, 4]}]}, {"predictions": [[3, 4, 5, 6]]}),
        ("add", {"inputs": [[1, 2, 3, 4]]}, {"outputs": [[3, 4, 5, 6]]}),
        (
            "pair",
            {"instances": [{"a": [3, 3], "b": [1, 2]}, {"b": [0, 0], "a": [1, 1]}]},
            {"predictions": [{"difference": [2, 1], "sum": [4, 5]}, {"difference": [1, 1], "sum": [1, 1]}]},
        ),
        ("pair", {"inputs": {"a": [[3, 3]], "b": [[1, 2]]}}, {"outputs": {"difference": [[2, 1]], "sum": [[4, 5]]}}),
        ("scalar", {"inputs": 3.0}, {"outputs": 3}),
        ("image", {"instances": [B64]}, {"predictions": [[[[0, 0, 255]]]]}),
        ("image", {"instances": [{"x": [B64]}]}, {"predictions": [[[[0, 0, 255]]]]}),
        ("text", {"inputs": ["a", {"b64": "_-8"}, {"b64": "Yg==\n"}]}, {"outputs": ["a", {"b64": "/+8="}, "b"]}),
        ("echo", {"inputs": {"x_bytes": ["a"]}}, {"outputs": [{"b64": "YQ=="}]}),
        (
            "echo",
            {"instances": [{"n": 2**40, "s": "a", "t": True}]},
            {"predictions": [{"n": 2**40, "s": "a", "t": True}]},
        ),
    ],
)
def test_rows_and_columns(server, model, document, expected):
    assert post_predict(server, model, document) == expected


@pytest.mark.parametrize(
    ("model", "document", "message"),
    [
        ("add", {"instances": [[1]], "inputs": [[1]]}, 'either "instances" or "inputs"'),
        ("add", [1], 'either "instances" or "inputs"'),
        ("add", {"instances": []}, 'a list of "instances"'),
        ("add", {"instances": [[1, 2, 3, 4], [1]]}, "ragged"),
        ("add", {"inputs": [[1, 2, 3, None]]}, "Actual: null"),
        ("add", {"inputs": {"z": [[1, 2, 3, 4]]}}, "there is no input 'z'"),
        ("add", {"inputs": {"x": [[1, 2, 3, 4]], "sequence_id": [1]}}, "stateful sequences are not supported"),
        ("scalar", {"inputs": 1.5}, "integers from"),
        ("pair", {"instances": [[1, 2]]}, "values by name"),
        ("pair", {"instances": [{"a": [1, 2], "b": [1, 2]}, {"a": [1, 2]}]}, "instance 1 differs"),
        ("text", {"inputs": [{"b64": "no!"}]}, "valid base64"),
        ("text", {"inputs": [1]}, "Expected: a string"),
        ("uneven", {"instances": [{"x": 1}]}, "same number of rows"),
    ],
)
def test_mistakes(server, model, document, message):
    refused = refusal(post_predict, server, model, document)
    assert refused.status == 400, refused.text
    assert message in refused.text


def test_grpc_filters_outputs_and_names_mistakes(server):
    request = predict_request("pair", {"a": X[:, :2], "b": X[:, 2:]})
    request.output_filter.append("sum")
    assert list(call_predict(server, request)) == ["sum"]
    request.inputs["a"].tensor_content = b"short"
    assert "Expected: 16 bytes" in refusal(call_predict, server, request).text
    request.inputs["a"].dtype = 8
    assert "Actual: dtype 8" in refusal(call_predict, server, request).text
    stub = prediction_service_pb2_grpc.PredictionServiceStub(server.channel)
    failure = stub.GetModelMetadata.future(get_model_metadata_pb2.GetModelMetadataRequest(model_spec={"name": "add"}))
    assert failure.code().name == "INVALID_ARGUMENT"
    assert "signature_def" in failure.details()


def predicted(server, model, x):
    stub = prediction_service_pb2_grpc.PredictionServiceStub(Connection(server).channel)
    (output,) = stub.Predict(tfs.predict_request(model, {"x": x})).outputs.values()
    return output


@pytest.mark.parametrize("datatype", [each for each in DTYPES if each != "BYTES"])
def test_a_reply_has_the_fields_that_clients_of_either_server_read(server, datatype):
    x = np.array([[0, 1, 100], [-3, 7, 1]]).astype(DTYPES[datatype])
    output, field = predicted(server, "echo", x), tfs.FIELDS.get(datatype, "int")
    assert output.tensor_content == x.tobytes()
    assert getattr(output, f"{field}_val") == (x.view(np.uint16) if field == "half" else x).ravel().tolist()


def test_both_forms_never_take_a_reply_past_a_clients_default_limit(server):
    widest = np.full(2**17, -1, np.int64)
    assert len(predicted(server, "echo", widest).int64_val) == 2**17
    longer = predicted(server, "echo", np.append(widest, -1))
    assert (len(longer.int64_val), len(longer.tensor_content)) == (0, 8 * (2**17 + 1))


def test_a_protobuf_parser_gives_rest_metadata_under_tensorflow_servings_names(server):
    document = server.get("/v1/models/add/metadata")
    # ovmsclient's messages have a package of their own, so they cannot unpack TensorFlow Serving's type by its URL.
    packed = document.pop("metadata")["signature_def"]
    message = ParseDict(document, get_model_metadata_pb2.GetModelMetadataResponse())
    signatures = ParseDict(packed, get_model_metadata_pb2.SignatureDefMap(), ignore_unknown_fields=True)
    assert (message.model_spec.name, message.model_spec.version.value) == ("add", 2)
    assert signatures.signature_def["serving_default"].inputs["x"].tensor_shape.dim[1].size == 4


def test_rest_metadata_is_protobufs_json_and_other_verbs_are_named(server):
    document = server.get("/v1/models/add/labels/stable/metadata")
    packed = document["metadata"]["signature_def"]
    assert packed.pop("@type") == "type.googleapis.com/tensorflow.serving.SignatureDefMap"
    signature = ParseDict(packed, get_model_metadata_pb2.SignatureDefMap()).signature_def["serving_default"]
    assert ([each.size for each in signature.inputs["x"].tensor_shape.dim], document["modelSpec"]["version"]) == (
        [-1, 4],
        "2",
    )
    reply = server.http.post("/v1/models/add:classify", json={})
    assert reply.status_code == 404, reply.text
    assert "use :predict" in reply.text


def test_calls_are_counted_under_their_own_api(server):
    def counts():
        methods = ("Predict", "GetModelMetadata", "GetModelStatus")
        return np.array([server.metric("ovms_requests_success", api="TensorFlowServing", method=m) for m in methods])

    before = counts()
    tfs_content(server, "add", {"x": X})
    post_predict(server, "add", {"inputs": X.tolist()})
    server.get("/v1/models/add/metadata"), server.get("/v1/models/add")
    assert (counts() - before).tolist() == [2, 1, 1]


def test_kserves_v1_client(server):
    """In a process of its own, since its messages collide with tritonclient's."""
    script = f"""
import asyncio, kserve
async def main():
    client, url = kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v1")), "http://{server.rest_address}"
    print(await client.is_model_ready(url, "add"), await client.infer(url, {{"instances": [[0, 0, 0, 0]]}}, "add"))
asyncio.run(main())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines()[-1] == "True {'predictions': [[2.0, 2.0, 2.0, 2.0]]}"
    assert "add" in server.get("/v1/models")["models"]
