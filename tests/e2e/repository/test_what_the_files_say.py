"""Weights, data files and folders: what serves is what they hold now, or the server says why not."""

import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from harness import models
from harness.calls import flat_json
from harness.handlers import graph, handler, python_node
from harness.server import ROOT, Server, wait_until

X = {"x": np.zeros((1, 4), "f")}
DATA = ROOT / "tests/data"


def answer(server, name="m"):
    return flat_json(server, name, X)["y"].flat[0]


@pytest.mark.parametrize("base", ["", "1/model.onnx"])
@pytest.mark.parametrize("location", ["weights/w.bin", "weights.bin", "model.onnx_data_1", "./w.safetensors"])
def test_replaced_weights_are_loaded_under_any_name(unpolled, tmp_path, location, base):
    models.adder_with_weights_in(tmp_path / "1/model.onnx", location, 1)
    assert unpolled.serve(m={"base_path": tmp_path / base}).status_code == 201
    assert (answer(unpolled.server), unpolled.server.reload().status_code) == (1, 200)
    (tmp_path / "1" / location).write_bytes(np.full(4, 2, "f").tobytes())
    assert (unpolled.server.reload().status_code, answer(unpolled.server)) == (201, 2)


def test_files_that_the_model_does_not_name_cause_no_reload(unpolled, tmp_path):
    models.adder(tmp_path / "1/model.onnx")
    unpolled.serve(m={"base_path": tmp_path})
    (tmp_path / "1/notes.dat").write_text("unrelated")
    assert unpolled.server.reload().status_code == 200


def test_weights_that_arrive_late_are_found_by_polling(polled, tmp_path):
    models.adder_with_weights_in(tmp_path / "1/model.onnx", "parts/w", 3)
    (tmp_path / "1/parts").rename(tmp_path / "elsewhere")
    polled.serve(late={"base_path": tmp_path})
    assert "needs its weights beside it, in parts/w" in polled.server.failure("late")
    (tmp_path / "elsewhere").rename(tmp_path / "1/parts")
    wait_until(lambda: polled.server.states("late") == {1: "AVAILABLE"})
    assert answer(polled.server, "late") == 3


@pytest.mark.parametrize("settings", [{}, {"backend": "openvino"}, {"batch_size": 1}])
def test_weights_that_are_links_load(unpolled, tmp_path, settings):
    models.adder_with_weights_in(tmp_path / "blobs/model.onnx", "w.bin", 5)
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "w.bin"):
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{name}")
    unpolled.serve(m={"base_path": tmp_path / "snapshot", **settings})
    assert (unpolled.server.failure("m"), answer(unpolled.server)) == ("", 5)


def reading_handler(path, expression, more=""):
    """Answers with what `initialize` read, and leaves a mark in `starts` each time that it starts."""
    members = (
        "def initialize(self, kwargs):\n"
        "    self.folder = folder = Path(kwargs['base_path'])\n"
        "    open(folder / 'starts', 'a').write('.')\n"
        f"    self.amount = {expression}\n"
        f"    {more}\n"
    )
    return handler(path, "return [Tensor('y', np.array([self.amount], 'f'))]", members)


def write_number(path, number):
    path.parent.mkdir(exist_ok=True)
    path.write_text(str(number))


def write_database(path, number):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"drop table if exists t; create table t as select {number}")


