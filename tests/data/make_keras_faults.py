"""Writes keras_faults.tar.xz. Run it from the repository's root: scripts/with-tensorflow .venv/bin/python FILE."""

import os
import runpy
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1]
sys.path.insert(0, str(TESTS))
steps = runpy.run_path(str(TESTS / "e2e/models/test_keras_models.py"))["FAULTS"]

with tempfile.TemporaryDirectory() as folder:
    environment = os.environ | {"PYTHONPATH": os.environ["CORKAGE_TEST_TENSORFLOW"]}
    subprocess.run([sys.executable, TESTS / "harness/keras_models.py", folder, *steps], env=environment, check=True)
    with tarfile.open(TESTS / "data/keras_faults.tar.xz", "w:xz") as archive:
        for each in sorted(Path(folder).iterdir()):
            archive.add(each, each.name)
