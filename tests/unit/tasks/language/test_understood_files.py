"""What the files of a language model may hold. The end-to-end tests show that a server applies it."""

import json
import re

import numpy as np
import pytest

from corkage.errors import UnreadableModel
from corkage.tasks.language.generation_defaults import read_generation_defaults
from corkage.tasks.language.gguf.reader import _read
from corkage.tasks.language.gguf.tokenizer import end_ids_of
from corkage.tasks.language.recipe import read_language_recipe
from harness.generative import tiny
from harness.gguf_files import write_variant


@pytest.mark.parametrize(
    ("variant", "name"),
    [
        ({"keys": {"llama.rope.scaling.attn_factor": 1.2}}, "'llama.rope.scaling.attn_factor'"),
        ({"keys": {"llama.rope.dimension_count": 8}}, "'llama.rope.dimension_count' is 8"),
        ({"keys": {"llama.attention.sliding_window": 64}}, "'llama.attention.sliding_window'"),
        ({"keys": {"llama.pooling_type": 3}, "architecture": "qwen3"}, "'qwen3.pooling_type'"),
        ({"keys": {"llama.block_count": None}}, "'llama.block_count'"),
        ({"keys": {"tokenizer.ggml.add_eos_token": True}}, "'tokenizer.ggml.add_eos_token'"),
        ({"keys": {"tokenizer.ggml.suppress_tokens": [7]}}, "'tokenizer.ggml.suppress_tokens'"),
        ({"keys": {"tokenizer.ggml.pre": "tekken"}}, "'tekken'"),
        ({"keys": {"general.type": "adapter"}}, "'general.type'"),
        ({"keys": {"general.sampling.mirostat": 2}}, "'general.sampling.mirostat'"),
        ({"keys": {"general.sampling.top_p": 1.5}}, "'general.sampling.top_p'"),
        ({"keys": {"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 64}}, "penalty_last_n"),
        ({"keys": {"new.rotation": 1}}, "'new.rotation'"),
        ({"tensors": {"output.bias": np.ones(262)}}, "'output.bias'"),
        ({"tensors": {"blk.0.attn_q.bias": np.ones(32)}}, "'blk.0.attn_q.bias'"),
        ({"tensors": {"blk.1.attn_norm.weight": np.ones(32)}}, "'blk.1.attn_norm.weight'"),
        ({"tensors": {"blk.0.attn_sinks.weight": np.ones(2)}, "tensors_a_part": 5}, "'blk.0.attn_sinks.weight'"),
        ({"tensors": {"rope_freqs.weight": np.zeros(8)}}, "rope_freqs.weight"),
        ({"tensors": {"rope_freqs.weight": np.ones(1)}}, "rope_freqs.weight"),
        ({"matrices": "Q5_0"}, "stored as Q5_0"),
        ({"architecture": "gemma3"}, "'gemma3'"),
    ],
)
def test_what_a_gguf_file_may_not_hold_is_named(tmp_path, variant, name):
    write_variant(tmp_path / "m.gguf", **variant)
    with pytest.raises(UnreadableModel, match=re.escape(name)):
        _read(min(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["</s>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|fim_pad|>", "<|end|>"], {1, 3, 4, 5}),
        (["<|end|>", "<|return|>", "<|call|>"], {1, 2}),
    ],
)
def test_end_tokens_are_known_by_their_text(tokens, ends):
    assert end_ids_of({"tokens": tokens}) == ends


def test_named_templates_may_be_a_list_in_the_config_of_the_tokenizer(tmp_path):
    (tiny("language", folder := tmp_path / "m") / "chat_template.jinja").unlink()
    named = [{"name": name, "template": name.upper()} for name in ("rag", "tool_use", "default")]
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    recipe = read_language_recipe(folder)
    assert (recipe.template, recipe.tool_template) == ("DEFAULT", "TOOL_USE")


def defaults_of(folder, keys, name="generation_config.json"):
    (folder / name).write_text(json.dumps(keys), encoding="utf-8-sig")
    return read_generation_defaults(folder)


@pytest.mark.parametrize(
    ("keys", "sampling"),
    [
        ({"_from_model_config": True, "bos_token_id": 1, "pad_token_id": 2, "transformers_version": "5.0"}, {}),
        ({"do_sample": True, "top_k": 20, "repetition_penalty": 1.05}, {"top_k": 20, "repetition_penalty": 1.05}),
        ({"cache_implementation": "hybrid", "top_p": 0.95, "max_length": 4096, "use_cache": True}, {"top_p": 0.95}),
        ({"do_sample": False, "temperature": 0.7, "max_new_tokens": 2048}, {"temperature": 0}),
        ({"num_beams": 1, "typical_p": 1.0, "min_length": 0, "suppress_tokens": [], "top_h": None}, {}),
    ],
)
def test_usual_generation_configs_are_read(tmp_path, keys, sampling):
    assert defaults_of(tmp_path, keys).sampling == sampling


@pytest.mark.parametrize(
    "keys",
    [
        {"num_beams": 4},
        {"no_repeat_ngram_size": 3},
        {"suppress_tokens": [0]},
        {"min_new_tokens": 5},
        {"forced_eos_token_id": 0},
        {"typical_p": 0.9},
        {"sequence_bias": [[[3], -5.0]]},
        {"a_key_of_next_year": 0},
    ],
)
def test_what_a_generation_config_may_not_hold_is_named(tmp_path, keys):
    with pytest.raises(UnreadableModel, match=f"generation_config.json has '{next(iter(keys))}'"):
        defaults_of(tmp_path, keys)


@pytest.mark.parametrize("temperature", [float("inf"), float("nan"), -1])
def test_a_temperature_that_cannot_be_sampled_with_is_named(tmp_path, temperature):
    with pytest.raises(UnreadableModel, match="temperature"):
        defaults_of(tmp_path, {"temperature": temperature})


def test_an_old_model_has_its_defaults_in_its_config(tmp_path):
    defaults = defaults_of(tmp_path, {"hidden_size": 8, "eos_token_id": [1, 106], "top_k": 5}, "config.json")
    assert (defaults.sampling, defaults.end_ids) == ({"top_k": 5}, {1, 106})
    with pytest.raises(UnreadableModel, match="'sequence_bias'"):
        defaults_of(tmp_path, {"sequence_bias": [[[3], -5.0]]}, "config.json")


def test_the_settings_of_a_model_s_voice_change_no_text(tmp_path):
    assert defaults_of(tmp_path, {"talker_max_new_tokens": 4096, "talker_temperature": 0.9}).sampling == {}
