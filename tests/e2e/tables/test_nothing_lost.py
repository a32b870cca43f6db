"""`corkage infer` loses no row, index, quote or digit, or else it refuses."""

import csv
import io
import json
import random
from datetime import datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corkage.tools.scoring import csv_quotes
from harness.tabular import saved

BIG = 2**53 + 1
STRAY = 'id,x\n1,good\n2,"Best of the year\n3,fine\n4,a bottle of 12"\n'


def json_rows(printed):
    return [json.loads(line, parse_constant=pytest.fail) for line in printed.splitlines()]


def csv_rows(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


@pytest.mark.parametrize(
    ("name", "text", "flags", "expected"),
    [
        ("a.csv", STRAY, [], "row 3 has a cell in quotes whose lines may as well be rows of their own"),
        ("a.csv", STRAY.replace("Best", "Best,"), [], "row 3 has a cell in quotes"),
        ("a.csv", STRAY.replace("good", '"good"'), [], "row 3 has a cell in quotes"),
        ("a.csv", 'x\n"Best\nfine\n12"\n', [], "row 2 has a cell in quotes"),
        ("a.csv", STRAY, ["--quotes", "none"], ["good", '"Best of the year', "fine", 'a bottle of 12"']),
        ("a.csv", STRAY, ["--quotes", "standard"], ["good", "Best of the year\n3,fine\n4,a bottle of 12"]),
        ("a.csv", 'id,x\n1,"1 Main St\nSpringfield, IL"\n', [], ["1 Main St\nSpringfield, IL"]),
        ("a.csv", 'x,id\n"one\ntwo",1\n', [], ["one\ntwo"]),
        ("a.csv", 'x\n"red, dry"\n"one\ntwo"\n', [], ["red, dry", "one\ntwo"]),
        ("a.csv", 'id,x\n1,"a\nb"\n\n2,"Great" wine\n', [], "row 4 has a quote that is not closed, or text after"),
        ("a.csv", 'id,x\n1,a 12" bottle\n', [], ['a 12" bottle']),
        ("a.tsv", 'id\tx\n1\t"Great" wine\n2\t"Fine"\n', [], ['"Great" wine', '"Fine"']),
        ("a.tsv", 'x\n"Great" wine\n', [], ['"Great" wine']),
        ("a.tsv", 'x\tid\n"Open, he said\t1\nno, thanks\t2\n', [], ['"Open, he said', "no, thanks"]),
        ("a.tsv", 'id\tx\n1\t"Fine"\n2\t"""Great"" wine"\n', [], ["Fine", '"Great" wine']),
        ("a.tsv", 'id\tx\n1\t"Fine"\n2\ta 12" bottle\n', [], ['"Fine"', 'a 12" bottle']),
        ("a.tsv", '"id"\t"x"\n1\t"Fine"\n', [], ["Fine"]),
        ("a.tsv", 'id\tx\n1\t"Fine"\n', [], "the quotes in row 2 may enclose a cell or belong to it"),
        ("a.tsv", STRAY.replace(",", "\t"), [], "the quotes in row 3 may enclose"),
        ("a.csv", "id,x\n1, spoken \n2, words\n", [], [" spoken ", " words"]),
        ("a.csv", "id,x\n,\n1,a\n,\n2,b\n,\n", [], [None, "a", None, "b"]),
        ("a.csv", 'x\na\n\nb\n""\nc\n', [], ["a", None, "b", None, "c"]),
    ],
)
def test_text_is_scored_as_it_was_meant(infer, name, text, flags, expected):
    out, err = infer("text", saved(text, name), "--json", *flags, code=int(isinstance(expected, str)))
    assert expected in err if isinstance(expected, str) else [row["y"] for row in json_rows(out)] == expected


def test_what_may_surprise_is_noted(infer):
    texts = ["+44 20 7946 0958", "@anna", "- dry", "=1+1", "@SUM(A1)", "two\nlines"]
    out, err = infer("nan_safe", saved("id,x\n" + "".join(f'"{each}",1\n' for each in texts) + "Total,6\n"))
    assert [row["id"] for row in csv_rows(out)] == [*texts[:3], "'=1+1", "'@SUM(A1)", "two\nlines", "Total"]
    for note in "an apostrophe in front: 2", "takes several lines, first in row 7", "the last row says 'Total'":
        assert note in err


@pytest.mark.parametrize(
    ("model", "cell"), [("picky", "0xFFFFFFFFFFFFFFFF"), ("picky", "0x10"), ("picky", " 0X10"), ("nan_safe", "1e400")]
)
def test_what_is_no_number_of_the_type_is_refused(infer, model, cell):
    assert "row 3, column 'x': Expected: a" in infer(model, saved(f"id,x\na,1\nb,{cell}\n"), code=1)[1]


def test_the_words_of_pandas_for_an_empty_cell(infer):
    out, _ = infer("nan_safe", saved("id,x\na,None\nb,<NA>\nc,2\n"), "--json")
    assert [(row["x"], row["y"]) for row in json_rows(out)] == [(None, 0), (None, 0), (2, 2)]


def test_a_number_that_the_model_takes_keeps_its_digits(infer):
    printed = ["0.30000000000000004", "0.10000000000000001", "1.000000000000000056e-01", "0.50000000000000000"]
    infer("nan_safe", saved("\n".join(["x", *printed])), "--output", "o.parquet")
    assert pd.read_parquet("o.parquet")["x"].tolist() == list(map(float, printed))
    for cell, in_json in (str(BIG), BIG), ("99999999999999.99", "99999999999999.99"):
        assert csv_rows(infer("nan_safe", saved(f"x\n{cell}\n"))[0])[0]["x"] == cell
        assert json_rows(infer("nan_safe", "rows.csv", "--json")[0])[0]["x"] == in_json
        assert f"Parquet would round {cell}" in infer("nan_safe", "rows.csv", "--output", "o.parquet", code=1)[1]


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(2),
        pd.RangeIndex(100, 102),
        pd.RangeIndex(9, 3, -3, name="id"),
        pd.RangeIndex(2, name="row"),
        pd.Index(["a", "b"], name="y"),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2)]),
    ],
    ids=str,
)
def test_pandas_reads_its_own_columns_back_as_they_were(infer, index):
    columns = {"x": [1.0, 2.0], "id": pd.array([BIG, None]), "kind": pd.Categorical(["b", "a"], ["b", "a"], True)}
    frame = pd.DataFrame(columns | {"month": pd.period_range("2020-01", periods=2, freq="M")}, index)
    frame.attrs = {"source": "cellar"}
    frame.to_parquet("rows.parquet", row_group_size=1 if index.name == "id" else None)
    infer("nan_safe", "rows.parquet", "--output", "o.parquet")
    scored = pd.read_parquet("o.parquet")
    pd.testing.assert_frame_equal(scored.iloc[:, :-1], frame, check_categorical=index.name != "id")
    assert (scored.iloc[:, -1].tolist(), scored.attrs) == ([1, 2], frame.attrs)


