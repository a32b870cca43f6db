"""The manual's example of a new format is one module and one row, and then serves like any other."""

import re
import sys

import numpy as np

from harness.calls import flat_json
from harness.server import ROOT, Server, wait_until

ADDING_THE_ROW = """
from corkage.cli.main import main
from corkage.formats.table import FORMATS
from matrix_files import MATRIX
FORMATS.append(MATRIX)
raise SystemExit(main())
"""


def test_a_format_with_a_handler_of_its_own_is_found_served_and_reloaded(tmp_path):
    page = (ROOT / "docs/extending.md").read_text()
    for name, text in re.findall(r"(?s)```text\n# (matrix_\w+\.py)\n(.*?)```", page):
        (tmp_path / name).write_text(text)
    (tmp_path / "serve.py").write_text(ADDING_THE_ROW)
    (folder := tmp_path / "models/double/1").mkdir(parents=True)
    np.savetxt(folder / "weights.matrix", 2 * np.eye(2))

    flags = "--model_repository_path", tmp_path / "models", "--file_system_poll_wait_seconds", 0.05
    with Server(*flags, command=[sys.executable, tmp_path / "serve.py"]) as server:

        def answer():
            return flat_json(server, "double", {"x": np.float32([[1, 2]])})["y"].tolist()

        assert answer() == [[2, 4]]
        np.savetxt(folder / "weights.matrix", 3 * np.eye(2))
        wait_until(lambda: answer() == [[3, 6]])
