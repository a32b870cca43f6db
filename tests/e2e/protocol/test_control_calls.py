"""Health, metadata, names, versions, OpenAPI and reflection."""

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import service_pb2

import corkage
from corkage_client.wire import inference
from harness.calls import BOTH_PROTOCOLS, flat_json, grpc_raw, refusal

ROW = {"x": np.zeros((1, 4), "f")}


def test_health_and_server_metadata(server):
    for probe in ("live", "ready"):
        assert server.get(f"/v2/health/{probe}") == {probe: True}
    metadata = server.get("/v2")
    assert (metadata["name"], metadata["version"]) == ("corkage", corkage.__version__)
    assert "binary_tensor_data" in metadata["extensions"]


def test_grpc_health(server):
    health = health_pb2_grpc.HealthStub(server.channel)
    serving = health_pb2.HealthCheckResponse.SERVING
    assert health.Check(health_pb2.HealthCheckRequest()).status == serving
    watch = health.Watch(health_pb2.HealthCheckRequest(service="inference.GRPCInferenceService"))
    assert next(watch).status == serving
    watch.cancel()
    with pytest.raises(grpc.RpcError) as raised:
        health.Check(health_pb2.HealthCheckRequest(service="other"))
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND


def test_reflection_describes_every_listed_service(server):
    database = ProtoReflectionDescriptorDatabase(server.channel)
    pool = descriptor_pool.DescriptorPool(database)
    services = {name: pool.FindServiceByName(name) for name in database.get_services()}
    assert "Check" in services["grpc.health.v1.Health"].methods_by_name
    infer = services["inference.GRPCInferenceService"].methods_by_name["ModelInfer"]
    assert infer.input_type.fields_by_name["raw_input_contents"].number == 7
    assert "Devices" in services["corkage.v1.Introspection"].methods_by_name
    with pytest.raises(KeyError):
        pool.FindMessageTypeByName("inference.Nothing")


def test_our_messages_number_their_fields_as_tritons_do():
    ours_alone = {"inference.ModelMetadataResponse.properties", "inference.ModelStatistics.node_stats"}

    def check(ours):
        theirs = service_pb2.DESCRIPTOR.pool.FindMessageTypeByName(ours.full_name)
        for field in ours.fields:
            if field.full_name in ours_alone:
                assert field.number not in theirs.fields_by_number
            else:
                twin = theirs.fields_by_name[field.name]
                assert (field.number, field.type, field.is_repeated) == (twin.number, twin.type, twin.is_repeated)
        for nested in ours.nested_types:
            if nested.name != "PropertiesEntry":
                check(nested)

    for message in inference.DESCRIPTOR.message_types_by_name.values():
        if message.name != "NodeStatistics":
            check(message)


def test_model_metadata(server):
    port = {"datatype": "FP32", "shape": [-1, 2]}
    assert server.get("/v2/models/pair/") == {
        "name": "pair",
        "versions": ["1"],
        "platform": "ONNX Runtime",
        "inputs": [{"name": "a"} | port, {"name": "b"} | port],
        "outputs": [{"name": "difference"} | port, {"name": "sum"} | port],
    }


def test_rt_info(server):
    metadata = server.get("/v2/models/described")
    assert metadata["platform"] == "OpenVINO"
    assert metadata["rt_info"] == {"model_info": {"labels": "cat dog", "size": {"height": "8"}}}
    assert server.get("/v2/models/described_onnx")["rt_info"] == {"model_info": {"labels": "cat dog"}}
    call = server.channel.unary_unary("/inference.GRPCInferenceService/ModelMetadata")
    reply = inference.ModelMetadataResponse.FromString(
        call(inference.ModelMetadataRequest(name="described").SerializeToString())
    )
    assert dict(reply.properties) == {"model_info.labels": "cat dog", "model_info.size.height": "8"}


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
def test_versions(server, call):
    for version, expected in (("", 2), ("0", 2), ("1", 1), ("2", 2)):
        answer = call(server, "versions", ROW, version=version)
        assert (answer.version, answer["y"][0, 0]) == (str(expected), expected)
    assert server.get("/v2/models/versions/versions/1")["versions"] == ["1", "2"]


@pytest.mark.parametrize("call", BOTH_PROTOCOLS)
def test_outputs_are_sorted_unless_requested(server, call):
    inputs = {"b": np.float32([[1, 2]]), "a": np.float32([[5, 7]])}
    assert list(call(server, "pair", inputs)) == ["difference", "sum"]
    assert list(call(server, "pair", inputs, ["sum", "difference"])) == ["sum", "difference"]
    assert {name: y.tolist() for name, y in call(server, "pair", inputs, ["difference"]).items()} == {
        "difference": [[4, 5]]
    }


def test_names_with_slashes_and_accents(server):
    for call in BOTH_PROTOCOLS:
        for name in ("team/add/ready", "zażółć 1%"):
            assert call(server, name, ROW)["y"][0, 0] == 1
    assert server.get("/v2/models/team%2Fadd%2Fready")["name"] == "team/add/ready"
    assert server.get("/v2/models/team/add/ready/versions/1/config")["name"] == "team/add/ready"
    assert server.get("/v2/models/za%C5%BC%C3%B3%C5%82%C4%87%201%25")["name"] == "zażółć 1%"


def test_a_model_that_failed_is_not_ready_and_says_why(server):
    assert server.http.get("/v2/models/add/ready").status_code == 200
    assert server.http.get("/v2/models/broken/ready").status_code == 404
    assert not server.stub.ModelReady(service_pb2.ModelReadyRequest(name="broken")).ready
    with pytest.raises(grpc.RpcError) as raised:
        server.stub.ModelReady(service_pb2.ModelReadyRequest(name="unknown"))
    assert raised.value.code() == grpc.StatusCode.NOT_FOUND
    over_rest, over_grpc = (refusal(call, server, "broken", ROW) for call in (flat_json, grpc_raw))
    assert (over_rest.status, over_grpc.status) == (404, 503)
    assert "not an ONNX model" in over_rest.text == over_grpc.text


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/v4/models", 404), ("GET", "/v2/models/add/infer", 405), ("DELETE", "/v2/models/add", 405)],
)
def test_wrong_routes_get_json_errors(server, method, path, status):
    reply = server.http.request(method, path)
    assert (reply.status_code, list(reply.json())) == (status, ["error"])


def test_openapi_describes_infer(server):
    document = server.get("/openapi.json")
    for path, parameters in (("", ["name"]), ("/versions/{version}", ["name", "version"])):
        infer = document["paths"][f"/v2/models/{{name}}{path}/infer"]["post"]
        assert sorted(each["name"] for each in infer["parameters"] if each["in"] == "path") == parameters
        assert set(infer["requestBody"]["content"]) > {"application/json", "application/octet-stream", "image/*"}
    assert document["components"]["schemas"]["InferenceRequest"]["required"] == ["inputs"]
