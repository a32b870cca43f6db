"""Whatever the prefix cache holds, an answer comes out as it does without one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from corkage.config.model_settings import ModelSettings
from corkage.devices.targets import Target
from corkage.tasks.genai.shared_blocks import can_share_blocks
from harness.generative import events, language, serving, tiny, with_cache_of
from harness.searches import tries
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


@pytest.mark.parametrize("length", [32, 64])
def test_a_prompt_that_fills_a_block_to_its_end_keeps_it(server, length):
    check(server, "m", start := tokens(300 + length, length - 9), max_tokens=1)
    check(server, "m", [whole := start + tokens(1, 9), start + tokens(2, 5)])
    check(server, "m", whole + tokens(3, 5))


def related_requests(random, count):
    """Each prompt goes on from an earlier one or is cut from it, and many end at or beside the end of a block."""
    prompts = [tokens(random.integers(2**32), random.choice([1, 20, 31]))]
    for _ in range(count):
        earlier = prompts[random.integers(len(prompts))]
        length = random.choice([1, 20, 30, 31, 32, 32, 33, 34, 63, 64, 64, 65, 96])
        prompts.append((earlier + tokens(random.integers(2**32), length))[:length])
        fields = [{}, {}, {}, {"n": 3}, {"best_of": 3, "ignore_eos": False}][random.integers(5)]
        yield fields | {"prompt": prompts[-1], "max_tokens": int(random.choice([1, 2, 3, 12]))}


def check_random_requests(server, model, rounds):
    random = np.random.default_rng(0)
    with ThreadPoolExecutor(12) as pool:
        for _ in range(rounds):
            requests = list(related_requests(random, 12))
            expected = list(pool.map(lambda fields: scores(server, "uncached", **fields), requests))
            actual = pool.map(lambda fields: scores(server, model, **fields), requests)
            for one, other in zip(actual, expected, strict=True):
                np.testing.assert_allclose(one, other, rtol=0, atol=1e-3)


@pytest.mark.parametrize("model", ["m", "stepwise"])
def test_random_related_prompts_from_many_clients(server, model):
    check_random_requests(server, model, rounds=tries(30))


def test_and_with_a_cache_of_a_fixed_size_that_they_would_overfill(tmp_path):
    models = {"uncached": language(enable_prefix_caching=False, max_num_seqs=3), "m": language(cache_size=1)}
    with serving(tmp_path, models, "--workers=1", env=with_cache_of(10, tmp_path)) as server:
        check_random_requests(server, "m", rounds=tries(60))


def test_a_lone_answer_may_fill_a_fixed_cache_to_its_last_token(tmp_path):
    models = {"uncached": language(enable_prefix_caching=False), "m": language(cache_size=1)}
    with serving(tmp_path, models, "--workers=1", env=with_cache_of(4, tmp_path)) as server:
        # An answer's last token is never put into the cache.
        for length in (100, 120, 100, 128):
            check(server, "m", tokens(0, length), max_tokens=129 - length)
        refused = server.http.post("/v1/completions", json=request("m", tokens(0, 100), max_tokens=31))
        assert "cache_size" in refused.json()["error"]["message"]
        check(server, "m", tokens(0, 110))


@pytest.mark.parametrize(
    ("model", "device", "cache_size", "is_cached"),
    [
        ("language", "GPU", 0, False),
        ("language", "GPU", 1, True),
        ("vision", "CPU", 0, True),
        ("vision", "CPU", 1, False),
    ],
)
def test_no_prefixes_are_cached_where_the_library_could_run_out_of_blocks(model, device, cache_size, is_cached):
    settings = ModelSettings(name="m", base_path="m", cache_size=cache_size)
    assert can_share_blocks(tiny(model), settings, Target((device,))) == is_cached
