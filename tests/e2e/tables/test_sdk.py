"""Tables and classes in the SDK."""

import asyncio
import re
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corkage_client import AsyncClient, Client, InvalidRequest, ScoredClass, ServerFailure
from harness import models
from harness.tabular import FLOWERS, SPECIES, png

KINDS = {
    "pandas": (pd.DataFrame, lambda table: table.to_dict("list")),
    "nullable": (
        lambda columns: pd.DataFrame({k: pd.array(v) for k, v in columns.items()}),
        lambda t: t.to_dict("list"),
    ),
    "polars": (pl.DataFrame, lambda table: table.to_dict(as_series=False)),
    "arrow": (pa.table, pa.Table.to_pydict),
    "batch": (pa.record_batch, pa.RecordBatch.to_pydict),
    "records": (lambda columns: pa.table(columns).to_pylist(), lambda rows: pa.Table.from_pylist(rows).to_pydict()),
}
ORDERS = {"id": ["a", "b"], "COUNT": [2**53 + 1, 3], " Unit price": [0.0, 2.5], "note": ["żółć", ""]}
every_kind = pytest.mark.parametrize(("make", "read"), KINDS.values(), ids=KINDS)


@pytest.fixture(scope="module", params=["http", "grpc"])
def client(request, server):
    with Client(f"{request.param}://{server.rest_address if request.param == 'http' else server.grpc_address}") as made:
        yield made


@every_kind
def test_columns_go_to_the_inputs_of_their_names(client, make, read):
    answer = client.infer_table("orders", table := make(ORDERS))
    assert type(answer) is type(table)
    assert read(answer) == {"echo": ["żółć", ""], "same_count": [2**53 + 1, 3], "total": [0, 7.5]}
    outputs = client.infer("orders", table)
    assert (outputs["echo"].tolist(), outputs["total"].tolist()) == (["żółć".encode(), b""], [[0], [7.5]])


@every_kind
def test_a_matrix_takes_columns_in_order_and_classes_are_named(client, make, read):
    columns = dict(zip("dcba", map(list, zip(*FLOWERS, strict=True)), strict=True))
    expected = client.infer("iris", FLOWERS)["probabilities"]
    answer = read(client.infer_table("iris", make(columns)))
    assert list(answer) == ["species", *(f"probabilities_{name}" for name in sorted(SPECIES))]
    assert (answer["species"], answer["probabilities_virginica"]) == (SPECIES, expected[:, 2].tolist())

    shuffled = make({"id": [1, 2, 3]} | dict(sorted(columns.items())))
    best = read(client.infer_table("iris", shuffled, columns=list("dcba"), top_k=2, batch_size=2))
    assert (list(best), best["class_1"]) == (["class_1", "score_1", "class_2", "score_2"], SPECIES)
    with pytest.raises(InvalidRequest, match=r"takes 4 columns, in order, and there are 5: 'id', 'a'.*with columns="):
        client.infer_table("iris", shuffled)


