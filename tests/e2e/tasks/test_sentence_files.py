"""Each key and module of a sentence-transformers folder is applied, or fails the load by its name."""

import json

import numpy as np
import pytest

from harness.text_models import TextModel, assert_close, embed, rerank, sentence, unit_length, write_json

TEXTS = [sentence(length) for length in (2, 11, 5)]
MODEL, TRANSFORMER = "config_sentence_transformers.json", "sentence_bert_config.json"
FORWARD = {"method": "forward", "method_output_name": "last_hidden_state"}


def serve(site, model, **settings):
    # A load that fails would leave the last test's model serving.
    site.serve()
    site.serve(m={"base_path": model.folder, **settings})
    return site.server


def add_keys(path, keys):
    write_json(path, (json.loads(path.read_text()) if path.exists() else {}) | keys)


def test_keys_that_change_nothing_are_taken(unpolled, tmp_path):
    pooling = {"embedding_dimension": 8, "pooling_mode": "mean", "include_prompt": True}
    keys = {"model_type": "SentenceTransformer", "__version__": {"pytorch": "2"}, "similarity_fn_name": "dot"}
    model = TextModel(tmp_path).with_modules(pooling, after=("Dropout", "Normalize"), **keys)
    wiring = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
    empty = {"processing_kwargs": {"text": {}}, "query_length": None, "unpad_inputs": False}
    add_keys(tmp_path / TRANSFORMER, wiring | empty | {"modality_config": {"text": FORWARD}})
    assert_close(embed(serve(unpolled, model), "m", TEXTS), model.means(TEXTS))


def test_so_is_jina_s_wish_to_trust_its_code(unpolled, tmp_path):
    model = TextModel(tmp_path).with_modules()
    add_keys(tmp_path / TRANSFORMER, {"model_args": {"trust_remote_code": True}})
    assert_close(embed(serve(unpolled, model), "m", TEXTS), model.means(TEXTS))


def test_truncate_dim(unpolled, tmp_path):
    model = TextModel(tmp_path).with_modules(truncate_dim=3)
    shortened = model.means(TEXTS)[:, :3]
    assert_close(embed(serve(unpolled, model), "m", TEXTS), shortened)
    assert_close(embed(serve(unpolled, model, normalize=True), "m", TEXTS), unit_length(shortened))


def test_the_older_name_of_a_file(unpolled, tmp_path):
    model = TextModel(tmp_path).with_modules(max_seq_length=9)
    (tmp_path / TRANSFORMER).rename(tmp_path / "sentence_roberta_config.json")
    assert_close(embed(serve(unpolled, model, truncate=True), "m", TEXTS), model.means(TEXTS, limit=9))


def test_a_cross_encoder_s_default_prompt_comes_before_the_query(unpolled, tmp_path):
    model = TextModel(tmp_path, ranks=True)
    keys = {"model_type": "CrossEncoder", "activation_fn": "torch.nn.modules.linear.Identity"}
    write_json(tmp_path / MODEL, keys | {"prompts": {"q": "query : "}, "default_prompt_name": "q"})
    assert_close(rerank(serve(unpolled, model), "m", "red", TEXTS), model.scores("query : red", TEXTS))


def test_a_tokenizer_that_gives_no_types(unpolled, tmp_path):
    model = TextModel(tmp_path, ranks=True)
    write_json(tmp_path / "tokenizer_config.json", {"model_input_names": ["input_ids", "attention_mask"]})
    logit = model.run("red [SEP] wine")
    assert_close(rerank(serve(unpolled, model), "m", "red", ["wine"]), 1 / (1 + np.exp(-logit)))


def test_a_cross_encoder_with_a_pooling_is_not_taken_for_an_embedding_model(unpolled, tmp_path):
    model = TextModel(tmp_path).with_modules(after=["Dense"], model_type="CrossEncoder")
    assert "scores a pair with the modules ['Pooling', 'Dense']" in serve(unpolled, model).failure("m")
    assert "'CrossEncoder' cannot serve the task embeddings" in serve(unpolled, model, task="embeddings").failure("m")


@pytest.mark.parametrize(
    ("file", "keys", "complaint"),
    [
        (TRANSFORMER, {"modality_config": {"text": FORWARD, "message": FORWARD}}, "chat template"),
        (TRANSFORMER, {"modality_config": {"text": FORWARD | {"method": "get_text_features"}}}, "modality_config.text"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "processing_kwargs"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task"),
        (TRANSFORMER, {"module_output_name": "sentence_embedding"}, "module_output_name"),
        (TRANSFORMER, {"model_args": {"trust_remote_code": True, "revision": "old"}}, "model_args"),
        (TRANSFORMER, {"query_length": 8}, "query_length"),
        (MODEL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (MODEL, {"query_prefix": "[Q]"}, "query_prefix"),
        ("1_Pooling/config.json", {"pooling_mode_median": True}, "pooling_mode_median"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
    ],
)
def test_a_key_that_is_not_applied_is_named(unpolled, tmp_path, file, keys, complaint):
    model = TextModel(tmp_path).with_modules()
    add_keys(tmp_path / file, keys)
    failure = serve(unpolled, model, task="embeddings").failure("m")
    assert (file.rpartition("/")[2] in failure, complaint in failure) == (True, True), failure


@pytest.mark.parametrize(
    ("types", "complaint"),
    [
        (["own_code.Transformer", ".Pooling"], "'own_code.Transformer'"),
        ([".Transformer", "own_code.Pooling"], "'own_code.Pooling'"),
        ([".Transformer", ".Normalize", ".Pooling"], "'Normalize'"),
    ],
)
def test_a_module_that_only_looks_usual_is_named(unpolled, tmp_path, types, complaint):
    model = TextModel(tmp_path).with_modules()
    write_json(
        tmp_path / "modules.json", [{"type": "sentence_transformers" * (each[0] == ".") + each} for each in types]
    )
    assert complaint in serve(unpolled, model).failure("m")


def test_a_last_step_that_gives_no_probability(unpolled, tmp_path):
    model = TextModel(tmp_path, ranks=True)
    add_keys(tmp_path / "config.json", {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}})
    assert "'torch.nn.Tanh'" in serve(unpolled, model).failure("m")


def test_tokenizer_files_that_contradict_each_other(unpolled, tmp_path):
    model = TextModel(tmp_path).with_modules()
    flags = {"clean_text": True, "handle_chinese_chars": True, "strip_accents": None, "lowercase": False}
    add_keys(tmp_path / "tokenizer.json", {"normalizer": {"type": "BertNormalizer"} | flags})
    write_json(tmp_path / "tokenizer_config.json", {"do_lower_case": True})
    assert "do_lower_case in tokenizer_config.json contradicts" in serve(unpolled, model).failure("m")
