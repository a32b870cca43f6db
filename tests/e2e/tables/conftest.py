# The command hides pandas from a process that has not imported it, and these tests run the command in theirs.
import pandas  # noqa: F401
import pytest

from corkage.cli.main import main
from harness.tabular import tabular_server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with tabular_server(tmp_path_factory.mktemp("tables")) as running:
        yield running


@pytest.fixture
def infer(server, capsys, tmp_path, monkeypatch):
    """Runs `corkage infer` in the test's folder, checks its exit code, and gives its output and its notes."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, code=0):
        actual = main(["infer", f"http://{server.rest_address}", *map(str, arguments)])
        out, err = capsys.readouterr()
        assert actual == code, out + err
        return out, err

    return run
