"""`accuracy`: the quickest precision that keeps a figure serves, for as long as live answers keep it too."""

import shutil

import cv2
import numpy as np
import pytest

from harness import hub, live_checks, models
from harness.calls import grpc_raw, strings
from harness.configurable_server import ConfigurableServer
from harness.live_checks import WIDTH, normalised_dense, settled, spot_checks, usual_rows
from harness.server import Server, wait_until, write_config
from harness.text_models import TextModel, embed, unit_length
from harness.traffic import Traffic

LADDER = "corkage.accuracy.ladder_host"
# The ladder does not begin until this file exists.
HELD = """
import os, time
from corkage.accuracy import trial_requests
def wait(*arguments, begin=trial_requests.trial_requests):
    while not os.path.exists({go!r}):
        time.sleep(0.02)
    return begin(*arguments)
trial_requests.trial_requests = wait
"""
WITHOUT_NNCF = "from corkage.engines.openvino import quantization\nquantization.find_spec = lambda name: None"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accurate")
    env = live_checks.environment(folder, WITHOUT_NNCF)
    site = ConfigurableServer(folder, "--file_system_poll_wait_seconds", 0, env=env)
    with site.server:
        yield site


def entry(folder, rows=200, **settings):
    np.save(folder / "rows.npy", usual_rows(rows))
    usual = {"base_path": normalised_dense(folder / "m.onnx"), "verify_inputs": [folder / "rows.npy"]}
    return usual | {"accuracy": {"cosine": 0.995}} | settings


def lowest_cosine(server, x):
    exact = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) @ models.dense_weights(0, WIDTH)
    return np.vecdot(unit_length(exact), unit_length(grpc_raw(server, "m", {"x": x})["embedding"])).min()


def tried(accuracy):
    return {each["precision"]: each for each in accuracy["tried"]}


def test_it_serves_in_fp32_then_changes_over_and_steps_back_when_only_live_values_miss(tmp_path):
    config = write_config(tmp_path / "config.json", {"m": entry(tmp_path, dynamic_batching={})})
    env = live_checks.environment(tmp_path, HELD.format(go=str(tmp_path / "go")))
    usual, spike = usual_rows(1, seed=1), usual_rows(1, seed=2)
    # Once normalised, this value lies far beyond the range of every sample.
    spike[..., 5] = 9
    with Server("--config_path", config, "--workers", 2, env=env) as server:
        with Traffic(server, "m", inputs={"x": usual}, output="embedding") as traffic:
            runtime = server.runtime("m")
            assert (runtime["precision"], runtime["accuracy"]["is_settled"]) == ("FP32", False)
            assert lowest_cosine(server, usual) > 0.999999
            (tmp_path / "go").touch()
            accuracy = settled(server, "m", "static INT8")
            assert accuracy["samples"] == 100 and 0.995 < tried(accuracy)["static INT8"]["cosine"] < 0.999999
            assert (
                "For cosine 0.995: static INT8, 3.0 times as fast as FP32, with a cosine of at least 0.99" in server.log
            )
            wait_until(lambda: server.runtime("m")["spot_checks"]["exactness"])
            traffic.next_answers(100)
            assert lowest_cosine(server, spike) < 0.99
            wait_until(lambda: lowest_cosine(server, spike) > 0.995)
            assert "on a live request" in tried(settled(server, "m", "8-bit weights"))["static INT8"]["objection"]
            traffic.next_answers(20)
        assert "with static INT8 its answers differed" in server.failure("m")
        wait_until(lambda: not server.children_running(LADDER))
    (tmp_path / "go").unlink()
    with Server("--config_path", config, env=env) as server:
        assert server.runtime("m")["accuracy"]["chosen"] == "8-bit weights"
        assert 0.995 < lowest_cosine(server, spike) < 0.999999


def test_the_copy_is_cached_and_made_again_if_it_is_damaged(tmp_path):
    flags = ["--config_path", write_config(tmp_path / "config.json", {"m": entry(tmp_path)}), "--fast_precision"]
    env, x = live_checks.environment(tmp_path), usual_rows(5, seed=1)
    with Server(*flags, env=env) as server:
        settled(server, "m", "static INT8")
        cosine = lowest_cosine(server, x)
    with Server(*flags, env=env) as server:
        assert server.runtime("m")["accuracy"]["chosen"] == "static INT8" and "FP32 (" not in server.log
        (weights,) = tmp_path.glob("cache/corkage/quantized/*/model.bin")
        weights.write_bytes(bytes(weights.stat().st_size))
        assert lowest_cosine(server, x) == cosine
    with Server(*flags, env=env) as server:
        assert lowest_cosine(server, x) > 0.995
        settled(server, "m", "static INT8")
        assert lowest_cosine(server, x) == cosine and "in FP32 (" in server.log


def test_each_rung_is_judged_on_samples_that_calibration_has_not_seen(site, tmp_path):
    rows = usual_rows(100)
    rows[1::2, :, 5] = 9
    settings = entry(tmp_path, allow_cache=False)
    (samples := tmp_path / "samples").mkdir()
    for index, row in enumerate(rows):
        np.save(samples / f"{index:03}.npy", row[None])
    (samples / ".DS_Store").write_text("not a request")
    site.serve(m=settings | {"verify_inputs": [samples]})
    static = tried(settled(site.server, "m", "8-bit weights"))["static INT8"]
    assert static["cosine"] < 0.99 and static["objection"].startswith("the output 'embedding' has a cosine")


