"""`corkage infer` with a CSV file, a Parquet file or a folder."""

import csv
import io
import json
import os
import pty
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from harness.server import CORKAGE
from harness.tabular import COLOURS, FLOWERS, SPECIES, png, saved

CLEAN = 'note,unit_price,count\n"żółć, ""dry""",1234.5,2\nplain,-0.25,1000\n'
ANSWERS = [('żółć, "dry"', 2469, 2), ("plain", -250, 1000)]
AS_SAVED = {
    "semicolons": 'note;unit_price;count\r\n"żółć, ""dry""";1234,5;2\r\nplain;-0,25;1000\r\n',
    "thousands": 'note;unit_price;count\n"żółć, ""dry""";1.234,5;2\nplain;\N{MINUS SIGN}0,25;1.000\n',
    "grouped": 'note,unit_price,count\n"żółć, ""dry""","1,234.50",2.0\nplain,-2.5e-1,"1,000"\n',
    "spaces": 'note\tunit_price\tcount\n"żółć, ""dry"""\t1\xa0234,5\t +2\nplain\t-0,25\t1 000',
    "quoted commas": 'note,unit_price,count\r"żółć, ""dry""","1234,5",2\rplain,"-0,25",1000\r',
    "padded": 'count;note;unit_price\n2; "żółć, ""dry"""; 1234.5\n1000; plain; -0.25\n',
    "padded header": 'count, note, unit_price\n2,"żółć, ""dry""", 1234.5\n1000, plain, -0.25\n',
    "header": 'Count,ID,NOTE,Unit Price,\n2,7,"żółć, ""dry""",1234.5,\n1000,8,plain,-0.25,\n',
    "empty rows": '\nnote,unit_price,count\n\n"żółć, ""dry""",1234.5,2\n\n  \nplain,-0.25,1000\n,,\n\n',
    "title": f'sep=,\n"Orders,\nof 2026",,\nExported,today\n,,\n{CLEAN}',
}


def answers(printed):
    return [(row["echo"], row["total"], row["same_count"]) for row in map(json.loads, printed.splitlines())]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", [CLEAN, *AS_SAVED.values()], ids=["clean", *AS_SAVED])
def test_a_file_as_a_spreadsheet_saves_it(infer, text, encoding):
    assert answers(infer("orders", saved(text, encoding=encoding), "--json")[0]) == ANSWERS


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("a,b\n1.5,2\n3,4\n", "the input 'x' takes the columns, in this order, a, b"),
        ("1,5;2\n3;4\n", "row 1 holds numbers, so it is taken as data"),
        (",0,1\n0,1.5,2\n1,3,4\n", "in this order, 0, 1"),
        ("Measured;\n;\nx;y\n1,5;2\n3;4\n", "the table starts at row 3"),
        ("a, b\n1.5, 2\n3, 4\n", "in this order"),
    ],
)
def test_a_matrix_with_or_without_a_header(infer, text, note):
    out, err = infer("add", saved(text), "--json")
    assert [(row["y_0"], row["y_1"]) for row in map(json.loads, out.splitlines())] == [(2.5, 3), (4, 5)]
    assert note in err


