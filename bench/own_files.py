"""Models as their owners have them, beside MLServer, in one run: two tabular files and a sentiment model from the hub.

    bench/run own_files [--only xgboost,...] [--seconds 1] [--rounds 7]

Corkage gets no setting. Each of MLServer's settings and protocols is first tried briefly, and the best two go on.
Every server's answer is checked against the library's. A ratio is the median of the rounds' own.
"""

import argparse
import contextlib
import json
import subprocess
from functools import partial
from importlib.metadata import version

import aiohttp
import grpc
import httpx
import joblib
import numpy as np
import pandas as pd
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tritonclient.grpc import service_pb2

import h2load
from harness import hub
from harness.calls import grpc_request, head, strings
from harness.customers import as_records
from harness.server import Server
from lab import LAB, MODELS, install
from launching import Launched, launcher_and_switches
from load import checked_round, run, span_seconds
from text_tasks import endless_texts
from turns import in_turns
from workloads import INFER

CLIENTS, TEXT_CLIENTS = 32, 16
FOR_TABLES = ["", ":BATCH=32", ":BATCH=32:BATCH_TIME=0.02", ":BATCH=16:BATCH_TIME=0.005:WORKERS=1"]
FOR_TABLES += [":BATCH=16:BATCH_TIME=0.005:WORKERS=2"]
FOR_TEXTS = [
    "",
    ":BATCH=4",
    ":BATCH=16:BATCH_TIME=0.01",
    ":WORKERS=2:TORCH_THREADS=1",
    ":BATCH=2:WORKERS=2:TORCH_THREADS=1",
]


def prepare():
    same = [f"{name}=={version(name)}" for name in ("scikit-learn", "xgboost-cpu", "pandas")]
    peer = ["mlserver", "mlserver-sklearn", "uvloop<0.22", "httptools", "torch==2.13.0", "transformers==5.15.1"]
    # Its runtime for XGBoost would bring the build for GPUs.
    pip = install("mlx", [*peer, *same]) / "bin/pip"
    subprocess.run([pip, "install", "--quiet", "--no-deps", "mlserver-xgboost"], check=True)
    MODELS.mkdir(parents=True, exist_ok=True)


def mlserver(switches, runtime, uri, **more):
    def is_ready(server):
        with contextlib.suppress(httpx.TransportError):
            return server.http.get("/v2/models/m/ready").status_code == 200
        return False

    launcher, environment = launcher_and_switches(f"mlserver-own{switches}", ["m"])
    environment |= {"RUNTIME": runtime, "URI": str(uri), "CORKAGE_LAB": str(LAB), **more}
    return Launched(["setsid", launcher, MODELS], is_ready, environment)


def table(numbers, categories):
    random = np.random.default_rng(0)
    made = pd.DataFrame({f"number_{place}": random.normal(size=5000) for place in range(numbers)})
    classes = np.where(made.sum(axis=1) + random.normal(size=5000) > 0, "churn", "stay")
    names = [f"kind {place}" for place in range(12)]
    return made.assign(**{f"category_{place}": random.choice(names, 5000) for place in range(categories)}), classes


def kserve_bodies(inputs, outputs=(), as_table=False):
    """MLServer has to be told that the inputs are a table, and which of them are text."""
    parameters = {"content_type": "pd"} if as_table else {}
    message = grpc_request("m", inputs, outputs, parameters=parameters, typed=bool(outputs))
    entries = [head(name, each) | {"data": each.ravel().tolist()} for name, each in inputs.items()]
    for entry, sent in zip(entries, message.inputs, strict=True):
        if entry["datatype"] == "BYTES":
            entry["data"] = [each.decode() for each in entry["data"]]
            if as_table:
                entry["parameters"], sent.parameters["content_type"].string_param = {"content_type": "str"}, "str"
    document = {"inputs": entries} | ({"outputs": [{"name": name} for name in outputs]} if outputs else {})
    document |= {"parameters": parameters} if parameters else {}
    return {"JSON": json.dumps(document).encode(), "gRPC": message.SerializeToString()}


def probabilities(server, protocol, body):
    """They are each server's last output. This also gives the size of the reply."""
    if protocol == "gRPC":
        with grpc.insecure_channel(server.grpc_address) as channel:
            message = service_pb2.ModelInferResponse.FromString(reply := channel.unary_unary(INFER)(body, timeout=30))
        last, raw = message.outputs[-1], message.raw_output_contents
        values = [*last.contents.fp32_contents, *last.contents.fp64_contents]
        return values or np.frombuffer(raw[-1], f"f{int(last.datatype[2:]) // 8}"), len(reply)
    response = server.http.post("/v2/models/m/infer", content=body, headers={"content-type": "application/json"})
    document = response.raise_for_status().json()
    values = list(document["rows"][0].values())[1:] if "rows" in document else document["outputs"][-1]["data"]
    return values, len(response.content)


def checked_rate(server, protocol, body, expected, seconds):
    answer, size = probabilities(server, protocol, body)
    np.testing.assert_allclose(answer, expected, 1e-6)
    is_grpc = protocol == "gRPC"
    url = f"http://{server.grpc_address}{INFER}" if is_grpc else f"http://{server.rest_address}/v2/models/m/infer"
    return h2load.rate_of(
        url, {"content-type": f"application/{'grpc' if is_grpc else 'json'}"}, body, CLIENTS, seconds, size
    )


