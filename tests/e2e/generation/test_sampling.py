"""Seeds, penalties and candidates, against their formulas."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openvino as ov
import pytest
from openai.types import Completion

from harness.generative import answers_of_transformers, chat, content, language, refusal, reply, serving, tiny

EXPECTED = answers_of_transformers()["Which wine is red?"]


def with_defaults(folder, **defaults):
    file = tiny("language", folder) / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | defaults))
    return {"base_path": folder}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")
    models = {
        "m": language(),
        "repetition": language(penalties="repetition"),
        "by_default": with_defaults(folder / "by_default", repetition_penalty=1.5),
        "vision": {"base_path": tiny("vision")},
        "gguf": {"base_path": tiny("language.gguf"), "penalties": "frequency"},
    }
    with serving(folder, models, "--cache_dir", folder / "cache") as started:
        yield started


def complete(server, model="m", **fields):
    return server.http.post("/v1/completions", json={"model": model, "prompt": "Red", "ignore_eos": True} | fields)


def texts(server, **fields):
    return [choice["text"] for choice in complete(server, **{"max_tokens": 24} | fields).json()["choices"]]


def by_the_formulas(count, frequency_penalty=0, presence_penalty=0, repetition_penalty=1):
    """The log-probabilities of the greedy answer, from the model's own logits."""
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    request = ov.compile_model(tiny("language") / "openvino_model.xml", "CPU", exact).create_infer_request()
    known, new, written, scores = [], EXPECTED["prompt"], Counter(), []
    for _ in range(count):
        positions = np.arange(len(known), len(known := known + new))
        inputs = {"input_ids": np.int64([new]), "position_ids": positions[None], "beam_idx": np.int32([0])}
        logits = request.infer(inputs | {"attention_mask": np.ones((1, len(known)), np.int64)})[0][0, -1]
        penalised = logits.copy()
        for token in set(known):
            penalised[token] *= repetition_penalty if logits[token] < 0 else 1 / repetition_penalty
        for token, times in written.items():
            penalised[token] -= times * frequency_penalty + presence_penalty
        written.update(new := [int(penalised.argmax())])
        scores.append(logits[new[0]] - np.logaddexp.reduce(logits))
    return scores


@pytest.mark.parametrize(
    ("model", "given", "in_effect"),
    [
        ("m", {"frequency_penalty": 2}, {}),
        ("m", {"frequency_penalty": -0.2}, {}),
        ("m", {"presence_penalty": 2}, {}),
        ("m", {"presence_penalty": -1, "frequency_penalty": 1.5, "repetition_penalty": 1}, {}),
        ("repetition", {"repetition_penalty": 2, "frequency_penalty": 0}, {}),
        ("by_default", {}, {"repetition_penalty": 1.5}),
    ],
)
def test_a_penalty_follows_its_formula_whatever_the_sign_of_a_logit(server, model, given, in_effect):
    fields = {"prompt": EXPECTED["prompt"], "temperature": 0, "max_tokens": 300, "logprobs": 0}
    (choice,) = complete(server, model, **fields, **given).json()["choices"]
    expected = by_the_formulas(300, **given, **in_effect)
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("model", ["vision", "gguf"])
def test_other_kinds_of_model_take_a_frequency_penalty(server, model):
    def most_repeats(**fields):
        (choice,) = reply(server, model, ignore_eos=True, logprobs=True, **fields)["choices"]
        return max(Counter(entry["token"] for entry in choice["logprobs"]["content"]).values())

    assert most_repeats(frequency_penalty=2) < most_repeats()


@pytest.mark.parametrize(
    ("model", "field"),
    [("m", "repetition_penalty"), ("repetition", "frequency_penalty"), ("by_default", "presence_penalty")],
)
def test_a_penalty_that_would_come_out_wrong_is_refused(server, model, field):
    assert refusal(chat(server, model, **{field: 1.5}))["param"] == field