@pytest.mark.parametrize(
    ("model", "text", "flags", "expected"),
    [
        ("add", "5,6\n9,8\n2,1\n3,4\n", ["--columns", "1,2"], [6, 10, 3, 4]),
        ("add", "5,6,a\n9,8,b\n", ["--columns", "2,1"], [7, 9]),
        ("add", "1 200,6\n9,8\n", [], [1201, 10]),
        ("nan_safe", "NA\n2\n", [], [0, 2]),
        (
            "add",
            "0,1\n9,8\n",
            [],
            "row 1 counts from 0, and may be a header or data; give the header's row with --header",
        ),
        ("add", "0,1\n9,8\n", ["--header", 0], [1, 10]),
        ("add", "0,1\n9,8\n", ["--header", 1], [10]),
        (
            "text",
            "id,comment\n1,good\ntwo,x\n3,bad\n",
            [],
            "row 3 has the names of a header, but comes after other rows",
        ),
        ("text", "Reviews\n\nreview\ngood\n", [], "row 1 may be the header or data"),
        ("text", "Reviews\n\nreview\ngood\n", ["--header", 3], ["good"]),
        ("text", "Reviews\n\nx\ngood\n", [], ["good"]),
        ("text", "good\nbad\n", ["--header", 0], ["good", "bad"]),
        ("text", "good\nbad\n", [], "row 1 may be the header or data"),
        ("text", "review\nbad\n", ["--columns", "review"], ["bad"]),
        ("text", "id,comment\n1,good\n\ntwo,x\n3,bad\n", [], "row 4 has the names of a header"),
        ("add", "1.5,n.a.\n3,4\n", [], "row 1 may be the header or data"),
        ("add", "7\n1,2\n3,4\n", [], "the rows above row 2 may be a title or part of the table"),
        ("add", "a,,\nb,1,2\nc,3,4\n", ["--columns", "2,3"], "the rows above row 2 may be a title"),
        ("add", "a,b\n1,5,2\n3,5,4\n", [], "the rows above row 2 may be a title"),
    ],
)
def test_no_row_is_lost_to_a_guess_at_the_header(infer, model, text, flags, expected):
    out, err = infer(model, saved(text), "--json", *flags, code=int(isinstance(expected, str)))
    rows = map(json.loads, out.splitlines())
    assert expected in err if isinstance(expected, str) else [row.get("y", row.get("y_0")) for row in rows] == expected


def test_an_empty_cell_is_found_though_only_the_label_is_asked_for(infer):
    _, err = infer("iris", saved("a,b,c,d\n1,1,1,1\n7,3,,2.5\n"), "--outputs", "species", code=1)
    assert "row 3, column 'c': it is empty" in err


def test_other_formats_get_numbers_and_each_name_once(infer):
    infer("nan_safe", saved("x;n;n;;\n1,5;a;b;;\n;;;;\n"), "--output", "o.parquet")
    out, err = infer("nan_safe", "rows.csv", "--json")
    expected = {"x": 1.5, "n": "a", "n_": "b", "": "", "_": "", "y": 1.5}
    assert [json.loads(out), *pd.read_parquet("o.parquet").to_dict("records")] == [expected] * 2
    assert "rows with only empty cells were left out at the end: 1" in err
    pd.DataFrame({"x": [1], "at": pd.Timestamp(1)}).to_parquet("times.parquet")
    assert json.loads(infer("nan_safe", "times.parquet", "--json")[0])["at"] == "1970-01-01 00:00:00.000000001"
    for count in pd.Period("2020-01"), pd.Timedelta(days=1):
        pd.DataFrame({"x": [1], "span": count}).to_parquet("spans.parquet")
        assert "CSV cannot hold the column 'span'" in infer("nan_safe", "spans.parquet", code=1)[1]
        assert "JSON cannot hold the column 'span'" in infer("nan_safe", "spans.parquet", "--json", code=1)[1]


