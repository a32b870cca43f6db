"""What earlier releases stored still opens. `tests/data/make_stored_by_releases.py` ran them to make the files."""

import tarfile

import numpy as np
import pytest

from harness import models
from harness.buckets import HashingBucket
from harness.calls import grpc_raw
from harness.mock_hub import mock_hub
from harness.server import ROOT, Server, free_ports
from harness.stand_ins import answering
from harness.text_models import TextModel, assert_close, embed, sentence, write_json
from harness.traffic import amount

pytestmark = pytest.mark.usefixtures("no_metadata_service")


def unpack(release, folder):
    with tarfile.open(ROOT / f"tests/data/stored_by_{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")


def without_hub():
    return {"HF_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"}


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_its_config_models_and_caches_serve_without_a_download(tmp_path, release):
    unpack(release, tmp_path)
    config, old_verdicts = (tmp_path / "config.json").read_bytes(), set(tmp_path.glob("cache/verdicts/*"))
    assert list(tmp_path.glob("cache/*.blob"))
    bucket, x = (
        HashingBucket({"m/1/model.onnx": (tmp_path / "bucket/m/1/model.onnx").read_bytes()}),
        np.ones((1, 64), "f"),
    )
    flags = "--config_path", tmp_path / "config.json", "--cache_dir", tmp_path / "cache"
    with answering(bucket) as url, Server(*flags, env=without_hub() | {"S3_ENDPOINT": url}) as server:
        assert [server.failure(name) or amount(server, name) for name in ("code", "s3", "hf")] == [2, 3, 4]
        for seed, name in enumerate(["dense", "ir"]):
            assert_close(grpc_raw(server, name, {"x": x})["y"], models.dense_answer(x, seed))
        if release != "0.1.0":
            assert old_verdicts
            expected = TextModel(tmp_path / "twin").means([sentence(50)], limit=32)
            assert_close(embed(server, "text", sentence(50)), expected)
    assert set(tmp_path.glob("cache/verdicts/*")) > old_verdicts
    assert (bucket.downloads, (tmp_path / "config.json").read_bytes()) == ([], config)


def test_a_model_that_was_pulled_into_the_cache_serves_without_the_hub(tmp_path):
    unpack("0.2.0", tmp_path)
    with Server("--source_model", "org/text", "--cache_dir", tmp_path / "cache", env=without_hub()) as server:
        assert_close(embed(server, "org/text", "red wine"), TextModel(tmp_path / "twin").means(["red wine"]))


def test_overwriting_a_pulled_model_keeps_its_flags_and_what_the_user_added(tmp_path):
    unpack("0.2.0", tmp_path)
    write_json(own := tmp_path / "models/org/text/own/notes.json", "mine")
    newer = TextModel(tmp_path / "hub/org/text", file="onnx/model.onnx", seed=1)
    (newer.folder / "1_Pooling/config.json").unlink()
    flags = "--source_model", "org/text", "--model_repository_path", tmp_path / "models", "--overwrite_models"
    with mock_hub(tmp_path / "hub") as hub, Server(*flags, env=hub.environment) as server:
        assert_close(embed(server, "org/text", sentence(50)), newer.means([sentence(50)], limit=32))
    assert own.read_text() == '"mine"'
