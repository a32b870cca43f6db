"""Classes, entities and objects from tiny models: each way to ask, and what is refused."""

import base64
import hashlib
import io
import json

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import InferenceClient
from PIL import Image

from corkage_client import Client
from harness import live_checks
from harness.bursts import burst, post_json
from harness.labelling_models import (
    COLOURS,
    MOODS,
    TAGS,
    colour_model,
    described,
    mood_model,
    patch_model,
    picture,
    softmax,
    tag_model,
)
from harness.server import Server, run_corkage, wait_until, write_config
from harness.text_models import TOKENIZER, TextModel, assert_close, embed, sentence

TEXTS = [sentence(length) for length in (2, 20, 5, 11)]
RED = softmax(np.float32([1, -1, -1]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("labelling")


@pytest.fixture(scope="module")
def moods(folder):
    mood_model(folder / "moods/2", seed=1)
    return mood_model(folder / "moods/1")


@pytest.fixture(scope="module")
def tags(folder):
    return tag_model(folder / "tags")


@pytest.fixture(scope="module")
def server(folder, moods, tags):
    mood_model(folder / "several", problem_type="multi_label_classification")
    colour_model(folder / "colours")
    patch_model(folder / "patches")
    entries = {
        name: {"base_path": name, "backend": "openvino"} for name in ("moods", "several", "tags", "colours", "patches")
    }
    entries["moods"]["routing"] = {"shadow": 2}
    config = write_config(folder / "config.json", entries)
    with Server("--config_path", config, env=live_checks.environment(folder)) as running:
        assert [running.failure(name) for name in entries] == [""] * len(entries)
        yield running


def ask(server, model, query="", status=200, **request):
    reply = server.http.post(f"/v2/models/{model}/infer{query}", **request)
    assert reply.status_code == status, reply.text
    return reply.json()


def hub_client(server, model):
    return InferenceClient(f"http://{server.rest_address}/v2/models/{model}/infer", token="unused")


def ranked(names, scores):
    return [
        {"label": names[each], "score": pytest.approx(scores[each], abs=1e-5)}
        for each in np.argsort(-scores, kind="stable")
    ]


def test_a_text_s_classes_in_every_form(server, moods):
    expected = [ranked(MOODS, softmax(moods.run(text))) for text in TEXTS]
    assert ask(server, "moods", json={"inputs": TEXTS}) == expected
    assert ask(server, "moods", content=TEXTS[0], headers={"content-type": "text/plain"}) == expected[:1]
    assert ask(server, "moods", "?top_k=1", json={"inputs": TEXTS[0]}) == [expected[0][:1]]
    assert ask(server, "moods", json={"text": TEXTS})["outputs"]["classes"] == expected
    assert ask(server, "moods", json={"inputs": []}) == []
    assert [dict(each) for each in hub_client(server, "moods").text_classification(TEXTS[1], top_k=2)] == expected[1][
        :2
    ]
    replies = burst(server, [post_json("/v2/models/moods/infer", {"inputs": text}) for text in TEXTS * 3])
    assert [json.loads(body)[0] for _, body in replies] == expected * 3
    with Client(f"grpc://{server.grpc_address}") as client:
        answer = client.infer("moods", TEXTS, parameters={"top_k": 2})
        assert list(map(json.loads, answer["classes"])) == [each[:2] for each in expected]
        table = client.infer_table("moods", pd.DataFrame({"id": range(4), "text": TEXTS}), top_k=1)
        assert table["class_1"].tolist() == [each[0]["label"] for each in expected]


def test_the_config_says_how_logits_become_scores(server, moods):
    logits = moods.run(TEXTS[0])
    assert ask(server, "several", json={"inputs": TEXTS[0]}) == [ranked(MOODS, 1 / (1 + np.exp(-logits)))]
    assert ask(server, "several", json={"inputs": TEXTS[0], "parameters": {"function_to_apply": "none"}}) == [
        ranked(MOODS, logits)
    ]


def test_each_token_of_each_caller_gets_its_own_label_and_place(server, tags):
    texts = [f" {text}  🍷 a" for text in TEXTS]
    options = {"aggregation_strategy": "none", "ignore_labels": []}
    replies = burst(
        server, [post_json("/v2/models/tags/infer", {"inputs": text, "parameters": options}) for text in texts]
    )
    answers = [json.loads(body) for _, body in replies]
    for text, tokens in zip(
        texts * 2, answers + ask(server, "tags", json={"inputs": texts, "parameters": options}), strict=True
    ):
        scores = softmax(tags.run(text))[1:-1]
        assert (
            [each["word"] for each in tokens] == [text[each["start"] : each["end"]] for each in tokens] == text.split()
        )
        assert [each["entity"] for each in tokens] == [TAGS[each] for each in scores.argmax(1)]
        assert_close([each["score"] for each in tokens], scores.max(1))
    groups = hub_client(server, "tags").token_classification(texts[1])
    assert {each.entity_group for each in groups} <= {"X", "Y", "Z", "W"} and groups
    assert ask(server, "tags", json={"inputs": ""}) == []


def test_an_unknown_word_ends_where_its_own_tokenizer_ends_it(server):
    parameters = {"aggregation_strategy": "none", "ignore_labels": []}
    found = ask(server, "tags", json={"inputs": "a ?! foo_bar b", "parameters": parameters})
    assert [each["word"] for each in found] == ["a", "?!", "foo_bar", "b"]
    assert "131072 characters" in ask(server, "tags", status=413, json={"inputs": ("z" * 70_000 + " ") * 3})["error"]


def test_a_request_s_own_images_do_not_fill_the_queue(unpolled, tmp_path):
    described(colour_model(tmp_path), "ViTForImageClassification", COLOURS, model_type="vit", problem_type="regression")
    unpolled.serve(m={"base_path": tmp_path, "max_queue_size": 1})
    found = ask(unpolled.server, "m", json={"inputs": [base64.b64encode(picture("red")).decode()] * 3})
    assert [classes[0]["score"] for classes in found] == pytest.approx([RED[0]] * 3)


def test_a_long_text_is_cut_only_on_request(server, tags):
    text = sentence(200)
    for model in ("tags", "moods"):
        assert "at most 32 tokens" in ask(server, model, status=400, json={"inputs": text})["error"]
    options = {"truncation": True, "aggregation_strategy": "none", "ignore_labels": []}
    assert [each["word"] for each in ask(server, "tags", json={"inputs": text, "parameters": options})] == text.split()[
        :30
    ]


def test_an_image_s_classes_in_every_form(server, tmp_path):
    expected, red, client = ranked(COLOURS, RED), picture("red"), hub_client(server, "colours")
    (tmp_path / "red.png").write_bytes(red)
    for image, options in [(red, {}), (tmp_path / "red.png", {}), (red, {"top_k": 2})]:
        assert list(map(dict, client.image_classification(image, **options))) == expected[: options.get("top_k")]
    assert ask(server, "colours", "?top_k=1", files={"file": red}) == expected[:1]
    several = ask(
        server,
        "colours",
        files=[("image", picture(name, (9 + size, 30), "BMP")) for size, name in enumerate(["blue", "red"] * 3)],
    )
    assert [each[0]["label"] for each in several] == ["blue", "red"] * 3
    assert ask(server, "colours", json={"inputs": [f"data:image/png;base64,{base64.b64encode(red).decode()}"]}) == [
        expected
    ]
    result = run_corkage("infer", f"http://{server.rest_address}", "colours", tmp_path, "--top", 1)
    assert pd.read_csv(io.StringIO(result.stdout))["class_1"].tolist() == ["red"], result.stderr


def test_a_box_is_in_the_pixels_of_the_upright_image(server):
    (exif := Image.Exif())[274] = 6
    (found,) = ask(server, "patches", files={"image": picture("blue", (400, 200), "JPEG", exif=exif)})
    assert (found["label"], found["box"]) == ("blue", {"xmin": 50, "ymin": 100, "xmax": 150, "ymax": 300})
    assert hub_client(server, "patches").object_detection(picture("blue"), threshold=1.0) == []


@pytest.mark.parametrize(
    ("model", "body", "complaint"),
    [
        ("moods", {"inputs": {"text": "a", "text_pair": "b"}}, "Expected: a text, or a list of them"),
        ("moods", {"inputs": [{"text": "a"}]}, "Expected: a text, or a list of them"),
        ("moods", {"inputs": "a", "parameters": {"top_k": 0}}, "Invalid parameter top_k"),
        ("moods", {"inputs": "a", "top_k": 1}, "the keys ['inputs', 'top_k']"),
        ("tags", {"inputs": "a", "parameters": {"stride": 9}}, "Actual: 'stride'"),
        ("tags", {"inputs": "a", "parameters": {"aggregation_strategy": "best"}}, "'first', 'average' or 'max'"),
        ("colours", {"inputs": "http://127.0.0.1:1/cat.jpg"}, "fetches no URL"),
        ("colours", {"inputs": "abcd"}, "is not a JPEG"),
        ("colours", {"inputs": base64.b64encode(picture("red", (300, 300))[:-200]).decode()}, "damaged or cut-off PNG"),
        ("patches", {"inputs": base64.b64encode(picture("red", (3000, 1))).decode()}, "Image too narrow"),
    ],
)
def test_mistakes_in_a_request(server, model, body, complaint):
    reply = server.http.post(f"/v2/models/{model}/infer", json=body)
    assert (reply.is_client_error, complaint in reply.json()["error"]) == (True, True), reply.text


def test_live_answers_are_checked_and_shadowed(server):
    images = {"inputs": [base64.b64encode(picture("red", (9 + each, 9))).decode() for each in range(11)]}
    for model, body in {
        "moods": {"inputs": TEXTS * 3},
        "tags": {"inputs": TEXTS * 3},
        "colours": images,
        "patches": images,
    }.items():
        ask(server, model, json=body)
        tally = live_checks.spot_checks(server, model, checked=1)
        assert (tally["different"], tally["skipped"]) == (0, 0)
    wait_until(lambda: server.runtime("moods")["shadow"]["different"])


def test_a_wrong_task_or_files_that_cannot_be_followed_are_refused(unpolled, tmp_path, moods):
    described(mood_model(tmp_path / "short").folder, "BertForSequenceClassification", MOODS[:2])
    described(patch_model(tmp_path / "yolos"), "YolosForObjectDetection", COLOURS, model_type="yolos")
    cases = {
        "rerank": ({"base_path": moods.folder, "task": "rerank"}, "which is for text_classification"),
        "tokens": ({"base_path": moods.folder, "task": "token_classification"}, "which is for text_classification"),
        "vectors": ({"base_path": colour_model(tmp_path / "vit"), "task": "embeddings"}, "for image_classification"),
        "headless": (
            {"base_path": TextModel(tmp_path / "base").folder, "task": "token_classification"},
            "needs logits",
        ),
        "short": ({"base_path": tmp_path / "short"}, "has 2 classes, and the model 3"),
        "yolos": ({"base_path": tmp_path / "yolos"}, "knows only those of"),
        "processor": (
            {"base_path": colour_model(tmp_path / "odd", image_processor_type="LevitImageProcessor")},
            "Levit",
        ),
        "rounded": (
            {"base_path": tag_model(tmp_path / "tags").folder, "accuracy": {"top_class": 0.9}},
            "does not apply",
        ),
    }
    unpolled.serve(**{name: entry for name, (entry, _) in cases.items()})
    failures = {name: unpolled.server.failure(name) for name in cases}
    assert {name: failures[name] for name, (_, complaint) in cases.items() if complaint not in failures[name]} == {}


def test_a_conversion_that_differs_from_its_framework_does_not_serve(unpolled, tmp_path):
    def with_answers(name, error=0, is_for_this_model=True):
        model = TextModel(tmp_path / name, file="openvino_model.xml").with_modules()
        ids = np.int64([TOKENIZER.encode(TEXTS[0], padding=None).ids])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
        kept = {f"0/in/{port}": each for port, each in inputs.items()} | {
            "0/out/last_hidden_state": model.run(TEXTS[0])[None] + error
        }
        files = [(model.folder / f"openvino_model.{each}").read_bytes() * is_for_this_model for each in ("xml", "bin")]
        np.savez(
            model.folder / "source_answers.npz",
            framework="its framework",
            sha256=[hashlib.sha256(each).hexdigest() for each in files],
            **kept,
        )
        return {"base_path": model.folder}

    unpolled.serve(
        right=with_answers("right"), wrong=with_answers("wrong", 0.01), replaced=with_answers("replaced", 0.01, False)
    )
    server = unpolled.server
    assert [server.runtime(name)["verification"]["status"] for name in ("right", "replaced")] == ["agrees", "unchecked"]
    assert_close(embed(server, "right", TEXTS), embed(server, "replaced", TEXTS))
    assert "OpenVINO and its framework disagree" in server.failure("wrong")
