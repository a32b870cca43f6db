"""What a model's own files say of pooling, normalisation, prompts and length, and models that a task cannot use."""

import numpy as np
import pytest

from harness import models
from harness.calls import grpc_raw
from harness.text_models import (
    TextModel,
    assert_close,
    embed,
    refused,
    sentence,
    tokenizer_document,
    unit_length,
    write_json,
)

TEXTS = [sentence(length) for length in (2, 11, 5)]
POOLINGS = {
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
    "mean": lambda tokens: tokens.mean(axis=0),
    "max": lambda tokens: tokens.max(axis=0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, axis=0, weights=np.arange(len(tokens)) + 1),
}


def serve(site, model, **settings):
    # A load that fails would leave the last test's model serving.
    site.serve()
    site.serve(m={"base_path": model.folder, "task": "embeddings", **settings})
    return site.server


def pooled(model, *modes):
    return np.array([np.concatenate([POOLINGS[mode](model.run(text)) for mode in modes]) for text in TEXTS])


@pytest.mark.parametrize(
    ("pooling", "modes"),
    [
        *(({"pooling_mode": mode}, [mode]) for mode in POOLINGS),
        ({"pooling_mode": ["mean", "cls"]}, ["mean", "cls"]),
        ({"pooling_mode_cls_token": False, "pooling_mode_lasttoken": True}, ["lasttoken"]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, ["max", "mean"]),
    ],
)
def test_pooling_without_normalisation(unpolled, tmp_path, pooling, modes):
    server = serve(unpolled, model := TextModel(tmp_path).with_modules(pooling, after=()))
    assert_close(embed(server, "m", TEXTS), pooled(model, *modes))
    assert server.runtime("m")["warnings"] == []


def test_settings_win_over_the_files(unpolled, tmp_path):
    model = TextModel(tmp_path).with_modules(max_seq_length=9)
    server = serve(unpolled, model, pooling="last", normalize=False, max_length=13)
    assert_close(embed(server, "m", TEXTS), pooled(model, "lasttoken"))
    server = serve(unpolled, model, truncate=True)
    assert_close(embed(server, "m", TEXTS), model.means(TEXTS, limit=9))
    refused(server, "/v1/embeddings", model="m", input=TEXTS, truncate=False)


def test_a_pooling_that_nobody_states_is_asked_for(unpolled, tmp_path):
    model = TextModel(tmp_path)
    assert "Set pooling to MEAN, CLS or LAST" in serve(unpolled, model).failure("m")
    server = serve(unpolled, model, pooling="CLS")
    assert_close(embed(server, "m", TEXTS), unit_length(pooled(model, "cls")))
    assert "dimensions 8, pooling CLS, normalize true, max_length 32" in server.log


def test_no_text_is_cut_to_a_length_that_nobody_states(unpolled, tmp_path):
    model = TextModel(tmp_path).with_modules(max_seq_length=None)
    write_json(tmp_path / "config.json", {})
    assert "truncate needs the setting max_length" in serve(unpolled, model, truncate=True).failure("m")
    error = refused(serve(unpolled, model), "/v1/embeddings", model="m", input="a " * 1024, truncate=True)
    assert (error["param"], "max_length" in error["message"]) == ("truncate", True)


def test_a_default_prompt_that_is_left_out_of_the_pooling(unpolled, tmp_path):
    pooling, prompts = {"pooling_mode": "mean", "include_prompt": False}, {"q": "query : ", "none": ""}
    model = TextModel(tmp_path).with_modules(pooling, prompts=prompts, default_prompt_name="q")
    expected = unit_length([model.run(f"query : {text}")[3:].mean(axis=0) for text in TEXTS])
    assert_close(embed(server := serve(unpolled, model), "m", TEXTS), expected)
    assert_close(embed(server, "m", TEXTS, prompt_name="none"), model.means(TEXTS))


def test_a_model_that_is_cut_at_the_start(unpolled, tmp_path):
    model = TextModel(tmp_path).with_modules(max_seq_length=8)
    write_json(tmp_path / "tokenizer_config.json", {"truncation_side": "left"})
    server, expected = serve(unpolled, model, truncate=True), model.means(["a b a b a b"])
    assert_close(embed(server, "m", "red red a b a b a b"), expected)
    assert_close(embed(server, "m", [2, 25, 25, 4, 5, 4, 5, 4, 5, 3]), expected)


def test_lower_case(unpolled, tmp_path):
    model = TextModel(tmp_path).with_modules()
    write_json(tmp_path / "sentence_bert_config.json", {"do_lower_case": True})
    assert_close(embed(serve(unpolled, model), "m", "Red WINE"), model.means(["red wine"]))


@pytest.mark.parametrize(
    ("config", "of_tokenizer", "limit"),
    [
        ({"max_position_embeddings": 32}, 1e30, 32),
        ({"max_position_embeddings": 32}, 20, 20),
        ({"max_position_embeddings": 32, "model_type": "roberta", "pad_token_id": 1}, 512, 30),
        ({}, None, 1024),
    ],
)
def test_the_length_limit(unpolled, tmp_path, config, of_tokenizer, limit):
    model = TextModel(tmp_path)
    write_json(tmp_path / "config.json", config)
    write_json(tmp_path / "tokenizer_config.json", {"model_max_length": of_tokenizer})
    assert serve(unpolled, model, pooling="MEAN").runtime("m")["task"]["max_length"] == limit


