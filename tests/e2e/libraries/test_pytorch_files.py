"""`.pt2` files and TorchScript, in the converter's environment, which has PyTorch."""

import json
import subprocess

import numpy as np
import pandas as pd
import pytest

from corkage_client import Client, InvalidRequest
from harness import hub
from harness.bursts import burst, post_json
from harness.server import Server, write_config

pytestmark = pytest.mark.slow
SAVING = """
import numpy as np, torch
from torch import nn

torch.manual_seed(0)
x, ids, images = torch.randn(20, 4), torch.randint(9, (3, 7)), torch.randn(3, 3, 20, 24)
rows, length = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
dense = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.ReLU(), nn.Linear(16, 3))
pictures = nn.Sequential(nn.Conv2d(3, 5, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 2)

    def forward(self, ids, gain, *, mask):
        vectors = self.table(ids) * mask[..., None] * gain
        return {"tokens": vectors, "total": vectors.sum(1)}


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def export(name, model, *arguments, **options):
    torch.export.save(torch.export.export(model, arguments, **options), f"{name}.pt2")


export("training", dense, x)
torch.jit.script(dense).save("scripted.pt")
export("exported", dense.eval(), x, dynamic_shapes=[{0: rows}])
export("fixed", dense, x[:2])
torch.jit.trace(pictures, images[:1]).save("traced.pt")
export("centred", Centred(), x, dynamic_shapes=[{0: rows}])
torch.jit.script(Centred()).save("untyped.pt")
both, words = {0: rows, 1: length}, Words()
export("words", words, ids, 2, kwargs={"mask": ids > 2}, dynamic_shapes={"ids": both, "gain": None, "mask": both})
torch.save(dense.state_dict(), "weights.pt")
with torch.no_grad():
    answers = {"dense": dense(x), "pictures": pictures(images), **words(ids[:, :5], 2, mask=ids[:, :5] > 2)}
np.savez("known.npz", x=x, ids=ids[:, :5], images=images, **answers)
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder, python = tmp_path_factory.mktemp("pytorch"), hub.converters_python()
    (folder / "saving.py").write_text(SAVING)
    subprocess.run([python, "saving.py"], cwd=folder, check=True)
    (folder / "labels.txt").write_text("red\nwhite\nrosé\n")
    for name in ("traced.pt", "words.pt2", "centred.pt2"):
        (folder / "unlabelled").mkdir(exist_ok=True)
        (folder / name).rename(folder / "unlabelled" / name)
    entries = {file.stem: {"base_path": file, "python": python} for file in folder.rglob("*.pt*")}
    entries["cuda"] = entries["exported"] | {"target_device": "CUDA.7"}
    with (
        Server("--config_path", write_config(folder / "config.json", entries)) as server,
        Client(f"grpc://{server.grpc_address}") as client,
    ):
        yield server, client, np.load(folder / "known.npz")


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("name", ["exported", "scripted"])
def test_rows_get_pytorch_s_answers_in_shared_batches(served, name):
    server, client, known = served
    runtime = server.runtime(name)
    assert (runtime["backend"], bool(runtime["dynamic_batching"]), runtime["inputs"][0]["shape"]) == (
        "pytorch",
        True,
        [-1, 4],
    )
    replies = burst(server, [post_json(f"/v2/models/{name}/infer", [row]) for row in known["x"].tolist()])
    assert_close([json.loads(body)["outputs"]["output"][0] for _, body in replies], known["dense"])
    table = client.infer_table(name, pd.DataFrame(known["x"]))
    assert list(table) == ["output_red", "output_white", "output_rosé"]
    assert_close(table, known["dense"])


def test_names_shapes_and_types_come_from_the_file(served):
    server, client, known = served
    answer = client.infer("words", {"ids": known["ids"], "mask": known["ids"] > 2})
    assert_close(answer["tokens"], known["tokens"])
    assert_close(answer["total"], known["total"])
    with pytest.raises(InvalidRequest, match="index out of range"):
        client.infer("words", {"ids": [[99, 1]], "mask": [[True, True]]})
    assert_close(client.infer("traced", known["images"])["output"], known["pictures"])
    assert server.runtime("traced")["inputs"][0]["shape"] == [-1, 3, -1, -1]
    assert_close(client.infer("fixed", known["x"][:2])["output"], known["dense"][:2])
    with pytest.raises(InvalidRequest, match=r"Expected: \(2,4\)"):
        client.infer("fixed", known["x"])


def test_rows_that_mix_share_no_batch(served):
    server, _, _ = served
    assert "depends on the other rows" in server.runtime("centred")["backend_reason"]
    for name in ("centred", "untyped"):
        posts = [post_json(f"/v2/models/{name}/infer", [[value + 0.5] * 4]) for value in range(9)]
        assert {body.partition(b'"output":')[2] for _, body in burst(server, posts)} == {b"[[0.0,0.0,0.0,0.0]]}}"}


def test_what_cannot_be_served_says_why(served):
    server, _, _ = served
    assert "call eval() before you export it" in server.failure("training")
    assert "What torch.save writes needs the code of its model" in server.failure("weights")
    assert "finds no such GPU" in server.failure("cuda")
