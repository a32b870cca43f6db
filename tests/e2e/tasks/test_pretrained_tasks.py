"""Real models from the hub, converted by the real optimum-cli and compared with sentence-transformers."""

import json
import os
import subprocess

import numpy as np
import pytest

from harness import hub
from harness.server import Server, run_corkage
from harness.text_models import embed, rerank

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

SENTENCES, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin has a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "",
    "  Größe 42 \t naïve café\n東京タワー 🍷 [SEP] don't\u200b\x00",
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
        np.testing.assert_allclose(embed(server, name, TEXTS), reference[name], rtol=0, atol=1e-5)
        assert "assumed" not in server.log


def test_scores_equal_those_of_sentence_transformers(reference):
    with Server("--source_model", CROSS_ENCODER, "--weight-format", "fp32", "--model_name", "m") as server:
        scores = rerank(server, "m", QUERY, TEXTS, truncate=True)
    np.testing.assert_allclose(np.log(scores / (1 - scores)), reference[CROSS_ENCODER], rtol=0, atol=1e-4)
    assert scores.argmax() == 1


def test_an_onnx_repository_needs_no_converter(reference):
    flags = ["--source_model", hub.MINILM, "--task", "embeddings", "--pooling", "MEAN"]
    with Server(*flags, env={"PATH": ""}) as server:
        np.testing.assert_allclose(embed(server, hub.MINILM, TEXTS[:5]), reference[SENTENCES][:5], rtol=0, atol=1e-5)
        assert "normalize true (assumed), max_length 512 (assumed)" in server.log


def test_weights_are_narrowed_on_request(reference, tmp_path):
    flags = ["--source_model", SENTENCES, "--model_repository_path", tmp_path]
    pulled = run_corkage("--pull", *flags, "--weight-format", "int8")
    assert pulled.returncode == 0, pulled.stderr
    assert os.path.getsize(tmp_path / SENTENCES / "openvino_model.bin") < 30e6
    with Server(*flags) as server:
        assert (embed(server, SENTENCES, TEXTS[:5]) * reference[SENTENCES][:5]).sum(axis=1).min() > 0.99
