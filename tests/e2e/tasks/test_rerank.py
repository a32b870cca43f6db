import cohere
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corkage_client import Client
from harness.calls import EVERY_TRANSPORT, strings
from harness.searches import tries
from harness.text_models import LIMIT, TextModel, answer, assert_close, refused, rerank, sentence

MODEL, ROUTE, QUERY = "reranker", "/v1/rerank", "red wine at night"
DOCUMENTS = [sentence(length) for length in (5, 25, 0, 12, 1)]


@pytest.mark.parametrize("prefix", ["/v1", "/v2", "/v3", "/v3/v1", "/v3/v2", "/v1/v2"])
def test_the_best_documents_come_first(site, prefix):
    fields = {"query": QUERY, "documents": DOCUMENTS, "top_n": 3, "return_documents": True}
    reply = answer(site.server, f"{prefix}/rerank", model=MODEL, **fields)
    scores = site.reranker.scores(QUERY, DOCUMENTS)
    assert reply["results"] == [
        {
            "index": index,
            "relevance_score": pytest.approx(scores[index], abs=1e-5),
            "document": {"text": DOCUMENTS[index]},
        }
        for index in (-scores).argsort()[:3]
    ]
    assert reply["usage"]["total_tokens"] == 43 + 5 * 7


def test_documents_as_objects_and_none_at_all(site):
    objects = [{"text": text, "id": 7} for text in DOCUMENTS]
    assert_close(rerank(site.server, MODEL, QUERY, objects, top_n=99), site.reranker.scores(QUERY, DOCUMENTS))
    assert answer(site.server, ROUTE, model=MODEL, query=QUERY, documents=[])["results"] == []


def test_rank_fields_are_read_in_their_order(site):
    documents = [{"text": "red wine", "title": "the old ship", "id": "salt"}, {"title": "port", "text": "a b"}]
    client = cohere.Client("unused", base_url=site.url)
    fields = {"model": MODEL, "query": QUERY, "documents": documents, "return_documents": True}
    results = sorted(client.rerank(**fields, rank_fields=["title", "text"]).results, key=lambda each: each.index)
    expected = site.reranker.scores(QUERY, ["the old ship red wine", "port a b"])
    assert_close([each.relevance_score for each in results], expected)
    assert results[1].document.dict() == documents[1]


def test_two_logits_give_their_softmax(unpolled, tmp_path):
    model = TextModel(tmp_path, ranks=2)
    unpolled.serve(m={"base_path": tmp_path, "task": "rerank"})
    odds = np.exp([model.run((QUERY, document)) for document in DOCUMENTS])
    assert_close(rerank(unpolled.server, "m", QUERY, DOCUMENTS), odds[:, 1] / odds.sum(axis=1))


def test_a_long_document_scores_as_its_best_chunk(site):
    words = sentence(90, 2).split()
    chunks = site.reranker.scores(QUERY, [" ".join(words[start : start + 25]) for start in range(0, 90, 25)])
    assert chunks.argmax() > 0

    def score(**fields):
        return rerank(site.server, MODEL, QUERY, ["a", " ".join(words)], **fields)[1]

    assert_close(score(), chunks.max())
    assert_close(score(max_chunks_per_doc=1), chunks[0])
    assert_close(score(max_tokens_per_doc=25), chunks[0])


@settings(max_examples=tries(60))
@given(st.integers(0, 40), st.lists(st.integers(0, 40), min_size=1, max_size=8))
def test_pairs_are_cut_as_the_tokenizer_s_library_cuts_them(site, query_length, lengths):
    query, documents = sentence(query_length, 1), list(map(sentence, [*lengths, query_length]))
    expected = site.reranker.scores(query, documents, limit=LIMIT)
    assert_close(rerank(site.server, MODEL, query, documents, truncate=True), expected)


@pytest.mark.parametrize(
    ("fields", "param", "complaint"),
    [
        (
            {"query": sentence(15), "documents": ["a", sentence(15)]},
            "query",
            "at most 32 tokens; Actual: 33 in the query with documents[1]",
        ),
        ({"documents": ["a", sentence(25 * 40)]}, "documents", "at most 40 documents and chunks"),
        ({"documents": "a"}, "documents", "an array of strings"),
        ({"documents": [{"title": "a"}]}, "documents", "a string as 'text' in documents[0]"),
        ({"documents": ["a", {"year": 1}], "rank_fields": ["year"]}, "documents", "'year' in documents[1]; Actual: 1"),
        ({"query": ["a"]}, "query", "string"),
        ({"top_n": 0}, "top_n", "Actual: 0"),
        ({"model": "org/embedder"}, "model", "serves embeddings"),
    ],
)
def test_mistakes(site, fields, param, complaint):
    error = refused(site.server, ROUTE, **{"model": MODEL, "query": QUERY, "documents": ["a"]} | fields)
    assert (error["param"], complaint in error["message"]) == (param, True), error


@pytest.mark.parametrize("call", EVERY_TRANSPORT)
def test_over_kserve(site, call):
    given = call(site.server, MODEL, {"query": strings(QUERY), "documents": strings(*DOCUMENTS)})
    assert_close(given["scores"], site.reranker.scores(QUERY, DOCUMENTS))


def test_the_sdk(site):
    with Client(f"grpc://{site.server.grpc_address}") as client:
        given = client.infer(MODEL, {"query": QUERY, "documents": DOCUMENTS})
    assert_close(given["scores"], site.reranker.scores(QUERY, DOCUMENTS))
