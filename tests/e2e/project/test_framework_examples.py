"""Each example is run as its files say, and gives what its framework does in process."""

import runpy
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from corkage_client import Client
from harness.server import ROOT, Server, run_corkage


@pytest.fixture
def example(tmp_path):
    return lambda name: shutil.copytree(ROOT / "examples" / name, tmp_path / name)


def test_a_pipeline_with_text_and_numbers_from_a_dataframe_and_from_csv(example):
    folder = example("wines")
    trained = runpy.run_path(str(folder / "train.py"))
    pipeline, wines = trained["pipeline"], trained["wines"]
    names = [f"probabilities_{name}" for name in pipeline.classes_]
    with Server("--model_name", "wines", "--model_path", folder / "wines.joblib") as server:
        url = f"http://{server.rest_address}"
        assert names[-1].encode() in subprocess.check_output([sys.executable, folder / "score.py", url])
        assert run_corkage("infer", url, "wines", "wines.csv", "--output", "scored.csv", cwd=folder).returncode == 0
        unseen = wines.assign(note=wines["note"][::-1].str.upper().tolist(), region="Tokaj")
        with Client(url) as client:
            cases = [(each, client.infer_table("wines", each)) for each in (wines, unseen)]
    for table, scored in [*cases, (wines, pd.read_csv(folder / "scored.csv"))]:
        assert scored["label"].tolist() == pipeline.predict(table).tolist()
        np.testing.assert_allclose(scored[names], pipeline.predict_proba(table), atol=1e-12)