def show(title, ours, theirs, rounds):
    """Both map a name to a function that measures one round."""
    trial = {name: max(measure(), measure()) for name, measure in theirs.items()}
    print(f"\n{title}. MLServer's trials:", ", ".join(f"{name} {rate:.0f}" for name, rate in trial.items()), flush=True)
    best = {f"MLServer {name}": theirs[name] for name in sorted(trial, key=trial.get)[-2:]}
    rates = in_turns(ours | best, rounds, warm_up_rounds=1)
    peer = rates[max(best, key=lambda name: np.median(rates[name]))]
    for name, own in rates.items():
        print(f"{name:70} {np.median(own):8.1f} a second, {np.median(np.divide(own, peer)):.2f} times", flush=True)


def tabular(title, file, runtime, model, rows, options):
    row, is_table = rows[:1], hasattr(model, "steps")
    expected, matrix = model.predict_proba(row)[0], {"input": np.asarray(row)}
    forms, inputs = {}, matrix
    if hasattr(model, "feature_names_in_"):
        inputs = {
            name: strings(cell) if isinstance(cell, str) else np.array([cell]) for name, cell in row.iloc[0].items()
        }
        for form, sent in {"a record": row, "a record with a gap": row.assign(number_1=np.nan)}.items():
            forms[form] = json.dumps(as_records(sent)).encode(), model.predict_proba(sent)[0]
    forms |= {protocol: (body, expected) for protocol, body in kserve_bodies(inputs).items()}
    # MLServer is quickest with one matrix, which it takes for XGBoost even if the columns have names.
    peers_bodies = kserve_bodies(inputs if is_table else matrix, ["predict_proba"], is_table)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server("--model_name", "m", "--model_path", file))
        ours = {
            f"Corkage, {form}": partial(checked_rate, server, form, *sent, options.seconds)
            for form, sent in forms.items()
        }
        peers = {each: stack.enter_context(mlserver(each, runtime, file, OMP_NUM_THREADS="1")) for each in FOR_TABLES}
        theirs = {
            f"{protocol}{switches}": partial(checked_rate, peer, protocol, body, expected, options.seconds)
            for switches, peer in peers.items()
            for protocol, body in peers_bodies.items()
        }
        show(title, ours, theirs, options.rounds)


def with_xgboost(options, *, has_names):
    rows, classes = table(numbers=30, categories=0)
    rows = rows if has_names else rows.to_numpy()
    model = xgboost.XGBClassifier(n_estimators=100).fit(rows, classes == "stay")
    model.save_model(file := MODELS / "churn.json")
    title = f"XGBoost, 100 trees on 30 columns {'with' if has_names else 'without'} names"
    tabular(title, file, "mlserver_xgboost.XGBoostModel", model, rows, options)


def with_a_pipeline(options):
    rows, classes = table(numbers=8, categories=4)
    scaled = make_pipeline(SimpleImputer(), StandardScaler())
    columns = make_column_transformer((scaled, list(rows)[:8]), (OneHotEncoder(), list(rows)[8:]))
    joblib.dump(
        model := make_pipeline(columns, LogisticRegression()).fit(rows, classes), file := MODELS / "churn.joblib"
    )
    tabular(
        "A scikit-learn pipeline on 8 numbers and 4 categories",
        file,
        "mlserver_sklearn.SKLearnModel",
        model,
        rows,
        options,
    )


async def classify(session, server, text):
    body = {"inputs": [{"name": "text", "shape": [1], "datatype": "BYTES", "data": [text]}]}
    async with session.post(f"http://{server.rest_address}/v2/models/m/infer", json=body) as response:
        outputs = (await response.json())["outputs"]
    (classes,) = next(each["data"] for each in outputs if each["name"] == "classes")
    return {each["label"]: each["score"] for each in json.loads(classes)}["POSITIVE"]


def texts_a_second(server, seconds, known):
    """Every round has the same texts. `known` keeps the first score that any server has given each."""
    texts = endless_texts(0)

    def check(answer):
        assert abs(known.setdefault(*answer) - answer[1]) < 1e-3, answer

    async def measure():
        async with aiohttp.ClientSession() as session:

            async def ask():
                return (text := next(texts)), await classify(session, server, text)

            return await checked_round([ask] * TEXT_CLIENTS, seconds, check)

    return len(calls := run(measure())) / span_seconds(calls)


def with_sentiment(options):
    measure = partial(texts_a_second, seconds=4 * options.seconds, known={})
    with contextlib.ExitStack() as stack:
        flags = "--source_model", hub.SENTIMENT, "--model_name", "m", "--model_repository_path", MODELS
        ours = {"Corkage": partial(measure, stack.enter_context(Server(*flags)))}
        start = partial(mlserver, runtime="mlserver_pipeline.PipelineRuntime", uri=hub.SENTIMENT)
        theirs = {f"JSON{each}": partial(measure, stack.enter_context(start(each))) for each in FOR_TEXTS}
        show("DistilBERT's sentiment of 5 to 250 words", ours, theirs, options.rounds)


WORKLOADS = {
    "xgboost": partial(with_xgboost, has_names=False),
    "xgboost-named": partial(with_xgboost, has_names=True),
    "pipeline": with_a_pipeline,
    "sentiment": with_sentiment,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default=",".join(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=7)
    chosen = parser.parse_args()
    h2load.require()
    prepare()
    for workload in chosen.only.split(","):
        WORKLOADS[workload](chosen)
