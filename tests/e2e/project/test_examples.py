import cv2
import numpy as np
import onnxruntime
import pytest
from sklearn.datasets import load_digits
from tokenizers import Tokenizer

from harness import hub
from harness.calls import BOTH_PROTOCOLS, flat_json, grpc_raw, grpc_request, refusal, strings
from harness.handlers import Stream, event_stream
from harness.server import ROOT, Server

EXAMPLES = ROOT / "examples"


def test_embeddings_equal_those_made_in_process():
    session = onnxruntime.InferenceSession(
        hub.download(hub.MINILM, "onnx/model.onnx"), providers=["CPUExecutionProvider"]
    )
    tokenizer = Tokenizer.from_file(str(hub.download(hub.MINILM, "tokenizer.json"))).compile()
    texts = ["A glass of red wine.", "Some claret, please", "The compiler rejected my żółć program at once."]

    def embed(text):
        ids = np.array([tokenizer.encode(text, padding=None).ids], np.int64)
        mean = session.run(None, {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids})[0][
            0
        ].mean(0)
        return mean / np.linalg.norm(mean)

    with Server("--config_path", EXAMPLES / "embeddings/config.json") as server:
        assert server.get("/v2/models/embed")["outputs"] == [
            {"name": "embedding", "datatype": "FP32", "shape": [-1, 384]}
        ]
        is_exact = server.runtime("minilm")["properties"]["INFERENCE_PRECISION_HINT"] == "f32"
        for call in (flat_json, *BOTH_PROTOCOLS):
            wine, claret, compiler = embeddings = call(server, "embed", {"text": strings(*texts)})["embedding"]
            np.testing.assert_allclose(embeddings, list(map(embed, texts)), atol=1e-5 if is_exact else 1e-2)
            assert wine @ claret > wine @ compiler


@pytest.fixture(scope="module")
def digits_server():
    with Server("--config_path", EXAMPLES / "digits/config.json") as server:
        yield server


def page_of(count):
    """Held-out digits that run 0, 1, 2, ..., enlarged and set in a row."""
    page = np.zeros((60, 48 * count + 20), np.uint8)
    for index, image in enumerate(load_digits().images[10 : 10 + count]):
        top, left = 10 + index % 2 * 8, 10 + 48 * index
        page[top : top + 32, left : left + 32] = np.kron(image * 255 / 16, np.ones((4, 4)))
    return page


@pytest.mark.parametrize("count", [1, 5])
def test_digits_are_found_cropped_and_read(digits_server, count):
    page = page_of(count)
    for call in BOTH_PROTOCOLS:
        for sent in (page[None, :, :, None], strings(cv2.imencode(".png", page)[1].tobytes())):
            answer = call(digits_server, "read_digits", {"page": sent})
            assert answer["digits"].tolist() == [[digit] for digit in range(count)]
            assert (answer["boxes"][:, 0] // 48).tolist() == list(range(count))


def test_an_empty_page_has_no_branches(digits_server):
    assert refusal(grpc_raw, digits_server, "read_digits", {"page": page_of(0)[None, :, :, None]}).status == "ABORTED"


def test_primes_stream_on_both_protocols():
    count = {"count": np.array([5])}
    with Server("--model_name", "primes", "--model_path", EXAMPLES / "streaming") as server:
        with Stream(server) as stream:
            stream.send(grpc_request("primes", count))
            assert [outputs["prime"][0] for outputs, *_ in stream.rest()] == [2, 3, 5, 7, 11]
        with event_stream(server, "primes", count) as (_, events):
            assert [output["data"][0] for _, event in events for output in event["outputs"]] == [2, 3, 5, 7, 11]