NATIVE = "__import__('onnxruntime').InferenceSession(str(folder / 'parts/a')).run(None, {'x': np.zeros((1, 4), 'f')})"
READERS = {
    "beside it": ("1/a", write_number, "int((folder / 'a').read_text())"),
    "elsewhere": ("a", write_number, "int(open(folder.parent / 'a').read())"),
    "in a database": (
        "1/a",
        write_database,
        "__import__('sqlite3').connect(folder / 'a').execute('select * from t').fetchone()[0]",
    ),
    "in native code": ("1/parts/a", models.adder, f"{NATIVE}[0][0, 0]"),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_handler_starts_again_when_a_file_that_it_read_is_replaced(unpolled, tmp_path, reader):
    name, write, expression = READERS[reader]
    reading_handler(tmp_path / "1/model.py", expression)
    write(tmp_path / name, 1)
    unpolled.serve(m={"base_path": tmp_path})
    assert (answer(unpolled.server), unpolled.server.reload().status_code) == (1, 200)
    write(tmp_path / name, 2)
    assert (unpolled.server.reload().status_code, answer(unpolled.server)) == (201, 2)
    assert (unpolled.server.reload().status_code, (tmp_path / "1/starts").read_text()) == (200, "..")


def test_a_graphs_data_is_polled_for_every_worker_and_bad_data_loses_nothing(tmp_path):
    reading_handler(tmp_path / "h.py", "int((folder / 'a').read_text())")
    graph(tmp_path, "x", "y", python_node("h", "IN:x", "OUT:y"))
    write_number(tmp_path / "a", 1)
    flags = ["--workers", 2, "--file_system_poll_wait_seconds", 0.1]
    with Server("--model_name", "m", "--model_path", tmp_path, *flags) as server:
        write_number(tmp_path / "a", "junk")
        wait_until(lambda: "ValueError" in server.failure("m"))
        assert answer(server) == 1
        write_number(tmp_path / "a", 2)
        wait_until(lambda: answer(server) == 2 and not server.failure("m"))


def test_a_file_that_is_replaced_while_the_handler_starts_is_read_again(polled, tmp_path):
    reading_handler(tmp_path / "model.py", "int((folder / 'a').read_text())", "meet('has_read', 'go')")
    write_number(tmp_path / "a", 1)
    polled.configure(slow={"base_path": tmp_path})
    wait_until((tmp_path / "has_read").exists)
    write_number(tmp_path / "a", 2)
    (tmp_path / "go").touch()
    wait_until(lambda: polled.server.states("slow") == {1: "AVAILABLE"} and answer(polled.server, "slow") == 2)


@pytest.mark.parametrize(
    ("writing", "starts"),
    [
        ("(folder / 'a').write_text('7')", 1),
        ("(folder / 'draft').write_text('7'); os.replace(folder / 'draft', folder / 'a')", 1),
        ("import threading; self.later = threading.Thread(target=(folder / 'a').write_text, args='7')", 1),
        # Nothing shows who wrote this one, until it has happened twice.
        ("os.system(f'echo 7 > {folder}/a')", 2),
        (
            "n = f'{folder}/{os.getpid()}'; os.system(f'echo > {n}'); open(n); open(f'{folder}/a','w').write('7')",
            1,
        ),
    ],
)
def test_files_that_a_handler_writes_itself_cause_no_loop(unpolled, tmp_path, writing, starts):
    path = reading_handler(tmp_path / "model.py", "int((folder / 'a').read_text())", writing)
    if "later" in writing:
        path.write_text(path.read_text().replace("return [", "self.later.start(); self.later.join(); return ["))
    write_number(tmp_path / "a", 1)
    unpolled.serve(m={"base_path": tmp_path})
    assert (answer(unpolled.server), (tmp_path / "a").read_text().strip()) == (1, "7")
    assert [unpolled.server.reload().status_code for _ in range(3)][1:] == [200, 200]
    assert len((tmp_path / "starts").read_text()) == starts


def test_neighbours_that_keep_state_in_files_do_not_restart_each_other(unpolled, tmp_path):
    for name, other in ("ab", "ba"):
        write_number(state := tmp_path / f"{name}.state", 0)
        members = (
            f"def initialize(self, _):\n    meet('{name}1', '{other}1')\n"
            f"    open('{state}').read()\n    meet('{name}2', '{other}2')\n"
        )
        handler(tmp_path / f"{name}.py", f"open('{state}', 'w').write('1')\nreturn [Tensor('y', np.ones(1))]", members)
    unpolled.serve(a={"base_path": tmp_path / "a.py"}, b={"base_path": tmp_path / "b.py"})
    assert (answer(unpolled.server, "a"), answer(unpolled.server, "b")) == (1, 1)
    assert unpolled.server.reload().status_code == 200


def test_a_version_with_leading_zeros_serves_unless_there_is_a_plain_one(unpolled, tmp_path):
    models.adder(tmp_path / "00000123/model.onnx", 123)
    unpolled.serve(padded={"base_path": tmp_path})
    assert (unpolled.server.states("padded"), answer(unpolled.server, "padded")) == ({123: "AVAILABLE"}, 123)
    for name in ("2", "v3", "tokenizer"):
        models.adder(tmp_path / name / "model.onnx", 2)
    assert [unpolled.server.reload().status_code for _ in range(2)] == [201, 200]
    assert answer(unpolled.server, "padded") == 2
    assert unpolled.server.log.count("'padded': passed over '00000123/', 'v3/': a version's folder is named") == 1


def test_a_repository_offers_a_model_whose_versions_have_leading_zeros(tmp_path):
    models.adder(tmp_path / "half/00000123/model.onnx", 123)
    models.adder(tmp_path / "team/01/1/model.onnx", 5)
    with Server("--model_repository_path", tmp_path) as server:
        answers = {name: answer(server, name) for name in server.get("/v1/config")}
        assert answers == {"half": 123, "team/01": 5}


def test_a_model_in_a_folder_of_its_own_within_the_version(unpolled, tmp_path):
    shutil.copytree(DATA / "saved_model", tmp_path / "tf/1/model.savedmodel")
    models.adder_with_weights_in(tmp_path / "big/1/model.onnx/model.onnx", "w", 4)
    unpolled.serve(tf={"base_path": tmp_path / "tf"}, big={"base_path": tmp_path / "big"})
    assert (answer(unpolled.server, "tf"), answer(unpolled.server, "big")) == (1, 4)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("1/inference.json 1/inference.pdiparams", "only 'inference.json', 'inference.pdiparams'. inference.pdiparams"),
        ("inference.json inference.pdiparams", "convert with paddle2onnx"),
        ("1/model.ort", "model.ort is in ONNX Runtime's own format; serve the .onnx file"),
        ("v1/model.onnx", "holds no model, only 'v1/'. Expected"),
        ("1/onnx/model.onnx 1/README", "the folder 1/ holds no model, only 'README', 'onnx/'. Expected"),
    ],
)
def test_a_folder_without_a_model_says_what_it_holds(unpolled, tmp_path, files, message):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    unpolled.serve(odd={"base_path": tmp_path})
    assert message in unpolled.server.failure("odd")
