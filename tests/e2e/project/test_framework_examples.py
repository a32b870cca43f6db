"""Each example is run as its files say, and gives what its framework does in process."""

import json
import runpy
import shutil
import subprocess
import sys
from importlib.resources import files

import numpy as np
import pandas as pd
import pytest

from corkage_client import Client, InvalidRequest
from harness import hub
from harness.server import ROOT, Server, require_curl, run_corkage

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
# A temple in Beijing, photographed by danielbuechele (CC BY 2.0), as it ships with scikit-learn.
PHOTOGRAPH = files("sklearn.datasets") / "images/china.jpg"
SENTIMENTS = """
import json, sys, transformers
print(json.dumps(transformers.pipeline("sentiment-analysis", sys.argv[1])(sys.argv[2:])))
"""
# The picture is prepared as torchvision's Resize(256), CenterCrop(224) and Normalize do.
CLASSES = """
import json, runpy, sys, numpy as np, torch, PIL.Image
network = runpy.run_path("export.py")["network"]
image = PIL.Image.open(sys.argv[1])
image = image.resize((256 * image.width // image.height, 256), PIL.Image.BILINEAR)
left = round((image.width - 224) / 2)
pixels = (np.asarray(image)[16:240, left : left + 224] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
best = network(torch.tensor(pixels).float().permute(2, 0, 1)[None]).logits[0].softmax(0).topk(5)
print(json.dumps({network.config.id2label[int(index)]: float(score) for score, index in zip(*best)}))
"""


@pytest.fixture
def example(tmp_path):
    return lambda name: shutil.copytree(ROOT / "examples" / name, tmp_path / name)


def mean_batch(server, name):
    (statistics,) = server.get(f"/v2/models/{name}/stats")["model_stats"]
    return statistics["inference_count"] / statistics["execution_count"]


def test_a_pipeline_with_text_and_numbers_from_a_dataframe_and_from_csv(example):
    folder = example("wines")
    trained = runpy.run_path(str(folder / "train.py"))
    pipeline, wines = trained["pipeline"], trained["wines"]
    names = [f"output_probability_{name}" for name in pipeline.classes_]
    with Server("--model_name", "wines", "--model_path", folder / "wines.onnx") as server:
        url = f"http://{server.rest_address}"
        assert names[-1].encode() in subprocess.check_output([sys.executable, folder / "score.py", url])
        assert run_corkage("infer", url, "wines", "wines.csv", "--output", "scored.csv", cwd=folder).returncode == 0
        unseen = wines.assign(note=wines["note"][::-1].str.upper().tolist(), region="Tokaj")
        with Client(url) as client:
            cases = [(each, client.infer_table("wines", each)) for each in (wines, unseen)]
    for table, scored in [*cases, (wines, pd.read_csv(folder / "scored.csv"))]:
        assert scored["output_label"].tolist() == pipeline.predict(table).tolist()
        np.testing.assert_allclose(scored[names], pipeline.predict_proba(table), atol=1e-4)


def test_lightgbm_with_batching(example):
    folder = example("lightgbm")
    try:
        trained = runpy.run_path(str(folder / "train.py"))
    except OSError as error:
        pytest.skip(f"needs OpenMP's library for LightGBM ({error})")
    classifier, rows = trained["classifier"], trained["measurements"].copy()
    rows[::7, 12] = np.nan
    with Server("--config_path", folder / "config.json") as server, Client(f"grpc://{server.grpc_address}") as client:
        answers = list(client.map("cultivar", rows[:, None], concurrency=32))
        assert mean_batch(server, "cultivar") > 1
        assert (
            client.infer_table("cultivar", pd.DataFrame(rows))["cultivar"].tolist() == classifier.predict(rows).tolist()
        )
        assert "requirements.txt" not in server.log
    assert np.array_equal(np.vstack([each["probabilities"] for each in answers]), classifier.predict_proba(rows))


@pytest.mark.slow
def test_sentiment_from_raw_text_batches_callers_of_different_lengths(example):
    folder, python = example("sentiment"), hub.converters_python()
    hub.download(SST2, "config.json")
    export = ["export", "openvino", "--model", SST2, "--task", "text-classification", "--weight-format", "fp32"]
    # No two have the same number of tokens, so only padding lets any share a batch.
    texts = [f"{('A lovely wine', 'Sour, sadly', 'It is a café')[n % 3]}{' now' * (3 * n)}." for n in range(12)]
    with subprocess.Popen([python, "-c", SENTIMENTS, SST2, *texts], stdout=subprocess.PIPE) as reference:
        subprocess.run([python.with_name("optimum-cli"), *export, "distilbert"], cwd=folder, check=True)
        expected = json.loads(reference.communicate()[0])
    with Server("--config_path", folder / "config.json") as server:
        path, headers = "/v2/models/sentiment/infer", {"content-type": "text/plain"}
        with Client(f"grpc://{server.grpc_address}") as client:
            outputs = client.map("sentiment", texts, concurrency=len(texts))
            answers = [{"label": each["label"][0].decode(), "score": each["score"][0]} for each in outputs]
            assert mean_batch(server, "distilbert") > 1
            answers += client.infer_table("sentiment", [{"text": text} for text in texts])
            with pytest.raises(InvalidRequest, match="at most 512"):
                client.infer("sentiment", "wine " * 600)
        posted = server.http.post(path, content=texts[0], headers=headers).json()["outputs"]
        answers.append({name: values[0] for name, values in posted.items()})
    assert answers == [
        each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in [*expected * 2, expected[0]]
    ]


@pytest.mark.slow
def test_named_classes_from_one_curl_of_a_jpeg(example):
    require_curl()
    folder, python = example("resnet"), hub.converters_python()
    hub.download(hub.RESNET, "config.json")
    expected = json.loads(subprocess.check_output([python, "-c", CLASSES, PHOTOGRAPH], cwd=folder).splitlines()[-1])
    with Server("--config_path", folder / "config.json") as server:
        url = f"{server.rest_address}/v2/models/resnet/infer?top_k=5&softmax=true"
        for sending in (
            ["-H", "Content-Type: image/jpeg", "--data-binary", f"@{PHOTOGRAPH}"],
            ["-F", f"f=@{PHOTOGRAPH}"],
        ):
            (classes,) = json.loads(subprocess.check_output(["curl", "-s", url, *sending]))["classes"]
            assert [each["label"] for each in classes] == list(expected)
            np.testing.assert_allclose([each["score"] for each in classes], list(expected.values()), rtol=0.05)
