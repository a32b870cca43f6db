import pytest

from corkage.cli.main import main


@pytest.fixture(params=["http", "grpc"])
def url(request, server):
    return f"http://{server.rest_address}" if request.param == "http" else f"grpc://{server.grpc_address}"


@pytest.fixture
def printed_by(capsys, folder, monkeypatch):
    """Runs a command in this process, checks its exit code, and gives what it printed as output and as errors."""
    monkeypatch.chdir(folder)

    def run(arguments, code):
        actual, (out, err) = main(list(map(str, arguments))), capsys.readouterr()
        assert actual == code, out + err
        return out, err

    return run
