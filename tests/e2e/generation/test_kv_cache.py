"""The KV cache grows with what the running answers need, and no further than the memory allows."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from harness.generative import bystanders, content, exactly, language, refusal, serving
from harness.server import wait_until

TOKEN_BYTES = 256
CAP_TOKENS = 2048
# No container is small enough for so small a model, so the model's process is told that it runs in one.
SMALL_CONTAINER = f"""
import sys
if "corkage.tasks.genai.host" in sys.orig_argv:
    from corkage.devices import memory_budget
    memory_budget.usable_memory = lambda: memory_budget.Memory(*[{2 * CAP_TOKENS * TOKEN_BYTES}] * 2)
"""


@pytest.fixture
def roomy(tmp_path):
    with serving(tmp_path, {"m": language()}, "--workers=1") as started:
        yield started


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    (folder := tmp_path_factory.mktemp("tight")).joinpath("sitecustomize.py").write_text(SMALL_CONTAINER)
    with serving(folder, {"m": language()}, "--workers=1", env={"PYTHONPATH": str(folder)}) as started:
        yield started


def prompts(count, length):
    return np.random.default_rng(0).integers(0, 256, (count, length)).tolist()


def complete(server, prompt, **fields):
    fields = {"model": "m", "prompt": prompt, "temperature": 0, "ignore_eos": True} | fields
    return server.http.post("/v1/completions", json=fields, timeout=120)


def cache_tokens(server):
    return server.metric("corkage_kv_cache_bytes", name="m") / TOKEN_BYTES


def test_the_cache_stays_near_what_the_running_answers_need(roomy):
    # One prompt is computed after another, and each is done with at once.
    assert len(complete(roomy, prompts(64, 1000), max_tokens=1).json()["choices"]) == 64
    assert cache_tokens(roomy) <= 4096
    # Answers that share a prompt need it once, and room for their limit is not set aside beforehand.
    stops = [chr(each) for each in range(32, 127)]
    assert len(complete(roomy, prompts(1, 6000), n=64, stop=stops).json()["choices"]) == 64
    assert 6000 < cache_tokens(roomy) < 1.5 * 6500
    assert len(complete(roomy, prompts(16, 1000), max_tokens=200).json()["choices"]) == 16
    assert 16 * 1000 < cache_tokens(roomy) < 1.5 * 16 * 1200


def test_a_caller_is_not_kept_waiting_behind_all_the_prompts_of_another(roomy):
    def computed():
        return roomy.metric("corkage_generated_tokens_total", name="m")

    with ThreadPoolExecutor(1) as pool:
        many = pool.submit(complete, roomy, prompts(128, 2000), max_tokens=1)
        wait_until(lambda: computed() >= 2, "the prompts to be under way")
        assert complete(roomy, "Red", max_tokens=1).status_code == 200
        assert computed() < 128
        assert many.result().status_code == 200


@pytest.mark.parametrize("fields", [{}, {"frequency_penalty": 0.1}], ids=["resumed", "repeated"])
def test_answers_that_outgrow_the_cap_take_turns_and_come_out_as_they_do_alone(tight, fields):
    def scores(given):
        choices = complete(tight, given, max_tokens=500, logprobs=0, **fields).json()["choices"]
        return [choice["logprobs"]["token_logprobs"] for choice in choices]

    # All of them begin at once, and together they would need twice the cap.
    given = prompts(8, 30)
    with bystanders(tight, "m"):
        together = scores(given)
    np.testing.assert_allclose(together, [scores(each)[0] for each in given], rtol=0, atol=1e-3)
    assert CAP_TOKENS * 0.9 < cache_tokens(tight) <= CAP_TOKENS * 1.25


@pytest.mark.parametrize(("length", "fields"), [(3000, {}), (1500, {}), (200, {"best_of": 20, "ignore_eos": False})])
def test_what_could_never_fit_is_refused_alone(tight, length, fields):
    assert "does not fit the model's cache" in refusal(complete(tight, prompts(1, length), **fields))["message"]
    assert content(tight, "m", response_format=exactly("Still here.")) == "Still here."
    assert cache_tokens(tight) <= CAP_TOKENS * 1.25
