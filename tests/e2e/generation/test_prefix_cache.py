"""Whatever the prefix cache holds, an answer comes out as it does without one."""

import numpy as np
import pytest

from harness.generative import events, language, serving
from harness.server import wait_until


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = {
        "uncached": language(enable_prefix_caching=False),
        "m": language(),
        "unsplit": language(dynamic_split_fuse=False, enable_prefix_caching=True),
        # Its steps end in the middle of a block, as they do for any model while other answers are running.
        "stepwise": language(max_num_batched_tokens=7),
    }
    with serving(tmp_path_factory.mktemp("prefixes"), models, "--workers=1") as started:
        yield started


def tokens(seed, count):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def request(model, prompt, **fields):
    usual = {"temperature": 0, "ignore_eos": True, "max_tokens": 6, "logprobs": 0}
    return {"model": model, "prompt": prompt} | usual | fields


def scores(server, model, prompt, **fields):
    response = server.http.post("/v1/completions", json=request(model, prompt, **fields), timeout=120)
    assert response.status_code == 200, response.text
    return [choice["logprobs"]["token_logprobs"] for choice in response.json()["choices"]]


def check(server, model, prompt, **fields):
    expected = scores(server, "uncached", prompt, **fields)
    np.testing.assert_allclose(scores(server, model, prompt, **fields), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("length", [5, 20, 40])
def test_prompts_that_go_on_from_the_same_earlier_one_do_not_read_each_others_tokens(server, length):
    check(server, "m", start := tokens(length, length), max_tokens=1)
    check(server, "m", [start + tokens(count, count) for count in (3, 4, 5, 20, 2)])


@pytest.mark.parametrize("length", range(15, 22))
def test_a_prompt_may_go_on_from_one_that_is_still_being_computed(server, length):
    start = tokens(length, length)
    check(server, "stepwise", [start, start + tokens(0, 3)])


@pytest.mark.parametrize("seed", [100, 101])
def test_a_client_that_leaves_during_its_prompt_leaves_no_half_computed_block(server, seed):
    prompts = [tokens(seed, 1), tokens(seed + 100, 3000)]
    with server.http.stream("POST", "/v1/completions", json=request("stepwise", prompts, stream=True)) as response:
        # The second prompt has only begun when the first has its answer.
        next(chunk for chunk in events(response) if chunk["choices"][0]["finish_reason"])
    wait_until(lambda: server.metric("ovms_current_requests", name="stepwise") == 0, "the call to end")
    check(server, "stepwise", prompts[1])


def test_answers_to_one_prompt_are_right_without_dynamic_split_fuse(server):
    # The later prompts are too long to begin in the step of the first.
    check(server, "unsplit", tokens(1, 300), n=3)


@pytest.mark.parametrize("length", [4, 5, 6])
def test_many_answers_to_a_prompt_that_goes_on_from_an_earlier_one(server, length):
    check(server, "stepwise", start := tokens(200 + length, 1), max_tokens=1)
    check(server, "stepwise", start + tokens(0, length), n=4)