def test_it_stays_in_fp32_and_says_why(site, tmp_path):
    for name in ("exact", "few", "other"):
        (tmp_path / name).mkdir()
    site.serve(
        exact=entry(tmp_path / "exact", accuracy={"difference": 1e-5}),
        few=entry(tmp_path / "few", rows=3),
        other=entry(tmp_path / "other", backend="onnxruntime"),
    ).raise_for_status()
    summaries = {name: settled(site.server, name, "FP32")["summary"] for name in ("exact", "few", "other")}
    assert "not 8-bit weights, since the output 'embedding' has a difference of up to" in summaries["exact"]
    assert "has 3 different requests, and needs at least 4" in summaries["few"]
    assert summaries["other"] == "FP32, since ONNX Runtime's CPU provider has no quicker precision"
    assert summaries["few"] in site.server.complaints("few")[0]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"verify_inputs": []}, "accuracy needs verify_inputs"),
        ({"accuracy": {"cosine": 0.99, "top_class": 0.9}}, "exactly one of cosine, top_class and difference"),
        ({"accuracy": {}}, "exactly one of"),
        ({"accuracy": {"cosine": 99.5}}, "less than or equal to 1"),
        ({"plugin_config": {"INFERENCE_PRECISION_HINT": "f32"}}, "leave INFERENCE_PRECISION_HINT out"),
        ({"verify_inputs": ["absent"]}, "absent: No such file"),
    ],
)
def test_what_is_refused(site, tmp_path, settings, words):
    reply = site.serve(refused=entry(tmp_path) | {"backend": "openvino"} | settings)
    assert words in reply.text + site.server.failure("refused")
    assert site.server.states("refused").get(1) != "AVAILABLE"


def test_a_task_brings_its_own_texts_and_takes_more(site, tmp_path):
    (tmp_path / "own.txt").write_text("\r\n".join(f"red wine {'a ' * count}" for count in range(10)) + "\r\n\r\n")
    vectors = {"base_path": TextModel(tmp_path / "vectors").with_modules().folder, "accuracy": {"cosine": 0.9}}
    scores = {"base_path": TextModel(tmp_path / "scores", ranks=True).folder, "accuracy": {"cosine": 0.9}}
    site.serve(plain=vectors, more=vectors | {"verify_inputs": [tmp_path / "own.txt"]}, scores=scores)
    plain, more = (settled(site.server, name) for name in ("plain", "more"))
    assert plain["samples"] > 50 and more["samples"] == plain["samples"] + 5
    assert "no large products" in tried(plain)["8-bit weights"]["objection"]
    assert 'pip install ".[quantize]"' in tried(plain)["static INT8"]["objection"]
    assert "the task rerank takes difference, and not cosine" in site.server.failure("scores")


@pytest.mark.slow
def test_a_classifier_is_quantised_through_its_preprocessing_and_keeps_its_labels(tmp_path):
    nodes = [("Conv", "x kernel", "planes"), ("GlobalAveragePool", "planes", "means"), ("Flatten", "means", "y")]
    ports, kernel = ({"x": ("FP32", [1, 3, 8, 8])}, {"y": ("FP32", [1, 3])}), np.eye(3, dtype="f")[..., None, None]
    path = models.save_onnx(tmp_path / "colour/model.onnx", nodes, *ports, {"kernel": kernel})
    path.with_name("labels.txt").write_text("red\ngreen\nblue")
    (photos := tmp_path / "photos").mkdir()
    for index in range(12):
        pixels = np.random.default_rng(index).integers(0, 100, (64, 96, 3), np.uint8)
        pixels[..., index % 3] += 150
        cv2.imwrite(photos / f"{index:02}.jpg", pixels)
    settings = {"base_path": path, "layout": "NHWC:NCHW", "scale": 255, "resize": "letterbox", "shape": "(1,12,12,3)"}
    settings |= {"accuracy": {"top_class": 1}, "verify_inputs": ["photos"]}
    quicker = "\nasync def twice(*a):\n    return await speed_ratio(*a) * (1 + a[2]._preparer._settings.fast_decode)\n"
    env = live_checks.environment(tmp_path, f"{quicker}timing.speed_ratio = twice")
    with Server("--config_path", write_config(tmp_path / "config.json", {"m": settings}), env=env) as server:
        assert "100% of rows on 6 samples" in settled(server, "m", "static INT8 with fast_decode")["summary"]
        assert server.runtime("m")["labels"] == ["red", "green", "blue"]
        images = [strings((photos / f"0{index}.jpg").read_bytes()) for index in range(3)]
        assert [grpc_raw(server, "m", {"x": image})["y"].argmax() for image in images] == [0, 1, 2]
        assert spot_checks(server, "m", same=3)["exactness"] == "the same top class in 100% of rows"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_minilm_keeps_its_cosine_in_int8_and_no_answer_depends_on_its_neighbours(tmp_path):
    (folder := tmp_path / "minilm").mkdir()
    for name in ("onnx/model.onnx", "tokenizer.json", "config.json"):
        shutil.copy(hub.download(hub.MINILM, name), folder)
    exact = {"base_path": folder, "pooling": "MEAN"}
    config = write_config(tmp_path / "config.json", {"exact": exact, "m": exact | {"accuracy": {"cosine": 0.995}}})
    sentence = "Our ferry sails at dawn unless fog lies on the sound, and tickets cost nine crowns each way."
    words = sentence.split()
    texts = [" ".join((words * 5)[length:][:length]) for length in range(1, 48)]
    with Server("--config_path", config, env=live_checks.environment(tmp_path)) as server:
        accuracy = settled(server, "m", seconds=500)
        assert accuracy["chosen"] in ("static INT8", "8-bit weights"), accuracy
        together, alone = embed(server, "m", texts), np.vstack([embed(server, "m", text) for text in texts])
        np.testing.assert_allclose(together, alone, rtol=0, atol=1e-6)
        assert 0.995 < np.vecdot(together, embed(server, "exact", texts)).min() < 0.99999