def test_a_model_that_mixes_rows_gets_one_text_at_a_time(unpolled, tmp_path):
    """Dynamic quantisation does this, by scaling a whole batch by its largest value."""
    ending = [("ReduceMax", "mixed", "largest"), ("Div", "mixed largest", "last_hidden_state")]
    server = serve(unpolled, model := TextModel(tmp_path, ending=ending).with_modules(after=()))
    assert_close(embed(server, "m", TEXTS), pooled(model, "mean"))
    assert "each text is run alone" in server.runtime("m")["warnings"][0]


def test_a_model_that_sees_padding_gets_none(unpolled, tmp_path):
    server = serve(unpolled, model := TextModel(tmp_path, sees_mask=False).with_modules())
    assert_close(embed(server, "m", TEXTS), model.means(TEXTS))


@pytest.mark.parametrize("frame", [[], ["[SEP]"]])
def test_a_model_whose_special_tokens_do_not_tell_its_ids_from_openai_s_takes_only_text(unpolled, tmp_path, frame):
    model, document = TextModel(tmp_path).with_modules(), tokenizer_document()
    single = document["post_processor"]["single"]
    document["post_processor"]["single"] = single[1 : 2 + len(frame)]
    write_json(tmp_path / "tokenizer.json", document)
    assert "takes only text" in refused(serve(unpolled, model), "/v1/embeddings", model="m", input=[4, 3])["message"]


def small_encoder(folder, nodes, outputs, inputs=("input_ids",), shape=(None, None)):
    """Each token's vector is its id and its id squared, before `nodes`."""
    model = TextModel(folder)
    table = {"table": np.float32(np.arange(26)[:, None] ** [1, 2]), "axis": [1]}
    ports = dict.fromkeys(inputs, ("INT64", shape))
    typed = {name: ("FP32", sizes) for name, sizes in outputs.items()}
    models.save_onnx(folder / "model.onnx", [("Gather", "table input_ids", "tokens"), *nodes], ports, typed, table)
    return model


def test_a_dense_module_needs_the_model_s_own_pooled_output(unpolled, tmp_path):
    assert "'Dense'" in serve(unpolled, TextModel(tmp_path).with_modules(after=["Dense"])).failure("m")
    nodes = [("ReduceSum", "tokens axis", "sentence_embedding", {"keepdims": 0})]
    model = small_encoder(tmp_path, nodes, {"tokens": [None, None, 2], "sentence_embedding": [None, 2]})
    assert embed(serve(unpolled, model), "m", ["a", "a b"]).tolist() == [[9, 29], [14, 54]]


def test_nan_is_an_error(unpolled, tmp_path):
    nodes = [("Div", "tokens tokens", "ones"), ("Mul", "tokens ones", "hidden")]
    server = serve(unpolled, small_encoder(tmp_path, nodes, {"hidden": [None, None, 2]}).with_modules())
    error = refused(server, "/v1/embeddings", 500, model="m", input=[[2, 0, 3]])
    assert (error["type"], error["code"]) == ("server_error", "inference_failed")


@pytest.mark.parametrize(
    ("build", "settings", "complaint"),
    [
        (
            lambda at: small_encoder(at, [], {"tokens": [None, None, 2]}),
            {"pooling": "CLS"},
            "the same vector; set pooling to LAST",
        ),
        (
            lambda at: small_encoder(at, [], {"tokens": [1, 8, 2]}, shape=(1, 8)),
            {"pooling": "MEAN"},
            "any batch size and length",
        ),
        (
            lambda at: small_encoder(at, [], {"tokens": [None, None, 2]}, ["input_ids", "pixels"]),
            {"pooling": "MEAN"},
            "input 'pixels'",
        ),
        (lambda at: TextModel(at, ranks=True), {}, "needs a vector for each token"),
        (TextModel, {"task": "rerank"}, "needs one or two logits"),
        (TextModel, {"task": "rerank", "pooling": "MEAN"}, "pooling applies to the task embeddings"),
        (TextModel, {"task": "text_generation"}, "needs OpenVINO IR from optimum-cli"),
        (TextModel, {"max_length": 33}, "only 32 positions"),
        (TextModel, {"mean": 1}, "mean does not apply to a task"),
        (lambda at: TextModel(at).with_modules({"pooling_mode": "median"}), {}, "no known pooling"),
        (lambda at: TextModel(at).with_modules(default_prompt_name="q"), {}, "not among its prompts"),
    ],
)
def test_what_cannot_be_right_does_not_load(unpolled, tmp_path, build, settings, complaint):
    assert complaint in serve(unpolled, build(tmp_path), **settings).failure("m")


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("tokenizer.json", None, "needs the model's tokenizer.json"),
        ("tokenizer.json", "version https://git-lfs", "tokenizer.json cannot be read"),
        ("modules.json", '{"0": 1}', "modules.json:1"),
        ("sentence_bert_config.json", '{\n"max_seq_length": "long"}', "sentence_bert_config.json:2: max_seq_length"),
        ("config.json", "{,}", "config.json:1:2: not valid JSON"),
    ],
)
def test_a_broken_file_is_named_and_matters_only_to_a_task(unpolled, tmp_path, name, content, complaint):
    model = TextModel(tmp_path)
    (tmp_path / name).write_text(content) if content else (tmp_path / name).unlink()
    unpolled.serve(tensors={"base_path": tmp_path}, m={"base_path": tmp_path, "task": "embeddings"})
    assert complaint in unpolled.server.failure("m")
    ids = np.int64([[2, 4, 3]])
    inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
    assert_close(grpc_raw(unpolled.server, "tensors", inputs)["last_hidden_state"][0], model.run("a"))
