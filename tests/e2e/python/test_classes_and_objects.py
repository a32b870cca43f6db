"""A handler's class names, and JSON objects as its answers."""

import json

import pytest

from corkage_client import Client
from harness.bursts import burst, post_json
from harness.handlers import handler
from harness.pipelines import node, pipeline
from harness.server import wait_until

DECLARED = """
declared_inputs = {"text": ("BYTES", [-1])}
declared_outputs = {"words": ("JSON", [-1]), "scores": ("FP32", [-1, 2])}
declared_classes = {"scores": ["short", "long"]}
"""
EXECUTE = """
texts = inputs[0].texts()
words = [[{"word": word, "length": np.int64(len(word))} for word in text.split()] for text in texts]
return {"words": words, "scores": [[5, len(text)] for text in texts]}
"""


def words_of(text):
    return [{"word": word, "length": len(word)} for word in text.split()]


def test_objects_stay_objects_and_classes_have_names(unpolled, tmp_path):
    server, file = unpolled.server, handler(tmp_path / "words.py", EXECUTE, DECLARED)
    chain = pipeline(
        "chain", node("only", "m", "words", text="request.text"), options={"inputs": ["text"]}, words="only.words"
    )
    unpolled.serve({"pipeline_config_list": [chain]}, m={"base_path": file, "dynamic_batching": {"max_batch_size": 9}})
    assert server.failure("m") + server.failure("chain") == ""
    texts = ["", 'a "dry" rosé', "100% \0 red"]
    for name in ("m", "chain"):
        replies = burst(server, [post_json(f"/v2/models/{name}/infer", {"text": [text]}) for text in texts])
        assert [json.loads(body)["outputs"]["words"] for _, body in replies] == [[words_of(text)] for text in texts]
    rows = server.http.post("/v2/models/m/infer", json=[{"text": "a red"}]).json()["rows"]
    assert rows == [{"words": words_of("a red"), "scores_short": 5, "scores_long": 5}]
    with Client(f"grpc://{server.grpc_address}") as client:
        assert list(map(json.loads, client.infer("m", texts)["words"])) == list(map(words_of, texts))
        assert [best.label for (best,) in client.classify("m", texts, top_k=1)] == ["short", "long", "long"]
        assert client.model_metadata("m").outputs["words"].holds == "json"


@pytest.mark.parametrize(
    ("members", "result", "complaint"),
    [
        ('declared_outputs = {"y": ("JSON", [-1])}', '{"y": [{"a": float("nan")}]}', "cannot be sent as JSON"),
        ('declared_outputs = {"y": ("JSON", [-1])}', '{"y": {"a": 1}}', "a list with a value for each row"),
        ('declared_outputs = {"y": ("JSON", [-1])}', '[Tensor.from_elements("y", ["{"])]', "in a dict of outputs"),
        ("", '{"y": [{"a": 1}]}', 'declare it as ("JSON", [-1])'),
        ('declared_classes = ["a"]', "{}", "declared_classes must look like"),
        ('declared_outputs = {"y": ("FP32", [-1, 3])}\ndeclared_classes = {"y": ["a", "b"]}', "{}", "has 2 names"),
    ],
)
def test_mistakes(unpolled, tmp_path, members, result, complaint):
    unpolled.serve(m={"base_path": handler(tmp_path / "wrong.py", f"return {result}", members)})
    reply = unpolled.server.http.post("/v2/models/m/infer", json={"x": [1]})
    assert complaint in (unpolled.server.failure("m") or reply.json()["error"])


def test_a_shadow_s_objects_are_compared_by_their_numbers(unpolled, tmp_path):
    for version, score in {1: 0.5, 2: 0.500001}.items():
        result = f'return {{"y": [{{"label": "a" * len(inputs) ** {version}, "score": {score}}}]}}'
        handler(tmp_path / f"{version}/model.py", result, 'declared_outputs = {"y": ("JSON", [-1])}')
    unpolled.serve(shadowed={"base_path": tmp_path, "routing": {"shadow": 2}})
    for count, inputs in enumerate([{"x": [1]}, {"x": [1], "z": [1]}], 1):
        unpolled.server.http.post("/v2/models/shadowed/infer", json=inputs).raise_for_status()
        wait_until(lambda count=count: unpolled.server.runtime("shadowed")["shadow"]["compared"] == count)
        assert unpolled.server.runtime("shadowed")["shadow"]["different"] == count - 1
