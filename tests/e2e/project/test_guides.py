"""Follows the tutorial and each how-to from top to bottom, and compares what is printed with what the page shows."""

import re
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from harness import hub
from harness.manual import (
    ENVIRONMENT,
    GUIDES,
    aimed_at,
    blocks_of,
    commands_in,
    copy_examples,
    started_by,
    starts_a_server,
)
from harness.server import ROOT, require_curl, wait_until

# The tests' own environments have these packages already, and there is neither Docker nor a cluster.
PASSED_OVER = re.compile(r"python3 -m venv|\. \S+/activate|\S*pipx? install|docker |kubectl |helm test")
NUMBER = r"-?\d+(?:\.\d+)?(?:e-?\d+)?"
FRACTION_TOLERANCE = 0.006


def is_shown(shown, printed):
    """White space does not count, `...` stands for anything, and a number with a point may be a little off."""
    pieces = re.split(r"(\.\.\.|\d+\.\d+)", shown.strip())
    texts = [r"\s*".join(map(re.escape, re.findall(r"\w+|\S", piece))) for piece in pieces[::2]]
    gaps = [".*?" if piece == "..." else f"({NUMBER})" for piece in pieces[1::2]]
    pattern = r"\s*".join(part for pair in zip(texts, [*gaps, ""], strict=True) for part in pair)
    fractions = [float(piece) for piece in pieces[1::2] if piece != "..."]
    found = re.search(pattern, printed, re.DOTALL)
    return bool(found) and list(map(float, found.groups())) == pytest.approx(fractions, abs=FRACTION_TOLERANCE)


class Reader:
    """Someone with two terminals, the first of which runs the server."""

    def __init__(self, folder, first_terminal):
        self._folder, self._first_terminal, self._server = folder, first_terminal, None

    def follow(self, block):
        """Gives what the last command printed."""
        if block.file_name:
            (self._folder / block.file_name).write_text(self._aimed(block.text))
            return ""
        if block.language == "python":
            return self._run([sys.executable, "-c", self._aimed(block.text)])
        assert block.language == "sh", block
        return [self._type(command) for command in commands_in(block.text)][-1]

    def _aimed(self, text):
        text = re.sub(r"^corkage status", "corkage status http://localhost:8000", text)
        return aimed_at(self._server, text) if self._server else text

    def _type(self, command):
        if PASSED_OVER.match(command):
            return ""
        if starts_a_server(command):
            self._first_terminal.close()
            self._server = self._first_terminal.enter_context(started_by(command, self._folder))
            return wait_until(lambda: "Try: " in self._server.log and self._server.log)
        command = command.replace("helm upgrade --install", "helm template").replace("helm/", f"{ROOT}/helm/")
        return self._run(["bash", "-c", self._aimed(command)])

    def _run(self, arguments):
        result = subprocess.run(arguments, cwd=self._folder, env=ENVIRONMENT, capture_output=True, text=True)
        assert result.returncode == 0, result
        return result.stdout


def require_what_it_needs(text):
    require_curl()
    if "helm " in text and not shutil.which("helm"):
        pytest.skip("needs helm on the PATH")
    if hub.MINILM in text:
        hub.download(hub.MINILM, "onnx/model.onnx")
    if "install optimum-intel" in text:
        hub.converters_python()


@pytest.mark.slow
@pytest.mark.timeout(500)
@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_a_guide_gives_the_answers_that_it_shows(page, tmp_path):
    require_what_it_needs(page.read_text())
    differences, printed = [], ""
    with ExitStack() as first_terminal:
        reader = Reader(copy_examples(tmp_path), first_terminal)
        for block in blocks_of(page):
            # An error may be printed only where the page shows one.
            if block.language != "text" and '{"error"' in printed:
                differences.append(f"No error is shown, but this was printed:\n{printed}")
            if block.language == "text" and not is_shown(block.text, printed):
                differences.append(f"The page shows:\n{block.text}But this was printed:\n{printed[-1500:]}")
            printed = "" if block.language == "text" else reader.follow(block)
    assert not differences, "\n".join(differences)
    assert '{"error"' not in printed


@pytest.mark.parametrize(
    ("shown", "printed", "fits"),
    [
        ('{"a": [0.98, ...],\n "b": 7}', '{"a":[0.9847,6.2e-8],"b":7}', True),
        ("setosa (0.98)", "setosa (0.91)", False),
        ("setosa (0.98)", "virginica (0.98)", False),
        ('"model_version": "2", ...', '"model_version":"1","outputs":2', False),
    ],
)
def test_the_comparison_itself(shown, printed, fits):
    assert is_shown(shown, printed) == fits