@every_kind
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"COUNT": [1.0, 2.5]}, "row 1, column 'COUNT': Expected: a whole number that fits INT64; Actual: 2.5"),
        ({"COUNT": [1, None]}, "row 1, column 'COUNT': Expected: a whole number that fits INT64; Actual: it is empty"),
        ({"COUNT": [1.0, 2.0**53]}, "row 1, column 'COUNT': Expected: a whole number"),
        ({"COUNT": ["1", "2"]}, "row 0, column 'COUNT': Expected: a whole number that fits INT64; Actual: '1'"),
        ({"note": ["a", None]}, "row 1, column 'note': Expected: text; Actual: it is empty"),
        ({"note": [4, 5]}, "row 0, column 'note': Expected: text; Actual: 4"),
        ({" Unit price": [1.5, None]}, "row 1, column ' Unit price': it is empty, and the model answers that with NaN"),
        ({"Count": [1, 2]}, "several columns could be 'count': 'COUNT', 'Count'"),
    ],
)
def test_a_bad_cell_is_named(client, make, read, change, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        client.infer_table("orders", make(ORDERS | change))


def test_pandas_keeps_its_index_and_names_rows_by_it(client):
    frame = pd.DataFrame({"x": [True, False], "y": pd.Categorical([3, 4])}, index=["first", "second"])
    assert frame.join(client.infer_table("add", frame)).loc["second"].tolist() == [False, 4, 1, 5]
    with pytest.raises(
        InvalidRequest, match=r"row 'second', column 'y': Expected: a number that fits FP32; Actual: 1e\+99"
    ):
        client.infer("add", frame.assign(y=[1, 1e99]))
    with pytest.raises(InvalidRequest, match=r"row 'first', column 'y': .* Actual: '2026-01-01"):
        client.infer("add", frame.assign(y=pd.Timestamp("2026-01-01")))
    assert list(client.infer_table("add", frame[:0])) == ["y_0", "y_1"]
    for names in (["X", "x "], [pd.NA, 1]):
        assert client.infer("add", pd.DataFrame([[1, 2]], columns=names))["y"].tolist() == [[2, 3]]
    with pytest.raises(InvalidRequest, match="row 0, column 2: it is empty"):
        client.infer_table("iris", pd.DataFrame([[7, 3, np.nan, 2]]), outputs=["species"])


def test_records_may_hold_lists_files_and_decimals(client, tmp_path):
    assert client.infer_table("iris", [{"id": 1, "measurements": FLOWERS[1]}])[0]["species"] == "virginica"
    assert client.infer_table("add", [{"a": Decimal("1.5"), "b": 2}, {"b": 4, "a": 3}])[1] == {"y_0": 4, "y_1": 5}
    (tmp_path / "a.png").write_bytes(png("green"))
    assert client.infer_table("colour", [{"file": tmp_path / "a.png"}], top_k=1) == [
        {"class_1": "green", "score_1": 255}
    ]
    assert client.infer_table("echo", [{"a": 1, "b": "x", "c": 0.5}]) == [{"a": 1, "b": "x", "c": 0.5}]
    for records, message in [
        ([{"a": 1, "b": 2}, {"a": 1}], "row 1, column 'b': the record has no such key"),
        ([{"x": [1, 2]}, {"x": [1]}], "row 1, column 'x': Expected: the shape (2,), as in the first row; Actual: (1,)"),
        ([{"x": [1, 2]}, {"x": [1, "a"]}], "row 1, column 'x': Expected: a number that fits FP32; Actual: 'a'"),
        ([{"a": 1, "b": 2}, [1, 2]], "row 1 is a list"),
    ]:
        with pytest.raises(InvalidRequest, match=re.escape(message)):
            client.infer_table("add", records)
    with pytest.raises(
        InvalidRequest, match="no column is called 'count', which is an input of the model; it has 'note'"
    ):
        client.infer("orders", [{"note": "a"}])


def test_a_number_arrives_exactly_or_not_at_all(client):
    big = 2**53 + 1
    wide = pl.DataFrame(ORDERS, schema_overrides={"COUNT": pl.Int128})
    assert client.infer_table("orders", wide)["same_count"].to_list() == [big, 3]
    lists = pl.DataFrame({"x": [[1, 2]]}, {"x": pl.List(pl.Int128)})
    assert client.infer_table("add", lists).rows() == [(2, 3)]
    for cells in [np.int64(big), 1], [2**64 - 1, 1]:
        assert client.infer_table("echo", [{"a": cell} for cell in cells]) == [{"a": cell} for cell in cells]
    spans = [np.timedelta64(1, "D"), np.timedelta64(1, "s")]
    for model, table in [
        ("orders", wide.with_columns(pl.col("COUNT") * 2**20)),
        ("nan_safe", [{"x": span} for span in spans]),
        ("nan_safe", pd.DataFrame({"x": pd.Series(spans, dtype=object)})),
        ("add", [{"x": np.array([1, 2], "m8[ns]")}, {"x": [1, 2]}]),
        ("nan_safe", [{"x": Decimal("1e400")}]),
        ("echo", [{"a": 0.5}, {"a": big}]),
    ]:
        with pytest.raises(InvalidRequest, match="Invalid cell - row 0, column"):
            client.infer_table(model, table)
    with pytest.raises(InvalidRequest, match=r"1\.5 does not fit INT64"):
        client.infer("picky", [big, 1.5])
    with pytest.raises(InvalidRequest, match="some of its values are masked"):
        client.infer("nan_safe", np.ma.masked_equal(np.float32([1, -999]), -999))


def test_a_model_that_copes_gets_nan_for_an_empty_cell(client):
    assert client.infer_table("nan_safe", [{"x": None}, {"x": 2}]) == [{"y": 0}, {"y": 2}]


@settings(max_examples=20)
@given(rows=st.integers(1, 20), batch_size=st.none() | st.integers(1, 7), model=st.sampled_from(["add", "threes"]))
def test_rows_keep_their_order_whatever_the_batches(client, rows, batch_size, model):
    x = np.arange(2 * rows).reshape(rows, 2)
    assert np.array_equal(client.infer_table(model, pd.DataFrame(x), batch_size=batch_size), x + 1)


def test_one_version_answers_a_whole_table(client):
    assert client.infer_table("split", pd.DataFrame({"x": [0] * 40}), batch_size=1)["y"].nunique() == 1


def test_best_classes(client, server):
    (best,) = client.classify("colour", png("red: bright"), top_k=2)
    assert best == [ScoredClass("red: bright", 255, 2), ScoredClass("blue", 0, 0)]
    # Each of these also has an output with its best class.
    assert [row[0].label for row in client.classify("iris", FLOWERS)] == SPECIES
    assert [row[0].label for row in client.classify("binary", [[0], [3]])] == ["7", "9"]
    assert client.infer("iris", FLOWERS[:1], top_k=1)["probabilities"].tolist() == [b"0.984703:0:setosa"]

    ((first, second),) = client.classify("add", [[1000, 1000 + np.log(3)]], softmax=True)
    assert (first.label, [first.score, second.score]) == ("1", pytest.approx([0.75, 0.25], abs=1e-4))
    both = {"a": [[1, 5]], "b": [[1, 9]]}
    assert client.classify("pair", both, output="difference")[0][0].index == 0

    async def classify():
        async with AsyncClient(f"http://{server.rest_address}") as other:
            return await other.classify("iris", pl.DataFrame(FLOWERS, orient="row"), top_k=1)

    assert [row[0].label for row in asyncio.run(classify())] == SPECIES


@pytest.mark.parametrize(
    ("model", "inputs", "options", "error", "message"),
    [
        ("pair", {"a": [[1, 5]], "b": [[1, 9]]}, {}, InvalidRequest, "choose an output: difference, sum"),
        ("mislabelled", [[1, 2, 3, 4]], {}, InvalidRequest, "the model has 3 labels, but 'y' has 4 scores"),
        ("nan_safe", [1, 2], {}, InvalidRequest, "No output is one with a row of scores"),
        ("add", [[1, 2]], {"output": "z"}, InvalidRequest, "'z' is no output with a row of scores"),
        ("add", [[1, 2]], {"top_k": 0}, InvalidRequest, "Invalid top_k"),
        ("add", [[1, np.nan]], {}, ServerFailure, "the model gave NaN"),
    ],
)
def test_classes_that_would_be_wrong_are_refused(client, model, inputs, options, error, message):
    with pytest.raises(error, match=message):
        client.classify(model, inputs, **options)


def test_labels_and_inputs_follow_a_reload(unpolled, tmp_path):
    with Client(f"http://{unpolled.server.rest_address}") as client:
        for labels in (["a", "b"], ["c", "d"], ["e", "e", "f"]):
            (tmp_path / "labels.txt").write_text("\n".join(labels))
            unpolled.serve(m={"base_path": models.adder(tmp_path / "m.onnx", shape=[None, len(labels)])})
            (row,) = client.infer_table("m", [dict.fromkeys(range(len(labels)), 0)])
            assert [name[2] for name in row] == labels


def test_the_client_imports_no_library_for_tables():
    program = "import sys, corkage_client; print({'pandas', 'polars', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program]) == b"set()\n"
