"""Models as scikit-learn, XGBoost, LightGBM and MLflow save them, against those libraries' own answers."""

import io
import json
import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import lightgbm
import mlflow.pyfunc
import mlflow.sklearn
import numpy as np
import pandas as pd
import polars
import pytest
import skops.io
import xgboost
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from corkage_client import Client, InvalidRequest
from harness import customer_steps as steps
from harness.bursts import burst, post_json
from harness.customers import (
    OUTCOMES,
    answers_of,
    as_records,
    assert_same_answers,
    classes_of,
    customers,
    for_trees,
    pipeline_to,
    value_of,
)
from harness.server import ROOT, Server, run_corkage, wait_until, write_config

TRAINING, NEW = customers(600, seed=1), customers(60, seed=2)
BINARY, SEVERAL, VALUE = classes_of(TRAINING, 2), classes_of(TRAINING, 3), value_of(TRAINING)
XGBOOST, LIGHTGBM = {"n_estimators": 20, "enable_categorical": True}, {"n_estimators": 20, "verbose": -1}


def to_mlflow(model, path):
    example = TRAINING.dropna()[:3].astype({"visits": float})
    with warnings.catch_warnings(action="ignore"):
        mlflow.sklearn.save_model(
            model, path, input_example=example, pip_requirements=[], serialization_format="cloudpickle"
        )


def to_lightgbm(model, path):
    model.booster_.save_model(path)


def to_xgboost(model, path):
    model.save_model(path)


# Each has its file, its model, what that learns, and how it is saved.
MODELS = {
    "joblib": ("churn.joblib", pipeline_to(LogisticRegression()), OUTCOMES[SEVERAL], joblib.dump),
    "skops": ("value.skops", pipeline_to(Ridge()), VALUE, skops.io.dump),
    "pickle": (
        "histograms/1/model.pkl",
        HistGradientBoostingClassifier(max_iter=20),
        OUTCOMES[BINARY],
        lambda model, path: path.write_bytes(pickle.dumps(model)),
    ),
    "mlflow": ("registered", pipeline_to(LogisticRegression()), OUTCOMES[BINARY], to_mlflow),
    "xgboost_binary": ("binary.json", xgboost.XGBClassifier(**XGBOOST), BINARY, to_xgboost),
    "xgboost_several": ("several/1/any.ubj", xgboost.XGBClassifier(**XGBOOST), SEVERAL, to_xgboost),
    "xgboost_value": ("value.ubj", xgboost.XGBRegressor(**XGBOOST), VALUE, to_xgboost),
    "lightgbm_binary": ("binary.txt", lightgbm.LGBMClassifier(**LIGHTGBM), BINARY, to_lightgbm),
    "lightgbm_several": ("leaves/model.txt", lightgbm.LGBMClassifier(**LIGHTGBM), SEVERAL, to_lightgbm),
    "lightgbm_value": ("value.txt", lightgbm.LGBMRegressor(**LIGHTGBM), VALUE, to_lightgbm),
}


def as_trained(name, table):
    return table if hasattr(MODELS[name][1], "steps") else for_trees(table)


def expected_of(name, table=NEW):
    return answers_of(MODELS[name][1], as_trained(name, table))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    for name, (file, model, target, save) in MODELS.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        save(model.fit(as_trained(name, TRAINING), target), folder / file)
    (folder / "several/2").mkdir()
    xgboost.XGBClassifier(**XGBOOST, max_depth=2).fit(for_trees(TRAINING), SEVERAL).save_model(
        folder / "several/2/model.json"
    )
    return folder


@pytest.fixture(scope="module")
def server(folder):
    entries = {name: {"base_path": Path(file).parts[0]} for name, (file, *_) in MODELS.items()}
    # A pipeline with a step of its owner's has batches only on request.
    for name in ("joblib", "skops", "mlflow"):
        entries[name]["dynamic_batching"] = {}
    entries["xgboost_several"]["routing"] = {"shadow": 2}
    entries["xgboost_several"]["model_version_policy"] = {"all": {}}
    # The pipelines' own step is in the harness.
    with Server(
        "--config_path", write_config(folder / "config.json", entries), env={"PYTHONPATH": str(ROOT / "tests")}
    ) as running:
        assert [running.failure(name) for name in MODELS] == [""] * len(MODELS)
        yield running


@pytest.fixture(scope="module")
def client(server):
    with Client(f"grpc://{server.grpc_address}") as connected:
        yield connected