def test_an_index_reaches_every_format_beside_numbered_columns(infer):
    pd.DataFrame([[1, 2], [3, 4]], pd.RangeIndex(100, 102, name="id")).to_parquet("rows.parquet")
    assert [row["id"] for row in csv_rows(infer("add", "rows.parquet")[0])] == ["100", "101"]
    infer("add", "rows.parquet", "--output", "o.parquet")
    assert pd.read_parquet("o.parquet")["y_1"].to_dict() == {100: 3, 101: 5}


def test_a_distant_time_of_sparks_stays_what_it_is(infer):
    table = pa.table({"x": [1], "until": [datetime(9999, 12, 31)]})
    pq.write_table(table, "rows.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert csv_rows(infer("nan_safe", "rows.parquet")[0])[0]["until"].startswith("9999-12-31 00:00:00")


def test_json_is_json_and_holds_bytes(infer):
    columns = {"nan": np.nan, "far": [-np.inf, np.nan], "raw": b"\0\xff", "sum": Decimal("12345678901234567.89")}
    pq.write_table(pa.Table.from_pylist([{"x": 1, **columns}]), "rows.parquet")
    expected = {"nan": None, "far": ["-Infinity", None], "raw": {"b64": "AP8="}, "sum": "12345678901234567.89"}
    assert json_rows(infer("nan_safe", "rows.parquet", "--json")[0]) == [{"x": 1, **expected, "y": 1}]
    np.savez("odd.npz", numbers=[np.nan, np.inf], raw=[b"\0\xff"])
    (answer,) = json_rows(infer("echo", "odd.npz", "--json")[0])
    assert answer == {"numbers": [None, "Infinity"], "raw": [{"b64": "AP8="}]}


def test_a_saved_answer_is_whole(infer):
    np.savez("named.npz", allow=[1])
    infer("file", "named.npz", "--output", "o.npz")
    assert np.load("o.npz")["file"].tolist() == [1]
    assert "would drop the zero bytes" in infer("text", saved("abc\0", "a.txt"), "--output", "o.npz", code=1)[1]
    assert "'x' is given twice" in infer("text", "x=a.txt", "x=a.txt", code=1)[1]


@pytest.mark.parametrize(
    ("model", "values", "is_lost"),
    [
        ("nan_safe", [0.1, 1e-300], False),
        ("nan_safe", [2**24, 3], False),
        ("half", [0.5, 2048], False),
        ("nan_safe", [2**24 + 1], True),
        ("nan_safe", [1e-300], True),
        ("half", [0.1], True),
    ],
)
def test_an_array_is_converted_only_within_the_rounding_of_fp32(infer, model, values, is_lost):
    np.save("x.npy", values)
    assert ("would change as FP" in infer(model, "x.npy", code=int(is_lost))[1]) == is_lost


def test_a_cell_is_whole_wherever_a_piece_of_the_file_ends(infer, monkeypatch):
    texts = ["a\r\nb", "\ufeffc", None, 'd"'] * 3
    saved("id,x\r\n" + '1,"a\r\nb"\r\n\ufeff,\ufeffc\r\n,\r\n3,"d"""\r\n' * 3)
    for size in range(8, 20):
        monkeypatch.setattr(csv_quotes, "BLOCK_CHARACTERS", size)
        rows = json_rows(infer("text", "rows.csv", "--json")[0])
        assert [(row["id"], row["y"]) for row in rows] == list(zip(["1", "\ufeff", "", "3"] * 3, texts, strict=True))
    assert "row 14 has a quote" in infer("text", saved(Path("rows.csv").read_text() + '4,"e" f'), code=1)[1]


BITS = ['"', '""', ",", ";", "\t", "|", " ", "\n", "\r\n", "'", "\\", "a", "żó", "007", "1,5", "NA", "\u2028", str(BIG)]


def random_row(choose):
    copied, note, last = ("".join(choose.choices(BITS, k=choose.randrange(5))) for _ in range(3))
    price, count = choose.uniform(-1, 1) * 10 ** choose.randrange(-20, 20), choose.randrange(-(2**63), 2**63)
    return {"copied": copied, "note": note, "unit_price": price, "count": count, "last": last}


def written(rows, source):
    """The file's name, and the rows that it holds."""
    if source == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), "rows.parquet", row_group_size=3)
        return "rows.parquet", rows
    if source == "plain":
        flat = str.maketrans("\t\r\n", "   ")
        rows = [{k: v.translate(flat) if isinstance(v, str) else v for k, v in row.items()} for row in rows]
        lines = ["\t".join(map(str, cells)) + "\n" for cells in (rows[0], *(row.values() for row in rows))]
        return saved("".join(lines), "rows.tsv"), rows
    writer = csv.DictWriter(text := io.StringIO(), rows[0], delimiter="," if source == "csv" else "\t")
    writer.writeheader()
    writer.writerows(rows)
    return saved(text.getvalue(), f"rows.{source}"), rows


@pytest.mark.parametrize("output", ["csv", "json", "parquet"])
@pytest.mark.parametrize("source", ["csv", "tsv", "plain", "parquet"])
def test_every_row_and_every_copied_cell_survives(infer, source, output):
    choose = random.Random(f"{source} {output}")
    for _ in range(10):
        name, rows = written([random_row(choose) for _ in range(choose.randint(1, 20))], source)
        # Plain TSV may be the very text that a program which quotes would write, and then only its user can tell.
        flags = ["--quotes", "none"] * (source == "plain") + ["--batch_size", choose.randint(3, 9)]
        out, _ = infer("orders", name, *flags, *(["--json"] if output == "json" else ["--output", f"o.{output}"]))
        if output == "csv":
            scored = csv_rows(Path("o.csv").read_bytes().decode())
            scored = [row | {k: type(rows[0][k])(row[k]) for k in ("unit_price", "count")} for row in scored]
        else:
            scored = json_rows(out) if output == "json" else pq.read_table("o.parquet").to_pylist()
        assert [{key: row[key] for key in rows[0]} for row in scored] == rows
        assert [(row["echo"], int(row["same_count"])) for row in scored] == [(r["note"], r["count"]) for r in rows]
