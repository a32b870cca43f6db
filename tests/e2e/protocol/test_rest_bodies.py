"""The binary extension and compression."""

import gzip
import json
import zlib

import numpy as np
import pytest

from harness.calls import HEADER_LENGTH, assert_same_bits, infer_path, post, read_rest

ROW = np.float32([[1, 2, 3, 4]])
HEAD = {"name": "x", "datatype": "FP32", "shape": [1, 4]}
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress}


def binary_json(size=16, **head):
    entry = HEAD | head | {"parameters": {"binary_data_size": size}}
    return json.dumps({"inputs": [entry], "parameters": {"binary_data_output": True}}).encode()


def test_binary_and_json_tensors_mix_both_ways(server):
    head = {"datatype": "FP32", "shape": [1, 2]}
    document = {
        "id": "żółć",
        "inputs": [head | {"name": "a", "data": [5, 7]}, head | {"name": "b", "parameters": {"binary_data_size": 8}}],
        "parameters": {"binary_data_output": True},
        "outputs": [{"name": "sum", "parameters": {"binary_data": False}}, {"name": "difference"}],
    }
    reply = post(server, "pair", document, np.float32([1, 2]).tobytes())
    length = int(reply.headers[HEADER_LENGTH])
    assert reply.headers["content-type"] == "application/octet-stream"
    assert json.loads(reply.content[:length]) == {
        "model_name": "pair",
        "model_version": "1",
        "id": "żółć",
        "outputs": [
            head | {"name": "sum", "data": [6, 9]},
            head | {"name": "difference", "parameters": {"binary_data_size": 8}},
        ],
    }
    assert reply.content[length:] == np.float32([4, 5]).tobytes()


def test_the_size_may_be_left_out(server):
    assert read_rest(post(server, "add", {"inputs": [HEAD]}, ROW.tobytes()))["y"].tolist() == [[2, 3, 4, 5]]


def test_a_body_with_no_json_at_all(server):
    reply = server.http.post(infer_path("add"), content=ROW.tobytes() * 2, headers={HEADER_LENGTH: "0"})
    assert read_rest(reply)["y"].tolist() == [[2, 3, 4, 5]] * 2
    assert server.http.post(infer_path("pair"), content=b"", headers={HEADER_LENGTH: "0"}).status_code == 400


@pytest.mark.parametrize(
    ("header", "size", "tail", "expected"),
    [
        (None, 16, 16, "Expected: {length}, the JSON's length; Actual: no such header"),
        (None, 16, 0, "Expected: 16 bytes; Actual: no Inference-Header-Content-Length header"),
        (-1, 16, 16, "Expected: {length}, the JSON's length; Actual: {header}"),
        (+1, 16, 16, "Expected: {length}, the JSON's length; Actual: {header}"),
        (+17, 16, 16, "Expected: at most the body's {body} bytes; Actual: {header}"),
        (0, 15, 15, "Expected: 16 bytes for FP32 (1,4); Actual: 15 bytes"),
        (0, 16, 12, "Expected: 16 bytes; Actual: 12 left"),
        (0, 16, 20, "Expected: 16 bytes after the JSON; Actual: 20"),
        (0, -4, 16, "Expected: -4 bytes"),
    ],
)
def test_wrong_lengths_are_told_with_the_right_ones(server, header, size, tail, expected):
    text = binary_json(size)
    headers = {} if header is None else {HEADER_LENGTH: str(len(text) + header)}
    reply = server.http.post(infer_path("add"), content=text + b"\1" * tail, headers=headers)
    assert reply.status_code == 400
    assert expected.format(length=len(text), header=len(text) + (header or 0), body=len(text) + tail) in reply.text


@pytest.mark.parametrize("value", ["-1", "abc", "", "1.5", "9" * 5000])
def test_a_header_that_is_not_a_length(server, value):
    assert server.http.post(infer_path("add"), content=b"{}", headers={HEADER_LENGTH: value}).status_code == 400


@pytest.mark.parametrize("coding", COMPRESSORS)
@pytest.mark.parametrize("x", [ROW, np.zeros((4, 2**20), "f"), np.random.default_rng(0).random((4, 2**16), "f")])
def test_compression_both_ways(server, coding, x):
    text = binary_json(x.nbytes, shape=x.shape)
    headers = {HEADER_LENGTH: str(len(text)), "content-encoding": coding, "accept-encoding": coding}
    reply = server.http.post(infer_path("FP32"), content=COMPRESSORS[coding](text + x.tobytes()), headers=headers)
    assert reply.headers["content-encoding"] == coding
    assert int(reply.headers["content-length"]) == reply.num_bytes_downloaded
    assert_same_bits(read_rest(reply)["y"], x)


