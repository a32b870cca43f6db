"""What the OpenAI-style routes share: real clients, tokenize, errors, keys, metrics and the OpenAPI document."""

import cohere
import jsonschema
import openai
import pytest
from langchain_openai import OpenAIEmbeddings

from harness.calls import grpc_raw, refusal, strings
from harness.server import Server
from harness.text_models import answer, assert_close, refused, sentence

EMBEDDER, TEXTS = "org/embedder", [sentence(length) for length in (3, 20, 7)]
V3 = {"api": "V3", "interface": "REST", "method": "Unary"}


@pytest.mark.parametrize("prefix", ["/v1", "/v3", "/v3/v1"])
def test_openai_s_client(site, prefix):
    with openai.OpenAI(base_url=site.url + prefix, api_key="unused", max_retries=0) as client:
        assert [model.id for model in client.models.list()] == ["adder", "chain", EMBEDDER, "reranker"]
        assert client.models.retrieve(EMBEDDER).id == EMBEDDER
        reply = client.embeddings.create(model=EMBEDDER, input=TEXTS)
        assert_close([each.embedding for each in reply.data], site.embedder.means(TEXTS))
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("nothing")
        with pytest.raises(openai.NotFoundError, match="did you mean 'org/embedder'") as missing:
            client.embeddings.create(model="embedder", input="a")
        with pytest.raises(openai.BadRequestError) as overlong:
            client.embeddings.create(model=EMBEDDER, input=sentence(99))
    assert (missing.value.code, overlong.value.code) == ("model_not_found", "context_length_exceeded")


def test_langchain(site):
    texts = [sentence(index % 20 + 1, index) for index in range(1001)]
    client = OpenAIEmbeddings(model=EMBEDDER, base_url=f"{site.url}/v1", api_key="no", check_embedding_ctx_length=False)
    assert_close(client.embed_documents(texts), site.embedder.means(texts))
    assert_close(client.embed_query(texts[5]), site.embedder.means(texts)[5])


@pytest.mark.parametrize("kind", [cohere.Client, cohere.ClientV2])
@pytest.mark.parametrize("prefix", ["", "/v3"])
def test_cohere_s_clients(site, kind, prefix):
    reply = kind(api_key="unused", base_url=site.url + prefix).rerank(model="reranker", query="a", documents=TEXTS)
    scores = site.reranker.scores("a", TEXTS)
    assert [each.index for each in reply.results] == (-scores).argsort().tolist()
    assert_close([each.relevance_score for each in reply.results], sorted(scores, reverse=True))


@pytest.mark.parametrize("model", [EMBEDDER, "reranker"])
@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"text": "a b"}, [2, 4, 5, 3]),
        ({"text": ["a b"]}, [[2, 4, 5, 3]]),
        ({"text": ["a " * 40, "zz"], "add_special_tokens": False}, [[4] * 40, [1]]),
        ({"text": "a b a", "max_length": 3}, [2, 4, 3]),
        ({"text": "a b a", "max_length": 1}, [2]),
        ({"text": "a b a", "max_length": 2, "add_special_tokens": False}, [4, 5]),
        ({"text": "a", "max_length": 5, "pad_to_max_length": True}, [2, 4, 3, 0, 0]),
        ({"text": ["a", "a b"], "pad_to_max_length": True, "padding_side": "left"}, [[0, 2, 4, 3], [2, 4, 5, 3]]),
    ],
)
def test_tokenize(site, model, fields, tokens):
    assert answer(site.server, "/v3/tokenize", model=model, **fields) == {"tokens": tokens}


def test_padding_has_a_limit(site):
    refused(site.server, "/v1/tokenize", 413, model=EMBEDDER, text="a", max_length=2**30, pad_to_max_length=True)


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "complaint"),
    [
        ("POST", "/v1/embeddings", b"{", 400, "Invalid JSON"),
        ("POST", "/v3/rerank", b"[]", 400, "a JSON object"),
        ("POST", "/v1/embeddings", rb'{"model": "org/embedder", "input": "NaN \ud800"}', 400, "not valid Unicode"),
        ("POST", "/v1/embeddings", rb'{"model": "NaN \ud800", "input": "a"}', 404, "not found"),
        ("POST", "/v1/embeddings", b'{"model": "adder", "input": "a"}', 404, "--task embeddings"),
        ("POST", "/v1/tokenize", b'{"model": "chain", "text": "a"}', 404, "takes tensors"),
        ("GET", "/v1/embeddings", b"", 405, "POST"),
        ("GET", "/v3/models/nothing", b"", 404, "'nothing'"),
        ("POST", "/v3/embedding", b"{}", 404, "/openapi.json"),
        ("POST", "/v1/chat/completions", b"{}", 400, "model is required"),
    ],
)
def test_every_error_is_an_object(site, method, path, body, status, complaint):
    reply = site.server.http.request(method, path, content=body)
    assert reply.status_code == status, reply.text
    assert complaint in reply.json()["error"]["message"]


def test_tensorflow_serving_keeps_its_routes_and_its_errors(site):
    predictions = answer(site.server, f"/v1/models/{EMBEDDER}:predict", instances=TEXTS)["predictions"]
    assert_close(predictions, site.embedder.means(TEXTS))
    assert "not found" in site.server.http.get("/v1/models/nothing").json()["error"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/embeddings", {"model": EMBEDDER, "input": [[2, 3]]}),
        ("/v3/rerank", {"model": "reranker", "query": "a", "documents": TEXTS, "return_documents": True}),
        ("/v1/tokenize", {"model": EMBEDDER, "text": TEXTS}),
        ("/v3/embeddings", {"model": "nothing", "input": "a"}),
    ],
)
def test_the_openapi_document_describes_the_bodies(site, route, body):
    document, reply = site.server.get("/openapi.json"), site.server.http.post(route, json=body)
    operation = document["paths"][route]["post"]
    described = operation["responses"]["200" if reply.is_success else "4XX"]
    for value, part in [(body, operation["requestBody"]), (reply.json(), described)]:
        validator = jsonschema.Draft202012Validator(document | part["content"]["application/json"]["schema"])
        validator.validate(value)
        assert not validator.is_valid({})


def test_calls_are_counted_as_a_model_s_and_as_ovms_counts_them(site):
    names = ["requests_success", "requests_fail", "requests_accepted", "responses", "requests_rejected"]

    def counts():
        return [site.server.metric(f"ovms_{name}", name="reranker", **V3) for name in names]

    before = counts()
    for _ in range(2):
        answer(site.server, "/v3/rerank", model="reranker", query="a", documents=TEXTS)
    refused(site.server, "/v3/rerank", model="reranker", query="a")
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [2, 1, 2, 2, 1]
    assert site.server.metric("corkage_bytes_in_flight") == 0


@pytest.mark.parametrize("variable", ["CORKAGE_API_KEY", "API_KEY"])
def test_the_key(site, variable):
    flags = ["--model_name", "m", "--model_path", site.embedder.folder, "--task", "embeddings"]
    with Server(*flags, env={variable: "secret"}) as server:
        url = f"http://{server.rest_address}/v3"
        assert openai.OpenAI(base_url=url, api_key="secret").embeddings.create(model="m", input="a").data
        with pytest.raises(openai.AuthenticationError) as wrong:
            openai.OpenAI(base_url=url, api_key="guess").embeddings.create(model="m", input="a")
        assert wrong.value.code == "invalid_api_key"
        # OVMS's variable leaves the list of models open, but no other way to the task.
        assert server.http.get("/v3/models").status_code == (200 if variable == "API_KEY" else 401)
        assert "API" in refusal(grpc_raw, server, "m", {"text": strings("a")}).text
