"""Which files of other libraries are opened, and what is said of those that cannot be served."""

import json
import pickle
import re
import shlex
import shutil
import venv
from pathlib import Path

import joblib
import lightgbm
import numpy as np
import pytest
import sklearn
import skops.io
import xgboost
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from harness import models
from harness.server import Server, run_corkage, wait_until
from harness.stand_ins import AnyKeysBucket, answering

X = np.arange(80.0).reshape(40, 2) % 7


def line(slope):
    return LinearRegression().fit(X, slope * X[:, 0])


def booster():
    return xgboost.XGBRegressor(n_estimators=3).fit(X, X[:, 0])


def answer(server, name="m"):
    reply = server.http.post(f"/v2/models/{name}/infer", json=[[1, 0]])
    assert reply.status_code == 200, reply.text + server.failure(name)
    return reply.json()["outputs"]["prediction"][0]


class Trap:
    """Its pickle leaves a file behind when it is opened."""

    def __init__(self, mark):
        self._mark = mark

    def __reduce__(self):
        return open, (str(self._mark), "w")


def test_a_pickle_that_merely_lies_there_is_never_opened(tmp_path):
    trap, root = pickle.dumps(Trap(tmp_path / "opened")), tmp_path / "models"
    for name in ("beside/1/model.onnx", "team/nested/1/model.onnx"):
        models.adder(root / name)
    for name in ("top.pkl", "model.joblib", "beside/1/model.pkl", "loose/scaler.joblib", "v/1/churn.pkl", "v/1/net.pt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(trap)
    joblib.dump(line(2), root / "team/model.joblib")
    booster().save_model(root / "trees.ubj")
    with Server("--model_repository_path", root) as server:
        assert set(server.get("/v1/config")) == {"beside", "team", "team/nested", "trees", "v"}
        assert (answer(server, "team"), server.failure("team/nested"), server.failure("trees")) == (
            pytest.approx(2),
            "",
            "",
        )
        assert "served only if base_path names it" in server.failure("v")
    assert not (tmp_path / "opened").exists()


@pytest.mark.usefixtures("no_metadata_service")
def test_from_a_bucket_a_pickle_needs_trust_and_a_booster_does_not(tmp_path):
    booster().save_model(tmp_path / "trees.json")
    objects = {
        "trap/1/model.pkl": pickle.dumps(Trap(tmp_path / "opened")),
        "line.joblib": pickle.dumps(line(3)),
        "trees.json": (tmp_path / "trees.json").read_bytes(),
        "plain/model.skops": skops.io.dumps(line(4)),
        # scikit-learn looks for this library, and must not find it here.
        "plain/rich.py": f"open({str(tmp_path / 'opened')!r}, 'w')".encode(),
        "coded.skops": skops.io.dumps(make_pipeline(FunctionTransformer(shlex.quote), line(1))),
    }
    entries = [
        {"name": path.partition("/")[0], "base_path": f"s3://b/{path.partition('/')[0]}"}
        for path in objects
        if ".py" not in path
    ]
    entries[1]["trust_remote_code"] = True
    (tmp_path / "config.json").write_text(json.dumps({"model_config_list": [{"config": each} for each in entries]}))
    with answering(AnyKeysBucket(objects)) as url:
        keys = {"S3_ENDPOINT": url, "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        with Server("--config_path", tmp_path / "config.json", env=keys) as server:
            assert [answer(server, name) for name in ("line.joblib", "plain")] == pytest.approx([3, 4])
            assert answer(server, "trees.json") == pytest.approx(booster().predict([[1, 0]])[0])
            assert all("trust_remote_code" in server.failure(name) for name in ("trap", "coded.skops"))
    assert not (tmp_path / "opened").exists()


def test_a_restart_gets_the_model_that_was_loaded_and_a_reload_the_new_one(unpolled, tmp_path):
    server, file = unpolled.server, tmp_path / "m.joblib"
    (tmp_path / "features.py").write_text("def doubled(x):\n    return 2 * x\n")
    # The pickle names a module that lies beside it.
    content = pickle.dumps(make_pipeline(FunctionTransformer(np.positive), line(1)).fit(X, X[:, 0]), 0)
    file.write_bytes(re.sub(rb"cnumpy[\w.]*\npositive\n", b"cfeatures\ndoubled\n", content))
    unpolled.serve(m={"base_path": file})
    assert answer(server) == pytest.approx(2)
    joblib.dump(line(5), file)
    (process,) = server.children_running("launcher.py")
    process.kill()
    wait_until(lambda: server.runtime("m")["properties"]["restarts"], "a new process")
    assert answer(server) == pytest.approx(2)
    server.reload()
    assert answer(server) == pytest.approx(5)


def test_a_missing_library_is_named_with_the_command_that_installs_it(unpolled, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (next(tmp_path.glob("env/lib/*/site-packages")) / path.name).symlink_to(path)
    booster().save_model(tmp_path / "trees.json")
    (tmp_path / "line.pkl").write_bytes(pickle.dumps(line(1)))
    python = tmp_path / "env"
    unpolled.serve(
        x={"base_path": tmp_path / "trees.json", "python": python},
        s={"base_path": tmp_path / "line.pkl", "python": python},
    )
    for name, file, package in [("x", "trees.json", "xgboost"), ("s", "line.pkl", "scikit-learn")]:
        assert f"{file}: it needs {package}, which is not installed" in unpolled.server.failure(name)
        assert f"run: uv pip install -p {python}/bin/python {package}\n" in unpolled.server.log


def test_what_cannot_be_served_says_why(unpolled, tmp_path):
    booster().save_model(tmp_path / "trees.json")
    trees, release = (tmp_path / "trees.json").read_text(), sklearn.__version__.encode()
    files = {
        "old.pkl": (pickle.dumps(line(1)).replace(release, b"0.2.1".ljust(len(release), b"0")), "scikit-learn==0.2.1"),
        "new.json": (re.sub(r'"version":\[\d+', '"version":[99', trees).encode(), "'xgboost>=99."),
        "other.json": (b'{"format": "layers-model"}', "not a model as XGBoost's save_model writes it"),
        "notes.txt": (b"Trained on Monday", "not a model as LightGBM's save_model writes it"),
        "cut.pkl": (pickle.dumps(line(1))[:-9], "not a whole pickle"),
        "bundle.pkl": (pickle.dumps({"model": line(1)}), "holds a dict with the keys ['model']"),
        "unfitted.pkl": (pickle.dumps(LinearRegression()), "before it had been fitted"),
        "script.pkl": (b"c__main__\nCleaner\n.", "Move that code into a module beside the file"),
        "own.pkl": (b"ccleaning\nCleaner\n.", "put cleaning.py beside it"),
        "weights.pt": (b"not a zip file", "torch.export.save"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "both").mkdir()
    for name in ("model.json", "model.pkl"):
        shutil.copy(tmp_path / "trees.json", tmp_path / "both" / name)
    entries = {name: {"base_path": tmp_path / name} for name in (*files, "both")}
    unpolled.serve(**entries, on_gpu={"base_path": tmp_path / "trees.json", "target_device": "GPU"})
    reasons = {name: reason for name, (_, reason) in files.items()}
    reasons |= {"both": "found several models", "on_gpu": "target_device does not apply to a file that runs in its own"}
    assert {
        name: unpolled.server.failure(name)
        for name, reason in reasons.items()
        if reason not in unpolled.server.failure(name)
    } == {}


def test_a_text_file_as_git_on_windows_leaves_it_with_its_labels(unpolled, tmp_path):
    model = lightgbm.LGBMClassifier(n_estimators=3, min_child_samples=2, verbose=-1).fit(X, X[:, 0] > 3)
    (tmp_path / "model.txt").write_text(model.booster_.model_to_string(), "utf-8-sig", newline="\r\n")
    (tmp_path / "labels.txt").write_text("stay\nchurn\n")
    unpolled.serve(m={"base_path": tmp_path})
    ((best,),) = unpolled.server.http.post("/v2/models/m/infer?top_k=1", json=[[6, 0]]).json()["classes"]
    assert best == {"label": "churn", "score": model.predict_proba([[6, 0]])[0, 1], "index": 1}


def test_check_tells_a_booster_from_a_config(tmp_path):
    booster().save_model(tmp_path / "trees.json")
    result = run_corkage("check", tmp_path / "trees.json")
    assert (result.returncode, "Will serve: 1" in result.stdout) == (0, True), result.stdout + result.stderr
