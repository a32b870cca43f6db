"""Files, forms and plain JSON on `.../infer`."""

import base64
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from harness.documents import assert_same_values, values_in
from harness.tabular import FLOWERS, SPECIES, png

BASE64 = base64.b64encode(png("green")).decode()
CUT_FORM = b'--B\r\nContent-Disposition: form-data; name="x"\r\n\r\na\r\n' * 2
ORDER = {"note": "żółć", "unit_price": 2.5, "count": 2}
TOTAL = {"echo": ["żółć"], "same_count": [[2]], "total": [[5]]}


def post(server, target, **options):
    name, mark, query = target.partition("?")
    return server.http.post(f"/v2/models/{name}/infer{mark}{query}", **options)


def typed(content, media_type):
    return {"content": content, "headers": {"content-type": media_type}}


def form(**fields):
    return {"files": {name: (None, str(value)) for name, value in fields.items()}}


def kserve(datatype, data, name="x"):
    return {"inputs": [{"name": name, "datatype": datatype, "shape": [1], "data": data}]}


@pytest.mark.parametrize(
    ("model", "options", "outputs"),
    [
        ("colour", typed(png("green"), "image/png"), {"y": [[0, 255, 0]]}),
        ("colour", typed(png("green"), "application/octet-stream"), {"y": [[0, 255, 0]]}),
        ("colour", {"files": {"file": png("green")}}, {"y": [[0, 255, 0]]}),
        ("colour", {"files": [("x", png("green")), ("x", png("blue"))]}, {"y": [[0, 255, 0], [255, 0, 0]]}),
        ("colour", {"json": {"x": {"b64": BASE64}}}, {"y": [[0, 255, 0]]}),
        ("text", typed("żółć".encode(), "Text/Plain; charset=utf-8"), {"y": ["żółć"]}),
        ("text", typed("a\r\nb\r\n".encode("utf-16"), "text/plain"), {"y": ["a\nb"]}),
        ("text", typed(b'{"a": "inputs"}', "text/plain"), {"y": ['{"a": "inputs"}']}),
        ("text", {"files": {"file": ("review.txt", "é\r\n".encode("utf-8-sig"))}}, {"y": ["é"]}),
        ("text", form(x="12"), {"y": ["12"]}),
        ("text", {"json": {"x": "one"}}, {"y": ["one"]}),
        ("text", {"json": ["one", "two"]}, {"y": ["one", "two"]}),
        ("orders", {"json": ORDER}, TOTAL),
        ("orders", {"json": {name: [value] for name, value in ORDER.items()}}, TOTAL),
        ("orders", form(**ORDER), TOTAL),
        ("add", {"json": {"x": [1, 2]}}, {"y": [[2, 3]]}),
        ("add", {"json": [[1, 2], [3, 4]]}, {"y": [[2, 3], [4, 5]]}),
        ("add", form(x=[1, 2]), {"y": [[2, 3]]}),
        ("echo", {"json": {"a": [1 / 3], "b": "c"}}, {"a": [1 / 3], "b": ["c"]}),
        ("echo", {"files": {"a": b"\xff"}}, {"a": [{"b64": "/w=="}]}),
    ],
)
def test_what_fits_reaches_the_model(server, model, options, outputs):
    assert post(server, model, **options).json() == {"model_name": model, "model_version": "1", "outputs": outputs}


def test_a_stream_takes_a_plain_body_and_gives_its_usual_events(server):
    events = server.http.post("/v2/models/text/infer_stream", **typed(b"wine", "text/plain")).text
    assert json.loads(events.splitlines()[0].removeprefix("data: "))["outputs"][0]["data"] == ["wine"]


def test_records_get_records(server):
    rows = post(server, "orders", json=[ORDER | {"id": 1}, ORDER | {"count": 2**53 + 1, "unit_price": 0}]).json()[
        "rows"
    ]
    assert rows == [
        {"echo": "żółć", "same_count": 2, "total": 5},
        {"echo": "żółć", "same_count": 2**53 + 1, "total": 0},
    ]
    (row,) = post(server, "colour", json=[{"x": {"b64": BASE64}}]).json()["rows"]
    assert row == {"y_blue": 0, "y_green": 255, "y_red: bright": 0}


def test_best_classes_for_any_body(server):
    (best,) = post(server, "colour?top_k=2&softmax=true", **typed(png("red: bright"), "image/png")).json()["classes"]
    assert best == [{"label": "red: bright", "score": 1, "index": 2}, {"label": "blue", "score": 0, "index": 0}]
    tensor = {"name": "measurements", "datatype": "FP32", "shape": [3, 4], "data": FLOWERS}
    for body in ({"inputs": [tensor]}, FLOWERS, [{"measurements": each} for each in FLOWERS]):
        assert [row[0]["label"] for row in post(server, "iris?top_k=1", json=body).json()["classes"]] == SPECIES