def test_one_column_needs_no_quotes(infer):
    out, _ = infer("text", saved('x\nred, dry; and old\n"two\nlines"\n007\n'), "--json", "--quotes", "standard")
    assert [json.loads(line)["y"] for line in out.splitlines()] == ["red, dry; and old", "two\nlines", "007"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"Title\n\n{CLEAN}\n,,\nlast,1.5 kg,1\n", "row 8, column 'unit_price': Expected: a number that fits FP64"),
        (f"{CLEAN}last,1,2.5\n", "row 4, column 'count': Expected: a whole number that fits INT64"),
        (f"{CLEAN}last,1,\n", "row 4, column 'count': Expected: a whole number that fits INT64; Actual: it is empty"),
        (f"{CLEAN}last,,1\n", "row 4, column 'unit_price': it is empty, and the model answers that with NaN"),
        (f"{CLEAN}red, dry,1,1\n", "row 4 has 4 cells, and the header 3"),
        (f'{CLEAN}"open,1,1\nlast,1,1\n', "row 4 has a quote that is not closed"),
        ('count,unit_price,note\n1,1,"open\n2,2,b\n3,3,c\n', "row 2 has a quote that is not closed"),
        ("note;unit_price;count\na;1.234;1\n", "'1.234' may have a decimal mark or a thousands separator"),
        ('note,unit_price,count\na,"1,234",1\n', "say which with --decimal"),
        ("note;unit_price;count\n" + "a;1,5;1\n" * 300 + "a;2.5;1\n", "with a decimal comma; Actual: '2.5'"),
        (
            "note,price,count\na,1,1\n",
            "no column is called 'unit_price', which is an input of the model; it has 'note'",
        ),
        ("note,unit_price,count\n" + "a,1,1\n" * 300 + 'a,1.234,1\na,"12,5",1\n', "'12,5' may have a decimal mark"),
        ("note,unit_price,count,count\na,1,1,2\n", "several columns could be 'count'"),
        ("note,unit_price,count\n", "it has no rows below its header"),
        ("", "it has no rows"),
        ("PK\3\4", "it is a workbook"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_fault_is_named_and_an_earlier_output_stays(infer, text, message):
    earlier = Path(saved("earlier", "scored.csv"))
    assert message in infer("orders", saved(text), "--output", earlier, code=1)[1]
    assert (sorted(os.listdir()), earlier.read_text()) == (["rows.csv", "scored.csv"], "earlier")


@pytest.mark.parametrize("rows", [0, 200_000])
def test_a_file_that_is_not_utf8(infer, rows):
    text = "note,unit_price,count\n" + "plain,1,1\n" * rows + "café,1,1\n"
    assert "save it as CSV UTF-8" in infer("orders", saved(text, encoding="cp1252"), "--output", "o.csv", code=1)[1]


@pytest.mark.parametrize(("mark", "total"), [(".", 1.234), (",", 1234)])
def test_the_decimal_mark_can_be_given(infer, mark, total):
    assert (
        answers(infer("orders", saved("note;unit_price;count\na;1.234;1\n"), "--decimal", mark, "--json")[0])[0][1]
        == total
    )


def test_the_output_keeps_the_columns_and_holds_no_formula(infer):
    text = "=id;note;unit_price;count;total\n007;=1+1;-1,5;2;-3,0\n@SUM(A1);-2+3;1;1; +cmd\n"
    assert list(csv.reader(io.StringIO(infer("orders", saved(text))[0]))) == [
        ["'=id", "note", "unit_price", "count", "total", "echo", "same_count", "predicted_total"],
        ["007", "'=1+1", "-1.5", "2", "-3,0", "'=1+1", "2", "-3"],
        ["'@SUM(A1)", "'-2+3", "1", "1", "' +cmd", "'-2+3", "1", "1"],
    ]


@pytest.mark.parametrize("output", ["scored.csv", "scored.parquet"])
@pytest.mark.parametrize("source", ["rows.csv", "rows.parquet"])
def test_many_blocks_keep_their_order_and_one_version(infer, source, output):
    frame = pd.DataFrame({"id": [f"row {n:050}" for n in range(100_000)], "x": np.arange(100_000)})
    frame.to_csv(source, index=False) if source == "rows.csv" else frame.to_parquet(source, row_group_size=30_000)
    _, err = infer("split", source, "--output", output)
    scored = pd.read_csv(output) if output == "scored.csv" else pd.read_parquet(output)
    (version,) = set(scored["y"] - frame["x"])
    assert (scored["id"].equals(frame["id"]), f"scored 100,000 rows with version {version:.0f}" in err) == (True, True)


def test_parquet_with_an_index_lists_and_a_bad_cell(infer):
    pd.DataFrame(FLOWERS, index=list("abc"), columns=list("wxyz")).to_parquet("flowers.parquet")
    infer("iris", "flowers.parquet", "--top", 1, "--output", "best.parquet")
    assert pd.read_parquet("best.parquet")["class_1"].tolist() == SPECIES
    pd.DataFrame({"measurements": FLOWERS, "id": [1, 2, 3]}).to_parquet("lists.parquet")
    assert [json.loads(line)["species"] for line in infer("iris", "lists.parquet", "--json")[0].splitlines()] == SPECIES
    assert "CSV cannot hold the column 'measurements'" in infer("iris", "lists.parquet", code=1)[1]
    pd.DataFrame({"x": [1, 2.5]}).to_parquet("bad.parquet")
    assert "row 1 (counting from 0), column 'x'" in infer("picky", "bad.parquet", code=1)[1]
    assert "not.parquet: " in infer("picky", saved("x\n1\n", "not.parquet"), code=1)[1]


def test_batches_suit_the_model_and_a_refused_row_is_found(infer):
    numbers = "".join(f"{n}\n" for n in range(20, 60))
    assert pd.read_csv(io.StringIO(infer("picky", saved(f"x\n{numbers}"))[0]))["y"].tolist() == list(range(20, 60))
    assert "row 42: 13 is unlucky" in infer("picky", saved(f"x\n{numbers}13\n{numbers}"), code=1)[1]
    out, _ = infer("threes", saved("id,b,a\n" + "".join(f"r,{n},0\n" for n in range(7))), "--columns", "a,b")
    assert pd.read_csv(io.StringIO(out))["y_1"].tolist() == list(range(1, 8))
    assert (
        "takes 2 columns, in order, and there are 3: 'id', 'b', 'a'; choose among them with --columns"
        in infer("add", "rows.csv", code=1)[1]
    )
    assert "1 empty cell was sent as NaN" in infer("nan_safe", saved("id,x\na,N/A\nb,1\n"))[1]


def test_batch_size_sets_the_rows_of_a_request(infer, server):
    def runs():
        return server.get("/v2/models/add/stats")["model_stats"][0]["execution_count"]

    before = runs()
    infer("add", saved("a,b\n" + "1,2\n" * 50), "--batch_size", 5)
    assert runs() - before == 10


def test_a_folder_of_images(infer):
    names = [f"{'more/' * (n % 2)}{n:02}.PNG" for n in range(40)] + ["=1+1.png"]
    colours = dict(zip(names, list(COLOURS) * 20, strict=False))
    Path("photos").mkdir()
    Path("elsewhere").mkdir()
    Path("photos/more").symlink_to("../elsewhere")
    Path("elsewhere/back").symlink_to("../photos")
    for name, content in [*((name, png(each)) for name, each in colours.items()), ("notes.txt", b""), ("._0.png", b"")]:
        Path("photos", name).write_bytes(content)
    out, err = infer("colour", "photos", "--top", 1, "--softmax")
    expected = [[name.replace("=", "'="), colours[name], "1"] for name in sorted(names)]
    assert list(csv.reader(io.StringIO(out))) == [["file", "class_1", "score_1"], *expected]
    assert "1 of its files are no images" in err
    (best,) = json.loads(infer("colour", "photos/00.PNG", "--top", 1, "--softmax", "--json")[0])["classes"]
    assert best == [{"label": "blue", "score": 1, "index": 0}]
    Path("photos/phone.heic").write_bytes(b"unread")
    assert "photos: phone.heic: Image parsing failed" in infer("colour", "photos", code=1)[1]
    Path("photos/more/21.PNG").write_bytes(b"damaged")
    assert "photos: more/21.PNG: Image parsing failed" in infer("colour", "photos", code=1)[1]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["add", "rows.csv", "--output", "rows.csv"], 64, "would replace rows.csv"),
        (["add", "rows.csv", "--output", "o.npz"], 64, "ends in .csv or .parquet"),
        (["add", "rows.csv", "rows.csv"], 64, "give it alone"),
        (["add", "rows.csv", "--softmax"], 64, "--softmax needs --top"),
        (["text", "--text", "a", "--columns", "x"], 64, "--columns is for a table"),
        (["add", "none.csv"], 1, "none.csv: No such file"),
        (["add", "rows.csv", "--output", "none/o.csv"], 1, "cannot write none/o.csv"),
        (["echo", "rows.csv"], 1, "the model declares no datatypes"),
        (["add", "."], 1, "a folder suits only a model with one input, which takes images"),
    ],
)
def test_mistakes(infer, arguments, code, message):
    saved("a,b\n1,2\n")
    assert message in infer(*arguments, code=code)[1]


def test_a_terminal_gets_a_progress_bar_and_a_missing_extra_its_command(server, tmp_path):
    (tmp_path / "rows.csv").write_text("a,b\n1,2\n")
    arguments = ["infer", f"grpc://{server.grpc_address}", "add", "rows.csv", "--output", "scored.csv"]
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    subprocess.run([*CORKAGE, *arguments], stderr=terminal, cwd=tmp_path, check=True)
    os.close(terminal)
    with open(screen, "rb", 0) as shown:
        assert b" rows/s]" in shown.read(4096)
    hiding = "import sys; sys.modules['pyarrow'] = None; from corkage.cli.main import main; sys.exit(main())"
    result = subprocess.run([sys.executable, "-c", hiding, *arguments], capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, 'pip install ".[tables]"' in result.stderr) == (64, True)
