"""A file that a command writes gets a new content, and stays what it was."""

import io
import os
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from corkage.cli.main import main
from harness.server import CORKAGE
from harness.tabular import saved

# Each kind of file has the command that writes it, and a check of its content.
KINDS = {
    ".csv": (["infer", "nan_safe", "rows.csv", "--output"], lambda file: pd.read_csv(file)["y"].tolist() == [7]),
    ".parquet": (
        ["infer", "nan_safe", "rows.csv", "--output"],
        lambda file: pd.read_parquet(file)["y"].tolist() == [7],
    ),
    ".npz": (["infer", "nan_safe", "row.json", "--output"], lambda file: np.load(file)["y"].tolist() == [7]),
    ".svg": (
        ["bench", "nan_safe", "--seconds", "0.02", "--concurrency", "1", "--plot"],
        lambda file: file.read().rstrip().endswith(b"</svg>"),
    ),
}
LONGER_THAN_ANY = b"earlier" * 10_000


@pytest.fixture(params=KINDS)
def output(request, server, tmp_path, monkeypatch):
    """A name, a function that has the command write there, and the check."""
    monkeypatch.chdir(tmp_path)
    saved("x\n7\n")
    saved("[7]", "row.json")
    (command, *arguments), check = KINDS[request.param]
    path = Path(f"out{request.param}")

    def write():
        assert main([command, f"http://{server.rest_address}", *arguments, str(path)]) == 0

    return path, write, lambda content: check(io.BytesIO(content))


def test_a_file_behind_a_link_keeps_its_mode_and_its_owner(output):
    path, write, is_right = output
    (real := Path("real")).write_bytes(LONGER_THAN_ANY)
    real.chmod(0o600)
    if os.geteuid() == 0:
        os.chown(real, 1234, 5678)
    path.symlink_to(real)
    before = real.stat()
    write()
    after = real.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert (path.is_symlink(), is_right(real.read_bytes())) == (True, True)
    assert set(os.listdir()) == {"rows.csv", "row.json", "real", path.name}


def test_a_file_keeps_its_other_names(output):
    path, write, is_right = output
    path.write_bytes(LONGER_THAN_ANY)
    Path("other").hardlink_to(path)
    write()
    assert (path.samefile("other"), is_right(path.read_bytes())) == (True, True)


def test_a_named_pipe_is_written_into(output):
    path, write, is_right = output
    os.mkfifo(path)
    reading = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    os.set_blocking(reading, True)
    # While this end is open, the reader waits for the command.
    with open(reading, "rb") as pipe, ThreadPoolExecutor() as pool, path.open("wb"):
        content = pool.submit(pipe.read)
        write()
    assert (stat.S_ISFIFO(path.stat().st_mode), is_right(content.result())) == (True, True)


def test_standard_output_is_appended_to(server, tmp_path):
    (tmp_path / "rows.csv").write_text("x\n7\n")
    (log := tmp_path / "log").write_text("earlier\n")
    arguments = ["infer", f"http://{server.rest_address}", "nan_safe", "rows.csv", "--output", "/dev/stdout"]
    with log.open("a") as appending:
        subprocess.run([*CORKAGE, *arguments], stdout=appending, cwd=tmp_path, check=True)
    assert log.read_text() == 'earlier\n"x","y"\n"7",7\n'


def test_a_new_file_has_the_usual_mode_and_neither_a_folder_nor_an_input_is_replaced(infer):
    infer("nan_safe", saved("x\n7\n"), "--output", "new.csv")
    assert Path("new.csv").stat().st_mode == Path("rows.csv").stat().st_mode
    Path("folder.csv").mkdir()
    assert "cannot write folder.csv: Is a dir" in infer("nan_safe", "rows.csv", "--output", "folder.csv", code=1)[1]
    Path("same.csv").hardlink_to("rows.csv")
    assert "would replace rows.csv" in infer("nan_safe", "rows.csv", "--output", "same.csv", code=64)[1]
    np.savez("row.npz", x=np.float32([7]))
    assert "would replace row.npz" in infer("nan_safe", "x=row.npz", "--output", "row.npz", code=64)[1]
