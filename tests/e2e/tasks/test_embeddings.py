import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corkage_client import Client
from harness.calls import EVERY_TRANSPORT, grpc_raw, refusal, strings
from harness.text_models import TOKENIZER, answer, assert_close, embed, refused, sentence, unit_length

MODEL, ROUTE = "org/embedder", "/v1/embeddings"
TEXTS = [sentence(length) for length in (3, 22, 1, 9, 0, 9)]


def ids_of(text):
    return TOKENIZER.encode(text, padding=None, truncation=None).ids


@pytest.mark.parametrize("route", ["/v1/embeddings", "/v3/embeddings", "/v3/v1/embeddings", "/v3/embeddings/"])
def test_the_reply(site, route):
    reply = answer(site.server, route, model=MODEL, input=TEXTS, user="someone", dimensions=None, encoding_format=None)
    assert_close([each.pop("embedding") for each in reply["data"]], site.embedder.means(TEXTS))
    assert reply == {
        "object": "list",
        "model": MODEL,
        "data": [{"object": "embedding", "index": index} for index in range(6)],
        "usage": {"prompt_tokens": 44 + 12, "total_tokens": 44 + 12},
    }


def test_base64_holds_the_same_bits(site):
    data = answer(site.server, ROUTE, model=MODEL, input=TEXTS, encoding_format="base64")["data"]
    decoded = [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]
    assert np.array_equal(decoded, embed(site.server, MODEL, TEXTS))


def test_each_form_of_input(site):
    expected = site.embedder.means(TEXTS)
    assert_close(embed(site.server, MODEL, TEXTS[0]), expected[:1])
    assert_close(embed(site.server, MODEL, ids_of(TEXTS[0])), expected[:1])
    assert_close(embed(site.server, MODEL, list(map(ids_of, TEXTS))), expected)


@pytest.mark.parametrize("ids", [[4, 5], [2, 4], [4, 3], [2]])
def test_ids_without_the_model_s_special_tokens_may_be_from_any_vocabulary(site, ids):
    message = refused(site.server, ROUTE, model=MODEL, input=[[2, 3], ids])["message"]
    assert "[2] at the start and [3] at the end of input[1]" in message
    assert "check_embedding_ctx_length=False" in message


def test_fewer_dimensions_are_normalised_again(site):
    assert_close(embed(site.server, MODEL, TEXTS, dimensions=3), unit_length(site.embedder.means(TEXTS)[:, :3]))


def test_a_prompt_by_name(site):
    assert_close(embed(site.server, MODEL, "red wine", prompt_name="query"), site.embedder.means(["query : red wine"]))


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(0, 22), min_size=1, max_size=40), min_size=1, max_size=6))
def test_no_caller_gets_another_text_s_vector(site, requests):
    texts = [[sentence(length, seed) for length in lengths] for seed, lengths in enumerate(requests)]
    with ThreadPoolExecutor(len(texts)) as threads:
        for own, vectors in zip(texts, threads.map(lambda each: embed(site.server, MODEL, each), texts), strict=True):
            assert_close(vectors, site.embedder.means(own))


def test_a_thousand_texts_run_in_small_batches(site):
    texts = [sentence(index % 23, index) for index in range(1000)]
    runs = site.server.metric("corkage_batch_size_count", name=MODEL)
    assert_close(embed(site.server, MODEL, texts), site.embedder.means(texts))
    # They have 13,000 tokens, and a batch takes 288.
    assert 45 <= site.server.metric("corkage_batch_size_count", name=MODEL) - runs <= 60


@pytest.mark.parametrize("as_ids", [False, True])
def test_an_overlong_text_is_named_or_cut_on_request(site, as_ids):
    texts = [sentence(22), sentence(23)]
    inputs = list(map(ids_of, texts)) if as_ids else texts
    error = refused(site.server, ROUTE, model=MODEL, input=inputs)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert "at most 24 tokens; Actual: 25 in input[1]" in error["message"]
    assert_close(embed(site.server, MODEL, inputs, truncate=True), site.embedder.means(texts, limit=24))


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        ({"input": None}, "input", "input is required"),
        ({"model": None}, "model", "model is required"),
        ({"model": 7}, "model", "string; Actual: 7"),
        *(({"input": bad}, "input", "one or more strings") for bad in ([], 7, ["a", 1], [1.0], [True], [[1], "a"], {})),
        ({"input": [[2, 3], []]}, "input", "input[1] has no tokens"),
        ({"input": [[2, 3], [2, 9906, 3]]}, "input", "9906 in input[1]. Send text"),
        ({"input": [-1]}, "input", "ids from 0 to 25"),
        ({"input": [2**63]}, "input", "ids from 0 to 25"),
        ({"encoding_format": "int8"}, "encoding_format", "'float' or 'base64'; Actual: 'int8'"),
        ({"dimensions": 9}, "dimensions", "1 to 8"),
        *(({"dimensions": bad}, "dimensions", f"Actual: {bad!r}") for bad in (0, "3", True)),
        ({"prompt_name": "passage"}, "prompt_name", "query, document; Actual: 'passage'"),
        ({"prompt_name": "query", "input": [2, 3]}, "prompt_name", "not token ids"),
        ({"model": "reranker"}, "model", "'reranker' serves rerank"),
    ],
)
def test_mistakes(site, fields, param, complaint):
    error = refused(site.server, ROUTE, **{"model": MODEL, "input": "a"} | fields)
    assert (error["type"], error["param"]) == ("invalid_request_error", param)
    assert complaint in error["message"]


@pytest.mark.parametrize(("texts", "complaint"), [(["a"] * 16385, "at most 16384"), (["a " * 2**21 + "b"], "input[0]")])
def test_limits(site, texts, complaint):
    assert complaint in refused(site.server, ROUTE, 413, model=MODEL, input=texts, truncate=True)["message"]


@pytest.mark.parametrize("call", EVERY_TRANSPORT)
def test_over_kserve(site, call):
    assert_close(call(site.server, MODEL, {"text": strings(*TEXTS)})["embeddings"], site.embedder.means(TEXTS))


def test_kserve_s_parameters_and_mistakes(site):
    options = {"dimensions": 2, "prompt_name": "query", "truncate": True}
    given = grpc_raw(site.server, MODEL, {"text": strings(sentence(30))}, parameters=options)["embeddings"]
    assert_close(given, unit_length(site.embedder.means([f"query : {sentence(30)}"], limit=24)[:, :2]))
    assert grpc_raw(site.server, MODEL, {"text": strings()})["embeddings"].shape == (0, 8)
    for inputs, parameters, complaint in [
        ({"text": strings("a", b"\xff")}, {}, "element 1 is not UTF-8"),
        ({"text": strings("a", sentence(30))}, {}, "32 in text[1]"),
        ({"text": np.int64([2, 3])}, {}, "Expected: BYTES"),
        ({"text": strings("a")}, {"dimensions": "2"}, "a whole number"),
        ({"text": strings("a")}, {"dimensions": -1}, "1 to 8"),
    ]:
        error = refusal(grpc_raw, site.server, MODEL, inputs, parameters=parameters)
        assert (error.status, complaint in error.text) == (400, True), error


def test_the_sdk_and_a_pipeline(site):
    with Client(site.url) as client:
        assert_close(client.infer(MODEL, TEXTS)["embeddings"], site.embedder.means(TEXTS))
        assert_close(client.infer("chain", TEXTS)["y"], site.embedder.means(TEXTS) + 1)
