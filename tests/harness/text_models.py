"""Tiny transformers with their tokenizers, what they should answer, and calls to the OpenAI-style routes."""

import json

import numpy as np
import onnxruntime
import openvino as ov
from tokenizers import Tokenizer, Truncation

from harness import models

_STORY = "a b the old ship left port at night with wine and salt for small town where people wait query : red"
WORDS = _STORY.split()
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *WORDS]
WIDTH, LIMIT = 8, 32
_MODULES = "sentence_transformers.models."


def sentence(length, seed=0):
    return " ".join(np.random.default_rng([seed, length]).choice(WORDS, length))


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=1))


def added_token(index, content, **flags):
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"id": index, "content": content} | usual | flags


def tokenizer_document():
    """Like many on the hub, it pads and cuts to a length that the model is not meant for."""

    def piece(kind, name, type_id):
        return {kind: {"id": name, "type_id": type_id}}

    single = [piece("SpecialToken", "[CLS]", 0), piece("Sequence", "A", 0), piece("SpecialToken", "[SEP]", 0)]
    padding = {"strategy": {"Fixed": 6}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    return {
        "version": "1.0",
        "truncation": {"max_length": 6, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
        "padding": padding,
        "added_tokens": [added_token(index, content) for index, content in enumerate(VOCABULARY[:4])],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, piece("Sequence", "B", 1), piece("SpecialToken", "[SEP]", 1)],
            "special_tokens": {
                name: {"id": name, "ids": [VOCABULARY.index(name)], "tokens": [name]} for name in ("[CLS]", "[SEP]")
            },
        },
        "model": {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(VOCABULARY)}, "unk_token": "[UNK]"},
    }


TOKENIZER = Tokenizer.from_str(json.dumps(tokenizer_document())).compile()


class TextModel:
    """One layer of attention over words, types and positions, in a folder as transformers leaves it.

    `ending` holds nodes that make `last_hidden_state` from `mixed`. Its answers are worked out one text at a time.
    `ranks` makes it a cross-encoder with that many logits.
    """

    def __init__(self, folder, *, ranks=False, seed=0, file="model.onnx", ending=None, sees_mask=True):
        random, self.folder = np.random.default_rng(seed), folder
        rows = {"words": len(VOCABULARY), "kinds": 2, "places": LIMIT}
        constants = {name: np.float32(random.standard_normal((count, WIDTH))) for name, count in rows.items()}
        constants |= {"head": np.float32(random.standard_normal((WIDTH, int(ranks) or 1)))}
        constants |= {"one": np.int64(1), "zero": np.int64(0)}
        constants |= {"axis": [1], "unit": np.float32(1), "far": np.float32(1e4 * sees_mask), "soft": np.float32(0.1)}
        nodes = [
            ("Shape", "input_ids", "shape"),
            ("Gather", "shape one", "length"),
            ("Range", "zero length one", "positions"),
            ("Gather", "words input_ids", "w"),
            ("Gather", "kinds token_type_ids", "k"),
            ("Gather", "places positions", "p"),
            ("Sum", "w k p", "x"),
            ("Transpose", "x", "xt", {"perm": [0, 2, 1]}),
            ("MatMul", "x xt", "products"),
            ("Mul", "products soft", "scores"),
            ("Cast", "attention_mask", "mask", {"to": 1}),
            ("Sub", "mask unit", "hidden"),
            ("Mul", "hidden far", "bias"),
            ("Unsqueeze", "bias axis", "biases"),
            ("Add", "scores biases", "masked"),
            ("Softmax", "masked", "shares"),
            ("MatMul", "shares x", "mixed"),
            *(ending or [("Identity", "mixed", "last_hidden_state")]),
        ]
        outputs = {"last_hidden_state": ("FP32", [None, None, WIDTH])}
        if ranks:
            nodes += [("Gather", "last_hidden_state zero", "first", {"axis": 1}), ("MatMul", "first head", "logits")]
            outputs = {"logits": ("FP32", [None, int(ranks)])}
        inputs = dict.fromkeys(["input_ids", "attention_mask", "token_type_ids"], ("INT64", [None, None]))
        used = {name for node in nodes for name in node[1].split()}
        constants = {name: value for name, value in constants.items() if name in used}
        path = models.save_onnx((folder / file).with_suffix(".onnx"), nodes, inputs, outputs, constants)
        self._session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
        if file.endswith(".xml"):
            ov.save_model(ov.Core().read_model(path), folder / file, compress_to_fp16=False)
            path.unlink()
        architecture = "BertForSequenceClassification" if ranks else "BertModel"
        write_json(folder / "config.json", {"architectures": [architecture], "max_position_embeddings": LIMIT})
        write_json(folder / "tokenizer.json", tokenizer_document())

    def with_modules(self, pooling=None, *, after=("Normalize",), max_seq_length=LIMIT, **prompts):
        """Adds the files of sentence-transformers."""
        kinds = enumerate(["Transformer", "Pooling", *after])
        modules = [{"path": f"{index}_{kind}" if index else "", "type": _MODULES + kind} for index, kind in kinds]
        write_json(self.folder / "modules.json", modules)
        write_json(self.folder / "1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})
        write_json(self.folder / "sentence_bert_config.json", {"max_seq_length": max_seq_length})
        write_json(self.folder / "config_sentence_transformers.json", prompts)
        return self

    def run(self, text, limit=None):
        """The vectors of a text's tokens, or a pair's logit."""
        tokens = TOKENIZER.encode(text, padding=None, truncation=limit and Truncation(limit))
        feeds = {"input_ids": tokens.ids, "attention_mask": tokens.attention_mask, "token_type_ids": tokens.type_ids}
        return self._session.run(None, {name: np.int64([values]) for name, values in feeds.items()})[0][0]

    def means(self, texts, limit=None):
        return unit_length([self.run(text, limit).mean(axis=0) for text in texts])

    def scores(self, query, documents, limit=None):
        return 1 / (1 + np.exp(-np.float64([self.run((query, document), limit)[0] for document in documents])))


def unit_length(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5, strict=False)
    assert np.shape(actual) == np.shape(expected)


def answer(server, route, **body):
    reply = server.http.post(route, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def refused(server, route, status=400, **body):
    """The error object."""
    reply = server.http.post(route, json=body)
    assert reply.status_code == status, reply.text
    assert list(reply.json()["error"]) == ["message", "type", "param", "code"]
    return reply.json()["error"]


def embed(server, model, texts, **fields):
    data = answer(server, "/v1/embeddings", model=model, input=texts, **fields)["data"]
    assert [each["index"] for each in data] == list(range(len(data)))
    return np.float32([each["embedding"] for each in data])


def rerank(server, model, query, documents, **fields):
    """The scores, in the order of the documents."""
    results = answer(server, "/v1/rerank", model=model, query=query, documents=documents, **fields)["results"]
    scores = [each["relevance_score"] for each in results]
    assert scores == sorted(scores, reverse=True)
    return np.array([each["relevance_score"] for each in sorted(results, key=lambda each: each["index"])])