@pytest.mark.parametrize(
    ("accepted", "coding"),
    [("gzip, deflate", None), ("br", None), ("gzip;q=0", None), ("br, gzip, identity;q=0", "gzip"), ("GZIP", "gzip")],
)
def test_replies_are_compressed_only_on_purpose(server, accepted, coding):
    document = {"inputs": [HEAD | {"data": [1, 2, 3, 4]}]}
    reply = server.http.post(infer_path("add"), json=document, headers={"accept-encoding": accepted})
    assert (reply.status_code, reply.headers.get("content-encoding")) == (200, coding)


NOISE = np.random.default_rng(0).random((4, 2**16), "f")
MASK = (np.arange(2**18, dtype="f") // 300 % 2).reshape(4, -1)


@pytest.mark.parametrize("is_binary", [True, False], ids=["binary", "JSON"])
@pytest.mark.parametrize(
    ("x", "agent", "coding"),
    [
        (NOISE, "Go-http-client/1.1", None),
        (NOISE, "a program's own name", None),
        (np.concatenate([MASK[:1], NOISE]), "okhttp/4.12.0", None),
        (MASK[:, :100], "Go-http-client/1.1", None),
        (MASK, "Go-http-client/1.1", "gzip"),
        (NOISE, "libcurl-agent/1.0", "gzip"),
    ],
)
def test_gzip_that_a_library_offers_unasked_is_used_only_where_it_pays(server, is_binary, x, agent, coding):
    text = binary_json(x.nbytes, shape=x.shape).replace(b"true", b"true" if is_binary else b"false")
    headers = {HEADER_LENGTH: str(len(text)), "accept-encoding": "gzip", "user-agent": agent}
    reply = server.http.post(infer_path("FP32"), content=text + x.tobytes(), headers=headers)
    assert reply.headers.get("content-encoding") == coding
    assert_same_bits(read_rest(reply)["y"], x)


@pytest.mark.parametrize(
    ("coding", "body", "status"),
    [
        ("gzip", gzip.compress(bytes(2**26)), 413),
        ("gzip", b"{}", 400),
        ("gzip", gzip.compress(b"{}")[:-3], 400),
        ("gzip", gzip.compress(b"{}") + b"more", 400),
        ("br", b"{}", 400),
    ],
    ids=["expands past the cap", "not gzip", "cut off", "followed by more", "unknown"],
)
def test_bad_compression(server, coding, body, status):
    headers = {"content-encoding": coding, HEADER_LENGTH: "2"}
    assert server.http.post(infer_path("add"), content=body, headers=headers).status_code == status


def test_a_chunked_body(server):
    x = np.random.default_rng(0).random((4, 2**16), "f")
    text = binary_json(x.nbytes, shape=x.shape)
    reply = server.http.post(
        infer_path("FP32"), content=iter([text, x.tobytes()]), headers={HEADER_LENGTH: str(len(text))}
    )
    assert_same_bits(read_rest(reply)["y"], x)
    assert server.http.post(infer_path("add"), content=iter([b" " * 2**20] * 9)).status_code == 413


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_json_as_editors_and_shells_save_it(server, encoding):
    text = json.dumps({"inputs": [HEAD | {"data": [1, 2, 3, 4]}]}, indent=2).replace("\n", "\r\n")
    assert read_rest(server.http.post(infer_path("add"), content=text.encode(encoding)))["y"].tolist() == [[2, 3, 4, 5]]
    refused = server.http.post(infer_path("add"), content=text.encode("utf-16"))
    assert (refused.status_code, "UTF-8" in refused.text) == (400, True)


@pytest.mark.parametrize(
    ("content", "charset", "expected"),
    [
        (b"a\0b\0", "", {"outputs": {"y": [["a\0b\0"]]}}),
        (b"\0a", "; charset=utf-8", {"outputs": {"y": [["\0a"]]}}),
        (b"a\0b\0", "; charset=UTF-16LE", {"outputs": {"y": [["ab"]]}}),
        ("Ã©".encode("latin-1"), '; Charset="ISO-8859-1"', {"outputs": {"y": [["Ã©"]]}}),
        (b"\xe9", "; charset=us-ascii", {"error": "Invalid text - Expected: us-ascii; Actual: other bytes"}),
        (b"a", "; charset=punycode", {"error": "Invalid charset - Expected: one such as UTF-8; Actual: 'punycode'"}),
        (b"a", "; charset=zlib", {"error": "Invalid charset - Expected: one such as UTF-8; Actual: 'zlib'"}),
    ],
)
def test_a_text_is_utf_8_unless_it_declares_another_charset(server, content, charset, expected):
    reply = server.http.post(
        "/v2/models/BYTES/infer", content=content, headers={"content-type": f"text/plain{charset}"}
    )
    assert expected.items() <= reply.json().items()