def test_a_model_with_shifted_logits_does_not_fill_the_compile_cache(server):
    cache = Path(server.flags[server.flags.index("--cache_dir") + 1])
    assert cache.is_dir()
    assert not list(cache.rglob("*.blob"))


def test_a_seed_repeats_an_answer_and_other_seeds_have_nothing_in_common_with_it(server):
    assert texts(server, seed=0) == texts(server, seed=0) == texts(server, seed=0, n=2)[:1]
    answers = [each for seed in (-1, 0, 1, 2, 2**32, None, None) for each in texts(server, seed=seed, n=3)]
    assert len(set(answers)) == len(answers)


def test_a_prompt_that_is_given_twice_is_sampled_twice(server):
    assert len(set(texts(server, prompt=["Red", "Red"]))) == 2


@pytest.mark.parametrize("fields", [{"top_k": 1}, {"top_p": 0}, {"temperature": 1e-40}, {"min_p": 1 - 1e-12}])
def test_the_narrowest_sampling_is_greedy(server, fields):
    assert content(server, "m", **{"temperature": 1, "max_tokens": 24} | fields) == EXPECTED["text"]


def test_best_of_samples_its_candidates_and_keeps_the_likeliest(server):
    fields = {"prompt": ["Red", "White"], "temperature": 1.5, "seed": 3, "max_tokens": 12}
    candidates = complete(server, n=5, logprobs=0, **fields).json()["choices"]
    ranked = sorted(candidates, key=lambda each: (each["index"] // 5, -np.mean(each["logprobs"]["token_logprobs"])))
    best = complete(server, n=2, best_of=5, **fields).json()
    assert [each["text"] for each in best["choices"]] == [each["text"] for each in ranked[:2] + ranked[5:7]]
    assert [each["index"] for each in best["choices"]] == [0, 1, 2, 3]
    assert best["usage"] == {"prompt_tokens": 8, "completion_tokens": 120, "total_tokens": 128}
    assert texts(server, n=3, best_of=3, temperature=1.5) != texts(server, n=3, best_of=3, temperature=1.5)


def test_best_of_at_a_temperature_of_0_searches_beams(server):
    def scores(**fields):
        choices = reply(server, "m", max_tokens=6, logprobs=True, **fields)["choices"]
        return [sum(entry["logprob"] for entry in choice["logprobs"]["content"]) for choice in choices]

    best, second = scores(best_of=4, n=2)
    assert best > second
    assert best >= scores()[0] - 1e-4
    assert refusal(chat(server, "m", best_of=2, temperature=1, length_penalty=2))["param"] == "length_penalty"


@pytest.mark.parametrize("temperature", [0, 1])
def test_candidates_and_beams_count_as_answers(server, temperature):
    error = refusal(complete(server, prompt=["Red"] * 13, best_of=20, temperature=temperature, ignore_eos=False))
    assert (error["param"], error["message"][-11:]) == ("best_of", "Actual: 260")


@pytest.mark.parametrize(
    ("logprobs", "temperature", "is_known"), [(0, 1, True), (1, 0, True), (1, 1, False), (5, 0, False)]
)
def test_top_logprobs_is_whole_or_null(server, logprobs, temperature, is_known):
    response = complete(server, logprobs=logprobs, temperature=temperature, max_tokens=4)
    table = Completion.model_validate(response.json()).choices[0].logprobs
    chosen = [dict([pair]) for pair in zip(table.tokens, table.token_logprobs, strict=True)]
    assert (len(chosen), table.top_logprobs) == (4, chosen if is_known else None)


def test_every_answer_ends_at_its_own_limit(server):
    def length(limit):
        answer = complete(server, prompt=[5] * (limit % 3 + 1), max_tokens=limit).json()
        return answer["usage"]["completion_tokens"], answer["choices"][0]["finish_reason"]

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(length, range(1, 40))) == [(limit, "length") for limit in range(1, 40)]