@pytest.mark.parametrize("name", MODELS)
def test_a_table_in_any_order_of_columns_gets_the_library_s_answers(server, client, name):
    shuffled, expected = NEW[NEW.columns[::-1]], expected_of(name)
    assert_same_answers(client.infer_table(name, shuffled), expected)
    assert_same_answers(client.infer_table(name, polars.from_pandas(shuffled)).to_pandas(), expected)
    reply = server.http.post(f"/v2/models/{name}/infer", json=as_records(shuffled))
    assert_same_answers(reply.json()["rows"], expected)


@pytest.mark.parametrize("name", MODELS)
def test_callers_share_batches_and_each_gets_its_own_answer(server, name):
    def counts():
        (stats,) = server.get(f"/v2/models/{name}/versions/1/stats")["model_stats"]
        return np.array([stats["inference_count"], stats["execution_count"]])

    before = counts()
    replies = burst(server, [post_json(f"/v2/models/{name}/infer", [record]) for record in as_records(NEW)])
    assert_same_answers([json.loads(body)["rows"][0] for _, body in replies], expected_of(name))
    rows, runs = counts() - before
    assert (rows, runs < rows / 2) == (len(NEW), True)


@pytest.mark.parametrize("name", ["joblib", "xgboost_binary", "lightgbm_value"])
def test_a_csv_file_is_scored(server, name, tmp_path):
    NEW.to_csv(tmp_path / "new.csv", index=False)
    result = run_corkage("infer", f"http://{server.rest_address}", name, tmp_path / "new.csv")
    assert result.returncode == 0, result.stderr
    assert_same_answers(pd.read_csv(io.StringIO(result.stdout)), expected_of(name))


def test_own_code_gets_whole_numbers_no_guessed_order_and_no_other_caller_s_rows(tmp_path):
    table, encoder = TRAINING[["visits", "tier"]], OneHotEncoder(handle_unknown="ignore")
    models = {
        "names": make_pipeline(FunctionTransformer(steps.with_visits_as_a_name), encoder, Ridge()),
        "zeros": make_pipeline(FunctionTransformer(steps.zeros_filled_from_the_batch), Ridge()),
        "places": make_pipeline(steps.FirstOverSecond(), Ridge()),
    }
    for name, model in models.items():
        joblib.dump(model.fit(table, VALUE), tmp_path / f"{name}.joblib")
    config = write_config(tmp_path / "config.json", {name: {"base_path": f"{name}.joblib"} for name in models})
    new = pd.DataFrame({"visits": [0, 9, 3] * 4, "tier": [5, 10, 20] * 4})
    with Server("--config_path", config, env={"PYTHONPATH": str(ROOT / "tests")}) as server:
        for table in (new, new[["tier", "visits"]]):
            refused = server.http.post("/v2/models/places/infer", json=as_records(table))
            assert (refused.status_code, "feature_names_in_" in refused.text) == (400, True)
        del models["places"]
        for name, model in models.items():
            replies = burst(server, [post_json(f"/v2/models/{name}/infer", [row]) for row in as_records(new)])
            alone = pd.concat([answers_of(model, new[row : row + 1]) for row in range(len(new))], ignore_index=True)
            assert_same_answers([json.loads(body)["rows"][0] for _, body in replies], alone)
        new.to_csv(tmp_path / "new.csv", index=False)
        result = run_corkage("infer", f"http://{server.rest_address}", "names", tmp_path / "new.csv")
    assert result.returncode == 0, result.stderr
    assert_same_answers(pd.read_csv(io.StringIO(result.stdout)), answers_of(models["names"], new))


def test_inputs_and_classes_come_from_the_file(server, client):
    metadata = client.model_metadata("joblib")
    assert (metadata.platform, {name: (port.datatype, port.holds) for name, port in metadata.inputs.items()}) == (
        "scikit-learn",
        {"monthly spend": ("FP64", ""), "visits": ("FP64", ""), "tier": ("FP64", ""), "is_member": ("BOOL", "")}
        | {"city": ("BYTES", "category"), "joined": ("BYTES", "date"), "note": ("BYTES", "")},
    )
    classes = server.http.post("/v2/models/joblib/infer?top_k=1", json=as_records(NEW)).json()["classes"]
    assert [best["label"] for (best,) in classes] == expected_of("joblib")["label"].tolist()
    assert "monthly_spend" in client.model_metadata("lightgbm_binary").inputs


