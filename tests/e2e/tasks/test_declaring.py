"""Each way to declare a task, and a task's life in the repository."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import corkage
from corkage.devices.cpu_budget import usable_cores
from corkage_client import Client
from harness.calls import grpc_raw, strings
from harness.handlers import handler
from harness.server import EXTRA_FLAGS, Server, run_corkage, wait_until
from harness.text_models import (
    TextModel,
    assert_close,
    embed,
    refused,
    rerank,
    sentence,
    tokenizer_document,
    write_json,
)
from harness.traffic import Traffic

TEXTS = [sentence(length) for length in (2, 11, 5)]
NO_UNKNOWN = {"type": "WordLevel", "vocab": {"[CLS]": 2, "[SEP]": 3, "a": 4, "b": 5}, "unk_token": "[UNK]"}
GRAPH = """# OVMS_GRAPH_QUEUE_MAX_SIZE: AUTO
input_stream: "REQUEST_PAYLOAD:input"
output_stream: "RESPONSE_PAYLOAD:output"
node {
  name: "any",
  calculator: "%(kind)sCalculatorOV"
  input_side_packet: "NODE_RESOURCES:servable"
  input_stream: "REQUEST_PAYLOAD:input"
  output_stream: "RESPONSE_PAYLOAD:output"
  node_options: { [type.googleapis.com / mediapipe.%(kind)sCalculatorOVOptions]: { %(options)s } }
}
"""


def write_graph(path, options, kind="Embeddings"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(GRAPH % {"kind": kind, "options": options})
    return path


def test_a_graph_with_ovms_s_options(unpolled, tmp_path):
    model = TextModel(tmp_path, file="openvino_model.xml")
    (tmp_path / "openvino_tokenizer.xml").write_text("not the model")
    options = """models_path: "./", pooling: MEAN, normalize_embeddings: false, truncate: true, target_device: "CPU",
                 plugin_config: '{"NUM_STREAMS": "1"}'"""
    write_graph(tmp_path / "graph.pbtxt", options)
    unpolled.serve(m={"base_path": tmp_path}, own={"base_path": tmp_path, "normalize": True, "num_streams": 2})
    server, long = unpolled.server, sentence(50)
    assert_close(embed(server, "m", long)[0], model.run(long, limit=32).mean(axis=0))
    assert_close(embed(server, "own", TEXTS), model.means(TEXTS))
    # OpenVINO gives a process no more streams than it has cores.
    cores = max(1, usable_cores() // (2 if "--workers=2" in EXTRA_FLAGS else 1))
    assert [server.runtime(name)["slots"] for name in ("m", "own")] == [1, min(2, cores)]


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_graph_apart_from_its_model(unpolled, tmp_path, is_absolute):
    model = TextModel(tmp_path / "weights", ranks=True)
    options = f'models_path: "{model.folder if is_absolute else "../weights"}" max_position_embeddings: 12'
    graph = write_graph(tmp_path / "graphs/rank.pbtxt", f"{options} max_allowed_chunks: 3", "Rerank")
    unpolled.serve({"mediapipe_config_list": [{"name": "m", "base_path": graph.parent, "graph_path": graph.name}]})
    assert_close(rerank(unpolled.server, "m", "a", ["b", "red"]), model.scores("a", ["b", "red"]))
    assert "at most 3" in refused(unpolled.server, "/v3/rerank", model="m", query="a", documents=TEXTS)["message"]


@pytest.mark.parametrize(
    ("options", "settings", "complaint"),
    [
        ("", {}, "needs a models_path"),
        ('models_path: "elsewhere"', {}, "No such file"),
        ('models_path: "./" poolling: MEAN', {}, "did you mean 'pooling'"),
        ('models_path: "./" pooling: MEDIAN', {}, "MEDIAN"),
        ('models_path: "./" plugin_config: "{"', {}, "graph.pbtxt: plugin_config"),
        ('models_path: "./"', {}, "OVMS takes CLS where no pooling is set"),
        ('models_path: "./"', {"task": "rerank"}, "graph.pbtxt is for embeddings"),
    ],
)
def test_mistakes_in_a_graph(unpolled, tmp_path, options, settings, complaint):
    write_graph(TextModel(tmp_path).folder / "graph.pbtxt", options)
    unpolled.serve(m={"base_path": tmp_path, **settings})
    assert complaint in unpolled.server.failure("m")


def test_the_task_is_inferred(unpolled, tmp_path):
    nested = TextModel(tmp_path / "nested", file="onnx/model.onnx").with_modules()
    ranker = TextModel(tmp_path / "ranker", ranks=True)
    write_json(TextModel(tmp_path / "odd").folder / "config.json", {"architectures": ["BertForQuestionAnswering"]})
    unpolled.serve(
        nested={"base_path": nested.folder},
        file={"base_path": nested.folder / "onnx/model.onnx", "truncate": True},
        ranker={"base_path": ranker.folder, "truncate": False},
        odd={"base_path": tmp_path / "odd", "truncate": True},
    )
    for name in ("nested", "file"):
        assert_close(embed(unpolled.server, name, TEXTS), nested.means(TEXTS))
    assert_close(rerank(unpolled.server, "ranker", "a", TEXTS), ranker.scores("a", TEXTS))
    assert "give --task" in unpolled.server.failure("odd")
    assert "passed over" not in unpolled.server.log


def test_a_folder_serves_either_its_task_or_its_tensors(unpolled, tmp_path):
    bare = TextModel(tmp_path / "bare").with_modules()
    TextModel(tmp_path / "numbered/1", file="openvino_model.xml").with_modules()
    write_json(TextModel(tmp_path / "odd").folder / "config.json", {"architectures": ["BertForTokenClassification"]})
    of_tensors = {
        "numbered": {"base_path": tmp_path / "numbered"},
        "odd": {"base_path": tmp_path / "odd"},
        "file": {"base_path": bare.folder / "model.onnx"},
        "shaped": {"base_path": bare.folder, "batch_size": 1},
    }
    unpolled.serve(bare={"base_path": bare.folder}, **of_tensors)
    server, ids = unpolled.server, np.int64([[2, 4, 3]])
    assert_close(embed(server, "bare", TEXTS), bare.means(TEXTS))
    assert [port["name"] for port in server.get("/v2/models/bare")["inputs"]] == ["text"]
    for name in of_tensors:
        inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
        assert_close(grpc_raw(server, name, inputs)["last_hidden_state"][0], bare.run("a"))
        assert "Declare a task" in refused(server, "/v1/embeddings", 404, model=name, input="a")["message"]


def test_an_inferred_task_that_cannot_serve_fails_the_load_and_names_the_way_to_the_tensors(unpolled, tmp_path):
    broken = TextModel(tmp_path).with_modules()
    write_json(broken.folder / "tokenizer.json", tokenizer_document() | {"model": NO_UNKNOWN})
    unpolled.serve(m={"base_path": tmp_path})
    assert "point base_path at model.onnx" in unpolled.server.failure("m")


def test_a_handler_beside_a_model_s_files_stays_a_handler(unpolled, tmp_path):
    TextModel(tmp_path, file="onnx/model.onnx")
    code = handler(tmp_path / "model.py", "return inputs")
    unpolled.serve(m={"base_path": tmp_path}, wrong={"base_path": code, "task": "embeddings"})
    assert grpc_raw(unpolled.server, "m", {"x": np.int64([5])})["x"].tolist() == [5]
    assert "task does not apply to Python code" in unpolled.server.failure("wrong")


def test_versions_and_files_change_without_a_lost_request(polled, tmp_path):
    first = TextModel(tmp_path / "m/1").with_modules()
    polled.serve(m={"base_path": tmp_path / "m", "task": "embeddings"})
    server, done, seen = polled.server, threading.Event(), []

    def keep_embedding():
        while not done.is_set():
            seen.append(embed(server, "m", "a")[0, 0])

    def wait_for(value):
        wait_until(lambda: caller.done() or (seen and abs(seen[-1] - value) < 1e-5), f"the value {value}")

    with Traffic(server, "m", 2, {"text": strings("a")}, "embeddings"), ThreadPoolExecutor() as threads:
        caller = threads.submit(keep_embedding)
        try:
            wait_for(first.means(["a"])[0, 0])
            second = TextModel(tmp_path / "draft", seed=1).with_modules()
            second.folder = second.folder.rename(tmp_path / "m/2")
            wait_for(second.means(["a"])[0, 0])
            second.with_modules({"pooling_mode": "cls"}, after=())
            wait_for(second.run("a")[0, 0])
            (second.folder / "tokenizer.json").write_text("{")
            wait_until(lambda: "tokenizer.json cannot be read" in server.failure("m"))
        finally:
            done.set()
        caller.result()
    assert_close(embed(server, "m", "a")[0], second.run("a")[0])


def test_a_model_that_is_not_loaded_is_worth_another_try(unpolled, tmp_path):
    unpolled.serve(broken={"base_path": TextModel(tmp_path).folder, "task": "rerank"})
    error = refused(unpolled.server, "/v1/rerank", 503, model="broken", query="a", documents=["b"])
    assert (error["code"], "needs one or two logits" in error["message"]) == ("not_loaded", True)


def test_configure_writes_a_graph_that_a_repository_serves(tmp_path):
    model = TextModel(tmp_path / "org/m", file="onnx/model.onnx")
    flags = ["--configure", "--model_path", model.folder]
    result = run_corkage(
        *flags, "--pooling", "MEAN", "--truncate", "true", "--num_streams", 1, "--target_device", "CPU"
    )
    assert result.returncode == 0, result.stderr
    assert "no place for --nireq" in run_corkage(*flags, "--nireq", 2).stderr
    assert run_corkage("--list_models", "--model_repository_path", tmp_path).stdout == "org/m\n"
    with Server("--model_repository_path", tmp_path) as server:
        assert_close(embed(server, "org/m", sentence(50)), model.means([sentence(50)], limit=32))
        assert server.runtime("org/m")["slots"] == 1
        assert "/v1/embeddings -d" in server.log


def test_configure_keeps_a_graph_of_another_kind(tmp_path):
    (graph := TextModel(tmp_path).folder / "graph.pbtxt").write_text("# Mine.")
    result = run_corkage("--configure", "--model_path", tmp_path)
    assert (result.returncode, "not replaced" in result.stderr, graph.read_text()) == (1, True, "# Mine.")


@pytest.mark.parametrize(("below", "complaint"), [("", "give --task"), ("1", "configure the folder of each")])
def test_configure_needs_a_model_whose_task_it_can_tell(tmp_path, below, complaint):
    classifier = {"architectures": ["BertForMultipleChoice"]}
    write_json(TextModel(tmp_path / below, ranks=True).folder / "config.json", classifier)
    result = run_corkage("--configure", "--model_path", tmp_path)
    assert (result.returncode, complaint in result.stderr, list(tmp_path.glob("*.pbtxt"))) == (64, True, [])


def test_within_a_program_and_inspected(tmp_path):
    model = TextModel(tmp_path).with_modules()
    with corkage.Server(model_name="m", model_path=tmp_path, task="embeddings") as server, Client(server.url) as client:
        assert_close(client.infer("m", TEXTS)["embeddings"], model.means(TEXTS))
    shown = json.loads(run_corkage("inspect", tmp_path, "--task", "embeddings", "--json").stdout)
    assert (shown["task"]["pooling"], shown["outputs"][0]["shape"]) == ("MEAN", [-1, 8])
