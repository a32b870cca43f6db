"""Real models from the hub, converted by the real optimum-cli and compared with sentence-transformers."""

import json
import os
import subprocess

import numpy as np
import pytest

from harness import hub
from harness.server import Server, run_corkage, write_config
from harness.text_models import embed, rerank

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SENTENCES, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "",
    "  Größe 42 \t naïve café\n東京タワー 🍷 [ SEP ] don't\u200b\x00",
    "Wine is kept in a cold cellar. " * 25,
    "The old ship left port at night with wine and salt for a small town. " * 60,
]
REFERENCE = """
import json, sys
import sentence_transformers as st
models, query, texts = json.load(sys.stdin)
answers = {}
for name in models:
    if name.startswith("cross-encoder/"):
        answers[name] = st.CrossEncoder(name).predict([(query, text) for text in texts], activation_fn=lambda x: x)
    else:
        answers[name] = st.SentenceTransformer(name).encode(texts)
print(json.dumps({name: values.tolist() for name, values in answers.items()}))
"""
SAVING = """
import json, sys
import sentence_transformers as st, torch
folder, sentences, cross_encoder, given = sys.argv[1:]
query, *texts = json.loads(given)
template = {"chat_template": "query: {{ messages[-1].content }}"}
models = {name: st.SentenceTransformer(sentences) for name in ("plain", "bare")}
models["bare"][0].processing_kwargs = {"text": {"add_special_tokens": False}}
models["shortened"] = st.SentenceTransformer(sentences, truncate_dim=128)
models["templated"] = st.SentenceTransformer(
    modules=[st.base.modules.Transformer(sentences, processor_kwargs=template), *list(models["plain"])[1:]]
)
answers = {name: model.encode(texts).tolist() for name, model in models.items()}
prompts = {"prompts": {"q": "Answer this: "}, "default_prompt_name": "q"}
models["prompted"] = st.CrossEncoder(cross_encoder, activation_fn=torch.nn.Sigmoid(), **prompts)
answers["prompted"] = models["prompted"].predict([(query, text) for text in texts]).tolist()
for name, model in models.items():
    model.save(f"{folder}/{name}", create_model_card=False)
print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def reference():
    python = hub.converters_python()
    if not list(python.parents[1].glob("lib/*/site-packages/sentence_transformers")):
        pytest.skip("needs optimum-cli on the PATH, with sentence-transformers in its environment")
    asked = json.dumps([[SENTENCES, E5, CROSS_ENCODER], QUERY, TEXTS])
    result = subprocess.run([python, "-c", REFERENCE], input=asked, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", [SENTENCES, E5])
def test_embeddings_equal_those_of_sentence_transformers(reference, name):
    with Server("--source_model", name, "--truncate") as server:
        assert server.runtime(name)["verification"]["reference"].startswith("transformers")
        np.testing.assert_allclose(embed(server, name, TEXTS), reference[name], rtol=0, atol=1e-5)


def test_scores_equal_those_of_sentence_transformers(reference):
    with Server("--source_model", CROSS_ENCODER, "--weight-format", "fp32", "--model_name", "m") as server:
        assert server.runtime("m")["verification"]["reference"].startswith("transformers")
        scores = rerank(server, "m", QUERY, TEXTS, truncate=True)
    np.testing.assert_allclose(np.log(scores / (1 - scores)), reference[CROSS_ENCODER], rtol=0, atol=1e-4)
    assert scores.argmax() == 1


@pytest.mark.parametrize("source", [("--source_model", hub.MINILM), ("--model_path", f"hf://{hub.MINILM}")])
def test_an_onnx_repository_needs_no_converter_and_pools_as_its_base_model(reference, source):
    with Server(*source, "--model_name", "m", "--truncate", env={"PATH": ""}) as server:
        np.testing.assert_allclose(embed(server, "m", TEXTS), reference[SENTENCES], rtol=0, atol=1e-5)
        # Its tokenizer splits words at brackets, so as plain text these two are the same.
        np.testing.assert_allclose(*embed(server, "m", ["red [SEP] wine", "red [ SEP ] wine"]), rtol=0, atol=1e-6)


def test_folders_that_sentence_transformers_saves_are_answered_alike_or_refused(reference, tmp_path):
    saved = subprocess.run(
        [hub.converters_python(), "-c", SAVING, tmp_path, SENTENCES, CROSS_ENCODER, json.dumps([QUERY, *TEXTS[:3]])],
        capture_output=True,
        text=True,
    )
    assert saved.returncode == 0, saved.stderr
    expected = json.loads(saved.stdout.splitlines()[-1])
    assert (
        run_corkage("--pull", "--source_model", CROSS_ENCODER, "--model_repository_path", tmp_path / "ir").returncode
        == 0
    )
    for name in expected:
        is_ranker = name == "prompted"
        weights = (
            (tmp_path / "ir" / CROSS_ENCODER).glob("openvino_model.*")
            if is_ranker
            else [hub.download(hub.MINILM, "onnx/model.onnx")]
        )
        for file in weights:
            (tmp_path / name / file.name).symlink_to(file)
    config = write_config(tmp_path / "config.json", {name: {"base_path": tmp_path / name} for name in expected})
    with Server("--config_path", config) as server:
        for name in ("plain", "shortened"):
            np.testing.assert_allclose(embed(server, name, TEXTS[:3]), expected[name], rtol=0, atol=1e-5)
        np.testing.assert_allclose(rerank(server, "prompted", QUERY, TEXTS[:3]), expected["prompted"], rtol=1e-3)
        assert "chat template" in server.failure("templated")
        assert "processing_kwargs" in server.failure("bare")


def test_weights_are_narrowed_on_request(reference, tmp_path):
    flags = ["--source_model", SENTENCES, "--model_repository_path", tmp_path]
    pulled = run_corkage("--pull", *flags, "--weight-format", "int8")
    assert pulled.returncode == 0, pulled.stderr
    assert os.path.getsize(tmp_path / SENTENCES / "openvino_model.bin") < 30e6
    with Server(*flags) as server:
        assert (embed(server, SENTENCES, TEXTS[:5]) * reference[SENTENCES][:5]).sum(axis=1).min() > 0.99