@pytest.mark.parametrize("media_type", ["text/plain;charset=UTF-8", "application/octet-stream", "image/png", ""])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_kserve_body_stays_one_whatever_its_type_and_query(server, media_type, encoding):
    body = json.dumps(kserve("BYTES", ["a"])).encode(encoding)
    for target in ("text", "text?trace=1&output=json&output=xml"):
        assert post(server, target, **typed(body, media_type)).json()["outputs"][0]["data"] == ["a"]
    assert "Invalid JSON" in post(server, "text", **typed(body[:-4], media_type)).json()["error"]


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (
            "colour",
            typed(png("green"), "application/x-www-form-urlencoded"),
            "give its type, as in -H 'Content-Type: image/jpeg'",
        ),
        ("colour", typed(b"words", "text/plain"), "is not a JPEG"),
        ("colour", {"json": {"x": "/etc/hostname"}}, "Image parsing failed"),
        ("colour", {"json": [{"x": "/etc/hostname"}]}, "Image parsing failed"),
        ("add", typed(png("green"), "image/png"), "Expected: FP32 (-1,2), as in"),
        ("orders", typed(b"a", "text/plain"), "the inputs are count, note, unit_price. Name each in a form"),
        ("echo", typed(b"a", "text/plain"), "this one declares none"),
        ("text", typed(b"caf\xe9", "text/plain"), "Expected: UTF-8"),
        ("text", typed(b"x\na", "text/csv"), "send a table as a JSON list of records"),
        ("text", typed(b'{"x": "a"}', "text/plain"), "send it as application/json"),
        ("text", {"json": json.dumps(kserve("BYTES", ["a"]))}, "Invalid JSON structure"),
        ("text", typed(CUT_FORM, "multipart/form-data; boundary=B"), "lacks the closing boundary"),
        ("add", {"files": [("x", (None, "1")), ("x", (None, "2"))]}, "Expected: (-1,2); Actual: (2,1)"),
        ("echo", {"json": [{"k" * 201: 1}]}, "Invalid input name"),
        ("echo", {"content": b'{"\\ud800": [NaN]}'}, "Invalid input name"),
        ("text", typed(b"", "text/plain"), "the body is empty"),
        ("text", form(top_k=5), "there is no input 'top_k'"),
        ("text", {"json": {"x": 5}}, "Expected: a string"),
        ("text", {"json": {"instances": ["a"]}}, "or values by the names of the inputs (x)"),
        ("orders", form(**ORDER | {"count": "two"}), "Expected: a number, or numbers as JSON"),
        ("orders", {"json": ORDER | {"count": 2.5}}, "Actual: 2.5; input name: count"),
        ("orders", {"json": ORDER | {"cuont": 2}}, "there is no input 'cuont' (did you mean 'count'?)"),
        ("orders", {"json": [ORDER, ORDER | {"count": "2"}]}, "row 1, column 'count': Expected: a whole number"),
        ("orders", {"json": [ORDER | {"unit_price": None}]}, "row 0, column 'unit_price': it is empty"),
        ("add", {"json": [{"a": 1, "b": 2}]}, "Expected: records with the keys x"),
        ("add?top_k=1&sofmax=1", {"json": [[1, 2]]}, "'sofmax' (did you mean 'softmax'?)"),
        ("add?top_k=0", {"json": [[1, 2]]}, "Invalid top_k"),
        ("add?top_k=1&softmax=maybe", {"json": [[1, 2]]}, "Invalid softmax"),
        ("add?softmax=true", {"json": [[1, 2]]}, "softmax needs top_k"),
        ("add?top_k=2", {"json": [[1, 2]] * 50_001}, "at most 100000 classes"),
        ("colour", {"json": kserve("BYTES", [BASE64])}, "is base64. KServe's requests have no base64; post the file"),
        ("colour", {"json": kserve("BYTES", [f"data:image/png;base64,{BASE64}"])}, "have no base64"),
        ("colour", {"json": kserve("BYTES", [{"b64": BASE64}])}, "have no base64"),
        ("colour", {"json": kserve("FP32", [BASE64])}, "have no base64"),
        ("colour", {"json": kserve("BYTES", BASE64)}, "have no base64"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_does_not_fit_is_told_what_would(server, target, options, message):
    response = post(server, target, **options)
    assert (response.status_code, message in response.json().get("error", "")) == (400, True), response.text


def test_scores_that_cannot_be_ranked_are_a_logged_failure(server):
    assert post(server, "add?top_k=1", content=b"[[1, NaN]]").status_code == 500
    assert "A request to 'add' failed: The classes cannot be ranked" in server.log


NAMES = st.sampled_from(["x", "note", "count", "unit_price", "inputs", "b64", "\ud800"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a", "\ud800", BASE64])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner), max_leaves=8)
RECORD = st.dictionaries(NAMES, VALUES, min_size=1)
# These models answer each value by itself.
ANSWER_TO = {
    "text": lambda value: value,
    "echo": lambda value: value,
    "add": lambda value: float(np.float32(value) + 1),
    "nan_safe": lambda value: 0 if value != value else value,
}


@given(
    model=st.sampled_from(["orders", "colour", "text", "add", "echo", "nan_safe"]),
    document=VALUES | RECORD | st.lists(RECORD, max_size=3),
)
@example(model="text", document=[{"x": "a"}, {"x": ""}])
@example(model="add", document={"x": [["a", "b"]]})
@example(model="add", document={"x": [[0.5, 7]]})
@example(model="nan_safe", document=[1, 3, float("nan")])
def test_no_json_makes_the_server_fail(server, model, document):
    response = post(server, model, content=json.dumps(document))
    assert response.status_code in (200, 400)
    if response.status_code == 200 and model in ANSWER_TO:
        answer = response.json()
        assert_same_values(
            answer.get("rows", answer.get("outputs")), [ANSWER_TO[model](value) for value in values_in(document)]
        )
