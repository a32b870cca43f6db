"""Each key and tensor of a GGUF file is applied, or fails the load by its name."""

import numpy as np
import pytest

from harness.generative import (
    CLOCK,
    answers_of_transformers,
    content,
    exactly,
    model_processes,
    reply,
    serving,
    tiny,
)
from harness.gguf_files import HEAD_SIZE, log_probabilities, parts_of, random_q4_k, write_variant
from harness.server import wait_until

RANDOM = np.random.default_rng(0)
PROMPT = RANDOM.integers(97, 123, 700).tolist()
# As in Llama 3.1, the slowest rotations are slowed further.
FACTORS = np.array([1, 1, 1, 2.5, 8, 32, 32, 32])
WIDER = {f"blk.0.ffn_{name}.weight": RANDOM.normal(0, 0.3, (256, 32)) for name in ("gate", "up")}
# llama.cpp's converter and quantiser write these beside the keys that the tiny model has.
USUAL_KEYS = {
    "general.type": "model",
    "general.name": "Tiny",
    "general.base_model.0.repo_url": "https://example.org/tiny",
    "general.tags": ["text-generation"],
    "general.quantization_version": 2,
    "llama.vocab_size": 262,
    "llama.attention.key_length": HEAD_SIZE,
    "llama.attention.value_length": HEAD_SIZE,
    "tokenizer.ggml.add_space_prefix": False,
    "tokenizer.ggml.add_bos_token": False,
    "tokenizer.ggml.add_sep_token": False,
    "tokenizer.ggml.clean_spaces": True,
    "tokenizer.ggml.normalizer.nfc": True,
    "tokenizer.ggml.padding_token_id": 257,
    "quantize.imatrix.chunks_count": 125,
}


def vectors(size, *names):
    return {f"blk.0.{name}": RANDOM.normal(0.5, 0.5, size) for name in names}


def entry(path):
    exact = {"kv_cache_precision": "f32", "plugin_config": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}}
    return {"base_path": path} | exact


def completion(server, **fields):
    return server.http.post("/v1/completions", json={"model": "m", "prompt": PROMPT, "temperature": 0} | fields).json()


def next_token(server):
    """The log-probability of the likeliest."""
    return completion(server, max_tokens=1, logprobs=1)["choices"][0]["logprobs"]["token_logprobs"][0]


@pytest.mark.parametrize(
    ("architecture", "matrices", "tensors"),
    [
        ("llama", "Q8_0", vectors(32, "attn_v.bias", "attn_output.bias", "ffn_down.bias") | vectors(64, "ffn_up.bias")),
        ("qwen2", "Q4_0", vectors(32, "attn_q.bias", "attn_k.bias", "attn_v.bias")),
        ("llama", "Q4_1", WIDER | {"blk.0.ffn_down.weight": random_q4_k(RANDOM, 32)}),
        ("qwen3", "F16", vectors(HEAD_SIZE, "attn_q_norm.weight", "attn_k_norm.weight")),
    ],
)
def test_what_is_let_through_is_applied(unpolled, tmp_path, architecture, matrices, tensors):
    path = write_variant(tmp_path / "m.gguf", USUAL_KEYS, tensors, architecture=architecture, matrices=matrices)
    unpolled.serve(m=entry(path))
    assert next_token(unpolled.server) == pytest.approx(log_probabilities(path, PROMPT).max(), abs=0.01)


def test_a_split_file_with_rope_factors_answers_rightly_also_after_a_restart(tmp_path):
    contents = {"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 2.0}, {"rope_freqs.weight": FACTORS}
    whole = write_variant(tmp_path / "whole.gguf", *contents)
    expected, *others = (log_probabilities(whole, PROMPT, each).max() for each in (2 * FACTORS, FACTORS, 2, 1))
    assert min(abs(other - expected) for other in others) > 0.02
    (folder := tmp_path / "m").mkdir()
    write_variant(folder / "m.gguf", *contents, tensors_a_part=5)
    (scratch := tmp_path / "tmp").mkdir()
    with serving(
        tmp_path, {"m": entry(folder)}, "--cache_dir", tmp_path / "cache", env={"TMPDIR": str(scratch)}
    ) as server:
        assert next_token(server) == pytest.approx(expected, abs=1e-3)
        assert content(server, "m", response_format=exactly("Zoë")) == "Zoë"
        # The conversion was made beside the model's socket, and is gone again.
        assert (len(list(scratch.rglob("socket"))), list(tmp_path.rglob("openvino_*"))) == (1, [])
        assert not list(tmp_path.rglob("*.blob"))
        (process,) = model_processes(server)
        process.kill()
        wait_until(lambda: "starting another" in server.log)
        assert next_token(server) == pytest.approx(expected, abs=1e-3)


def test_a_split_file_follows_a_format_and_needs_all_its_parts(unpolled, tmp_path):
    write_variant(tmp_path / "m.gguf", tensors_a_part=5)
    unpolled.serve(m=entry(tmp_path))
    assert content(unpolled.server, "m", response_format=exactly("Zoë")) == "Zoë"
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    assert "m-00002-of-00003.gguf is missing" in unpolled.serve(other=entry(tmp_path)).text


@pytest.mark.parametrize("by", ["id", "text"])
def test_an_answer_ends_at_every_end_token_of_llama_cpp(unpolled, tmp_path, by):
    own, tensors = parts_of(tiny("language.gguf"))
    # The last token takes the place of the one that the model would write first.
    first = log_probabilities(tiny("language.gguf"), PROMPT).argmax()
    tensors["output.weight"][-1] = 2 * tensors["output.weight"][first]
    by_text = {"tokenizer.ggml.tokens": [*own["tokenizer.ggml.tokens"][:-1], "<|eom_id|>"]}
    keys = by_text if by == "text" else {"tokenizer.ggml.eom_token_id": 261}
    unpolled.serve(m=entry(write_variant(tmp_path / "m.gguf", keys, tensors)))
    answer = completion(unpolled.server, max_tokens=5)
    (choice,) = answer["choices"]
    assert (choice["text"], choice["finish_reason"], answer["usage"]["completion_tokens"]) == ("", "stop", 1)


def test_the_file_gives_the_sampling_and_the_template_for_tools(unpolled, tmp_path):
    keys = {
        "general.sampling.temp": 0.6,
        "general.sampling.top_k": 1,
        "general.sampling.mirostat": 0,
        "tokenizer.chat_templates": ["tool_use"],
        "tokenizer.chat_template.tool_use": "{{ tools[0].function.name }}: {{ messages[0].content }}",
    }
    unpolled.serve(m=entry(write_variant(tmp_path / "m.gguf", keys)) | {"tool_parser": "hermes3"})
    server, expected = unpolled.server, answers_of_transformers()["Which wine is red?"]["text"]
    assert server.runtime("m")["task"]["sampling"] == {"temperature": 0.6, "top_k": 1}
    assert content(server, "m", temperature=None, max_tokens=24) == expected
    assert reply(server, "m", tools=[CLOCK], max_tokens=1)["usage"]["prompt_tokens"] == len("clock: Which wine is red?")


def test_a_refused_file_says_why_and_leaves_no_process(unpolled, tmp_path):
    path = write_variant(tmp_path / "m.gguf", {"llama.rope.scaling.type": "yarn"})
    unpolled.serve()
    assert "m.gguf: its key 'llama.rope.scaling.type' is 'yarn'" in unpolled.serve(m=entry(path)).text
    assert model_processes(unpolled.server) == []