def test_a_row_that_the_library_refuses_fails_alone(server, client):
    odd = NEW[:9].assign(city=["Oslo", *NEW["city"][1:9]])
    for name in ("joblib", "xgboost_binary"):
        (status, body), *others = burst(
            server, [post_json(f"/v2/models/{name}/infer", [row]) for row in as_records(odd)]
        )
        assert (status, b"Oslo" in body) == (400, True)
        assert_same_answers([json.loads(body)["rows"][0] for _, body in others], expected_of(name, NEW[1:9]))
    # LightGBM takes an unknown category for a missing one.
    assert_same_answers(client.infer_table("lightgbm_value", odd), expected_of("lightgbm_value", odd))
    with pytest.raises(InvalidRequest, match="dates such as 2024-03-05"):
        client.infer_table("joblib", NEW[:1].assign(joined="03/04/2024"))
    with pytest.raises(InvalidRequest, match="no column is called 'city'"):
        client.infer_table("xgboost_binary", NEW.drop(columns="city"))


def test_a_time_keeps_its_zone_whoever_else_calls(server, client):
    zoned = [
        NEW.dropna()[:1].assign(joined=pd.Timestamp(f"2024-03-31T23:30{zone}")) for zone in ("+09:00", "-05:00", "")
    ]
    replies = burst(server, [post_json("/v2/models/skops/infer", as_records(each)) for each in zoned])
    for table, (_, body) in zip(zoned, replies, strict=True):
        assert_same_answers(json.loads(body)["rows"], expected_of("skops", table))
    in_tokyo = zoned[0].assign(joined=zoned[0]["joined"].dt.tz_convert("Asia/Tokyo"))
    assert_same_answers(
        client.infer_table("skops", polars.from_pandas(in_tokyo)).to_pandas(), expected_of("skops", in_tokyo)
    )


def test_versions_are_shadowed_and_compared(server, client, tmp_path):
    client.infer_table("xgboost_several", NEW)
    shadow = wait_until(
        lambda: (each := server.runtime("xgboost_several")["shadow"])["different"] and each, seconds=150
    )
    assert 0.3 < shadow["same_top_class"] < 1
    (tmp_path / "rows.json").write_text(json.dumps(for_trees(NEW.dropna()).to_dict("list")))
    url, versions = f"http://{server.rest_address}", ("--model_version", 1, "--other_version", 2)
    result = run_corkage("compare", url, "xgboost_several", tmp_path / "rows.json", *versions, "--json")
    assert (result.returncode, len(json.loads(result.stdout)["outputs"])) == (1, 2), result.stderr


def test_an_mlflow_model_answers_its_own_example(server, folder):
    example = (folder / "registered/serving_input_example.json").read_bytes()
    expected = {"predictions": MODELS["mlflow"][1].predict(TRAINING.dropna()[:3]).tolist()}
    json_type = {"content-type": "application/json"}

    def invoke(path):
        return server.http.post(path, content=example, headers=json_type).json()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(invoke, ["/invocations", "/v2/models/mlflow/invocations"] * 4)) == [expected] * 8
    assert "is no MLflow model" in invoke("/v2/models/joblib/invocations")["error"]
    for body in (b"{", b'{"dataframe_records": [{"visits": 1}]}'):
        assert server.http.post("/invocations", content=body, headers=json_type).status_code == 400


def test_an_mlflow_model_of_its_owner_s_code_is_called_only_for_requests(unpolled, tmp_path):
    (tmp_path / "model.py").write_text(f"""
import mlflow

class Greeter(mlflow.pyfunc.PythonModel):
    def predict(self, context, model_input, params=None):
        open({str(tmp_path / "calls")!r}, "a").write(".")
        return [{{"greeting": f"{{params['word']}}, {{name}}"}} for name in model_input["name"]]

mlflow.models.set_model(Greeter())
""")
    signature = mlflow.models.infer_signature(pd.DataFrame({"name": ["a"]}), params={"word": "Hello"})
    with warnings.catch_warnings(action="ignore"):
        mlflow.pyfunc.save_model(
            tmp_path / "m", python_model=str(tmp_path / "model.py"), signature=signature, pip_requirements=[]
        )
    (tmp_path / "calls").write_text("")
    unpolled.serve(m={"base_path": tmp_path / "m"})
    assert (unpolled.server.failure("m"), (tmp_path / "calls").read_text()) == ("", "")
    body = {"dataframe_records": [{"name": "Bo"}], "params": {"word": "Hi"}}
    assert unpolled.server.http.post("/invocations", json=body).json() == {"predictions": [{"greeting": "Hi, Bo"}]}
    with Client(f"http://{unpolled.server.rest_address}") as client:
        answer = client.infer("m", ["Bo"], parameters={"word": "Oi"})
    assert json.loads(answer["prediction"][0]) == {"greeting": "Oi, Bo"}
    assert not os.path.exists("mlruns")
