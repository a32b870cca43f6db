"""Labels and weights: which version answers, and that changing them loses and recompiles nothing."""

import math
from collections import Counter

import pytest

import corkage_client as sdk
from harness import models, pipelines, tfs
from harness.calls import EVERY_TRANSPORT, grpc_raw, grpc_request, read_grpc, refusal
from harness.configurable_server import ConfigurableServer
from harness.handlers import Stream, graph, model_node
from harness.text_models import TextModel, assert_close, embed, refused
from harness.traffic import ZEROS, Traffic, amount

LABELS = {"stable": 1, "canary": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Each version adds its own number."""
    folder = tmp_path_factory.mktemp("versions")
    for version in (1, 2, 3):
        models.adder(folder / f"{version}/model.onnx", version)
    return folder


@pytest.fixture
def serve(unpolled, folder):
    def serve(lists=None, **settings):
        return unpolled.serve(lists, m={"base_path": folder, **settings})

    unpolled.serve()
    return serve


def served(server):
    return [version for version, state in server.states("m").items() if state == "AVAILABLE"]


def assert_within_chance(count, total, share):
    """A fair split strays by five standard deviations less than once in a million runs."""
    assert abs(count - total * share) <= 5 * math.sqrt(total * share * (1 - share)), (count, total, share)


def test_labels_work_on_every_transport_and_keep_their_versions_loaded(unpolled, serve):
    server = unpolled.server
    assert serve(version_labels=LABELS).is_success
    assert served(server) == [1, 2, 3]
    for call in EVERY_TRANSPORT:
        for label, version in {**LABELS, "": 3}.items():
            answer = call(server, "m", ZEROS, version=label)
            assert (answer.version, answer["y"][0, 0]) == (str(version), version)
        unknown = refusal(call, server, "m", ZEROS, version="canery")
        assert unknown.status in (404, None)
        assert "no label 'canery'" in unknown.text
    for url in (f"http://{server.rest_address}", f"grpc://{server.grpc_address}"):
        with sdk.Client(url) as client:
            assert client.infer("m", ZEROS, version="stable").model_version == "1"
            assert client.is_ready("m", version="canary")
            assert client.runtime("m", version="canary")["version"] == "2"
            assert client.statistics("m", version="canary")[0]["version"] == "2"
            with pytest.raises(sdk.NotFound):
                client.model_metadata("m", version="nonsense")


def test_labels_in_kserves_paths_and_in_a_graphs_file(unpolled, folder, tmp_path):
    server, node = unpolled.server, model_node("n", "m", "x:x", "y:y", version="stable")
    labelled = graph(tmp_path, "OVTENSOR:x", "OVTENSOR:y", node)
    assert unpolled.serve(m={"base_path": folder, "version_labels": LABELS}, g={"base_path": labelled}).is_success
    assert amount(server, "g") == 1
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [0] * 4}]}
    assert server.http.post("/v2/models/m/labels/canary/infer", json=request).json()["model_version"] == "2"
    assert server.http.post("/v2/models/m/labels/nonsense/infer", json=request).status_code == 404


def test_labels_in_tensorflow_servings_api(unpolled, serve):
    def over_rest(label):
        return unpolled.server.http.post(f"/v1/models/m/labels/{label}:predict", json={"instances": [[0, 0, 0, 0]]})

    def over_grpc(label):
        request = tfs.predict_request("m", ZEROS)
        request.model_spec.version_label = label
        return tfs.call_predict(unpolled.server, request)["y"][0, 0]

    serve()
    assert (over_rest("nonsense").json()["predictions"][0][0], over_grpc("nonsense")) == (3, 3)
    serve(version_labels=LABELS)
    assert (over_rest("stable").json()["predictions"][0][0], over_grpc("canary")) == (1, 2)
    assert (
        over_rest("nonsense").status_code == over_rest("2").status_code == refusal(over_grpc, "nonsense").status == 404
    )
    assert [each["version"] for each in unpolled.server.get("/v1/models/m/labels/canary")["model_version_status"]] == [
        "2"
    ]


def test_labels_in_the_openai_style_api(unpolled, tmp_path):
    versions = [TextModel(tmp_path / str(version), seed=version).with_modules() for version in (1, 2)]
    unpolled.serve(e={"base_path": tmp_path, "task": "embeddings", "version_labels": {"stable": 1}})
    assert_close(embed(unpolled.server, "e:stable", ["wine"]), versions[0].means(["wine"]))
    assert_close(embed(unpolled.server, "e", ["wine"]), versions[1].means(["wine"]))
    assert "no label" in refused(unpolled.server, "/v1/embeddings", 404, model="e:nonsense", input="wine")["message"]
    unpolled.serve(e={"base_path": tmp_path, "task": "embeddings"})
    assert_close(embed(unpolled.server, "e:2", ["wine"]), versions[1].means(["wine"]))
    refused(unpolled.server, "/v1/embeddings", 404, model="e:latest", input="wine")


@pytest.mark.parametrize("workers", [1, 2])
def test_traffic_moves_to_a_canary_and_back_alone_and_with_workers(folder, tmp_path, workers):
    site = ConfigurableServer(tmp_path, "--metrics_enable", f"--workers={workers}")

    def send_to_canary(percent):
        weights = {"1": 100 - percent, "2": percent}
        settings = {"model_version_policy": {"specific": {"versions": [1]}}, "routing": {"weights": weights}}
        assert site.serve(m={"base_path": folder, **settings}).is_success

    with site.server as server:
        send_to_canary(0)
        with Traffic(server, "m", clients=32) as traffic:
            for percent in (0, 5, 50, 100, 50, 5, 0):
                send_to_canary(percent)
                answers = traffic.next_answers(500)
                assert set(answers) <= {(1, 1), (2, 2)}
                assert_within_chance(answers[2, 2], answers.total(), percent / 100)
                assert server.metric("corkage_routed_share", name="m", version="2") == percent / 100
        assert server.metric("corkage_loads_total", name="m") == 2


def test_a_stream_stays_on_one_version(unpolled, serve):
    serve(routing={"weights": {"1": 1, "2": 1}})
    versions = Counter()
    for _ in range(40):
        replies = unpolled.server.stub.ModelStreamInfer(iter([grpc_request("m", ZEROS)] * 8), timeout=60)
        (version,) = {read_grpc(reply.infer_response).version for reply in replies}
        versions[version] += 1
    assert set(versions) == {"1", "2"}

    serve(version_labels={"live": 1, "other": 2})
    with Stream(unpolled.server) as stream:
        for moved in (False, True):
            stream.send(grpc_request("m", ZEROS, version="live"))
            assert stream.next()[0]["y"][0][0] == 1
            serve(version_labels={"live": 2, "other": 1})
            assert amount(unpolled.server, "m", version="live") == 2, moved


def test_a_stream_leaves_a_version_that_becomes_the_shadow(unpolled, serve):
    with Stream(unpolled.server) as stream:
        for settings, version in (({}, 3), ({"routing": {"shadow": 3}}, 2)):
            serve(**settings)
            stream.send(grpc_request("m", ZEROS))
            assert stream.next()[0]["y"][0][0] == version


def test_the_steps_of_one_graph_request_stay_on_one_version(unpolled, serve):
    nodes = [pipelines.node(f"n{index}", "m", x=f"n{index - 1}.y" if index else "request.x") for index in range(3)]
    labelled = pipelines.node("n", "m", options={"version": "old"}, x="request.x")
    chains = [pipelines.pipeline("thrice", *nodes, y="n2.y"), pipelines.pipeline("labelled", labelled, y="n.y")]
    reply = serve({"pipeline_config_list": chains}, routing={"weights": {"1": 1, "2": 1}}, version_labels={"old": 1})
    assert reply.is_success, reply.text
    assert {amount(unpolled.server, "thrice") for _ in range(50)} == {3, 6}
    assert {amount(unpolled.server, "labelled") for _ in range(20)} == {1}


@pytest.mark.parametrize(
    "change",
    [{"routing": {"weights": {"2": 1, "9": 1}}}, {"routing": {"shadow": 9}}, {"version_labels": {"stable": 9}}],
)
def test_naming_a_missing_version_leaves_the_old_routing_in_force(unpolled, serve, change):
    server = unpolled.server
    serve(routing={"weights": {"1": 1}}, version_labels={"stable": 2})
    reply = serve(**change)
    assert not reply.is_success
    assert "names version 9, which is missing; the earlier labels and routing stay" in server.failure("m")
    assert (amount(server, "m"), amount(server, "m", version="stable")) == (1, 2)
    assert serve().is_success
    assert (amount(server, "m"), served(server), server.failure("m")) == (3, [3], "")


def test_routing_applies_as_soon_as_its_version_arrives(polled, tmp_path):
    models.adder(tmp_path / "1/model.onnx", 1)
    polled.serve(late={"base_path": tmp_path})
    with Traffic(polled.server, "late") as traffic:
        polled.serve(late={"base_path": tmp_path, "routing": {"weights": {"2": 1}}})
        traffic.wait_for(1, 1)
        models.adder(tmp_path / ".2/model.onnx", 2).parent.rename(tmp_path / "2")
        traffic.wait_for(2, 2)


def test_a_canary_never_stands_in_for_a_missing_stable_version(unpolled, serve):
    serve(routing={"weights": {"9": 95, "2": 5}})
    assert refusal(grpc_raw, unpolled.server, "m", ZEROS).status == 503
    assert amount(unpolled.server, "m", version=2) == 2


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"routing": {"weights": {"1": 0}}}, "above 0"),
        ({"routing": {"weights": {"1": -1, "2": 2}}}, "weights"),
        ({"routing": {"weights": {"stable": 1}}}, "a version's number"),
        ({"version_labels": {"7": 1}}, "cannot be a label"),
        ({"version_labels": {"a/b": 1}}, "cannot be a label"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(unpolled, serve, settings, complaint):
    serve(routing={"weights": {"2": 1}})
    assert complaint in serve(**settings).text + unpolled.server.failure("m")
    assert amount(unpolled.server, "m") == 2
