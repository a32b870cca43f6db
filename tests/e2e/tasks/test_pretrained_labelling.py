"""Everyday models from the hub, served by their names, against the pipelines of transformers."""

import json
import subprocess
from dataclasses import asdict
from pathlib import Path

import psutil
import pytest
import sklearn.datasets
from huggingface_hub import InferenceClient
from PIL import Image

from harness import hub
from harness.server import ROOT, Server, run_corkage, wait_until, write_config

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
MODELS = {
    "sentiment": (hub.SENTIMENT, "text-classification"),
    "entities": (hub.NER, "token-classification"),
    "vit": (hub.VIT, "image-classification"),
    "resnet": (hub.RESNET, "image-classification"),
    "timm": ("timm/resnet18.a1_in1k", "image-classification"),
    "detr": (hub.DETR, "object-detection"),
}
TEXTS = [
    "It was not bad at all, though the last hour dragged.",
    "Marie Skłodowska-Curie left Warsaw for the Sorbonne in 1891.",
    "  Zoë\N{RIGHT SINGLE QUOTATION MARK}s café in São Paulo 🍷 "
    "sells Château Margaux to O'Neill & Co.\nSo does 東京's Isetan.",
    "Neither good nor bad.",
    "",
    " ".join((ROOT / "README.md").read_text().split()[:150]),
]


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """They come with scikit-learn and scikit-image. One is turned by its EXIF data, and one is grey."""
    if not (found := list(hub.converters_python().parents[1].glob("lib/*/site-packages/skimage/data"))):
        pytest.skip("needs scikit-image's photographs beside optimum-cli")
    turned, exif = tmp_path_factory.mktemp("photographs") / "turned.jpg", Image.Exif()
    exif[274] = 6
    Image.open(found[0] / "chelsea.png").rotate(90, expand=True).save(turned, exif=exif)
    own = Path(sklearn.datasets.__file__).with_name("images") / "china.jpg"
    return [own, found[0] / "coffee.png", turned, found[0] / "camera.png"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("labelling")


@pytest.fixture(scope="module")
def server(folder, photographs):
    config = write_config(
        folder / "config.json", {name: {"source_model": model} for name, (model, _) in MODELS.items()}
    )
    with Server("--config_path", config, "--model_repository_path", folder, wait=False) as running:
        wait_until(lambda: running.http.get("/v2/health/ready").is_success, "the conversions", 700)
        assert [running.failure(name) for name in MODELS] == [""] * len(MODELS)
        yield running


@pytest.fixture(scope="module")
def calls(photographs):
    """Each model's inputs and options, with the pipeline's answer."""
    strategies = [{"aggregation_strategy": each} for each in ("none", "simple", "first", "average", "max")]
    strategies += [{"aggregation_strategy": "simple", "ignore_labels": []}]
    listed = [("sentiment", text, {"top_k": 2}) for text in TEXTS]
    listed += [("entities", text, options) for text in TEXTS for options in strategies]
    listed += [(name, str(file), {}) for name in ("vit", "resnet", "timm") for file in photographs]
    listed += [("detr", str(file), {}) for file in photographs[1:]]
    command = [hub.converters_python(), "-P", ROOT / "tests/harness/pipeline_answers.py"]
    asked = json.dumps([[*MODELS[name], *rest] for name, *rest in listed])
    printed = subprocess.run(command, input=asked, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [(*call, answer) for call, answer in zip(listed, json.loads(printed), strict=True)]


@pytest.mark.parametrize("name", MODELS)
def test_the_hub_s_client_gets_the_pipeline_s_answers(server, calls, name):
    client = InferenceClient(f"http://{server.rest_address}/v2/models/{name}/infer", token="unused")
    method, gaps = getattr(client, MODELS[name][1].replace("-", "_")), []
    for given, options, expected in (call[1:] for call in calls if call[0] == name):
        actual = method(given, **options)
        assert len(actual) == len(expected), (given, options)
        for own, wanted in zip(actual, expected, strict=True):
            assert {key: own[key] for key in wanted if key not in ("score", "box")} | {"score": wanted["score"]} == {
                key: each for key, each in wanted.items() if key != "box"
            }
            assert "box" not in wanted or asdict(own.box) == pytest.approx(wanted["box"], abs=1)
            gaps.append(abs(own.score - wanted["score"]))
    print(f"{len(gaps)} scores of {name} differ by up to {max(gaps):.2g}")
    assert (len(gaps) > 5, max(gaps) < 1e-3) == (True, True)


@pytest.mark.parametrize("name", MODELS)
def test_each_has_been_compared_with_transformers_and_runs_without_it(server, name):
    verification = server.runtime(name)["verification"]
    assert (verification["status"], verification["reference"].split()[0]) == ("agrees", "transformers")
    assert not [each for each in psutil.Process(server.process.pid).memory_maps() if "torch" in each.path]


def test_a_classifier_is_no_reranker(tmp_path):
    hub.download(hub.SENTIMENT, "config.json")
    result = run_corkage("--pull", "--source_model", hub.SENTIMENT, "--task", "rerank", "--cache_dir", tmp_path)
    assert (result.returncode, "which is for text_classification" in result.stderr) == (1, True), result.stderr
    assert "model.safetensors" not in result.stderr
