"""Users' text stays text, and tokenising much of it harms nobody else."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from langchain_openai import OpenAIEmbeddings
from openai import BadRequestError

from harness.generative import bystanders, language, serving, tiny
from harness.server import wait_until
from harness.text_models import TextModel, answer, assert_close, embed, refused, rerank, sentence

# The model's words hold neither the brackets nor the letters between them.
SPELT, AS_CHARACTERS = "red [SEP] wine", "red ? ? ? wine"
# All of it is tokenised before it turns out to have too many chunks.
COSTLY = {"model": "reranker", "query": "a", "documents": ["a " * 2**20] * 4}


def test_a_control_token_in_a_text_is_its_characters(site):
    assert_close(embed(site.server, "org/embedder", SPELT), site.embedder.means([AS_CHARACTERS]))
    assert_close(rerank(site.server, "reranker", SPELT, [SPELT]), site.reranker.scores(AS_CHARACTERS, [AS_CHARACTERS]))
    assert answer(site.server, "/v1/tokenize", model="org/embedder", text="[SEP]")["tokens"] == [2, 1, 1, 1, 3]


def test_a_model_s_own_prompt_keeps_its_control_tokens(unpolled, tmp_path):
    model = TextModel(tmp_path).with_modules(prompts={"q": "query [SEP] "}, default_prompt_name="q")
    unpolled.serve(m={"base_path": tmp_path})
    assert_close(embed(unpolled.server, "m", SPELT), model.means([f"query [SEP] {AS_CHARACTERS}"]))


def test_the_advice_on_langchain_s_ids_works(site):
    client = OpenAIEmbeddings(
        model="org/embedder", base_url=f"{site.url}/v1", api_key="unused", check_embedding_ctx_length=False
    )
    # By default it sends OpenAI's ids, as these are for "%&".
    with pytest.raises(BadRequestError, match="check_embedding_ctx_length=False"):
        client.client.create(model="org/embedder", input=[[4, 5]])
    assert_close(client.embed_query("red wine"), site.embedder.means(["red wine"])[0])


def test_a_long_text_is_cut_or_refused_without_being_read_to_its_end(site):
    text = f"{sentence(30)} " * 20_000
    assert_close(embed(site.server, "org/embedder", text, truncate=True), site.embedder.means([sentence(30)], limit=24))
    assert "Actual: at least" in refused(site.server, "/v1/embeddings", model="org/embedder", input=text)["message"]


def test_a_request_passes_costly_ones_to_the_same_model(site):
    server, documents = site.server, [sentence(5)] * 40
    # With this query the request is large enough to need the model's threads.
    query = "red" + " " * 2**16
    with ThreadPoolExecutor(6) as pool:
        costly = [pool.submit(refused, server, "/v1/rerank", **COSTLY) for _ in range(6)]
        wait_until(lambda: server.metric("corkage_bytes_in_flight") > 6 * 2**23 or any(each.done() for each in costly))
        scores = rerank(server, "reranker", query, documents)
        assert not all(each.done() for each in costly)
    assert_close(scores, site.reranker.scores("red", documents))
    assert all("Too many chunks" in each.result()["message"] for each in costly)


@pytest.mark.slow
def test_streams_finish_beside_costly_tokenising(tmp_path):
    added = json.loads((tiny("language") / "tokenizer.json").read_text())["added_tokens"]
    control = next(each for each in added if each["special"])

    def tokenize(text, status=200):
        body = {"model": "m", "text": text, "max_length": 4, "add_special_tokens": False}
        return answer(server, "/v1/tokenize", **body) if status == 200 else refused(server, "/v1/tokenize", 413, **body)

    with serving(tmp_path, {"m": language()}) as server, bystanders(server, "m"):
        assert "without a break" in tokenize("🧬" * 1_000_000, 413)["message"]
        assert tokenize("🧬🧬🧬 " * 250_000) == tokenize("🧬🧬🧬 " * 2)
        # A language model reads it as it reads the prompt of a completion.
        assert tokenize(control["content"] * 50_000)["tokens"] == [control["id"]] * 4
