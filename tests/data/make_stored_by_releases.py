"""Runs each earlier release, and packs what it stores into `stored_by_<release>.tar.xz` in this folder.

The archives are committed so that the tests need no history. To add a release, list it and run this in a clone:

    PYTHONPATH=tests python tests/data/make_stored_by_releases.py 0.2.0
"""

import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from harness import models
from harness.buckets import HashingBucket
from harness.handlers import handler
from harness.mock_hub import mock_hub
from harness.server import ROOT, Server, run_corkage
from harness.stand_ins import answering
from harness.text_models import TextModel

COMMITS = {"0.1.0": "2c30444", "0.2.0": "2762171"}
# 0.1.0 had no `--pull`.
CAN_PULL = {"0.2.0"}


def write_sources(site):
    models.dense(site / "models/dense/1/model.onnx")
    models.ir_dense(site / "models/ir/1/model.xml", seed=1)
    handler(site / "models/code/1/model.py", 'return [Tensor("y", np.asarray(inputs[0]) + 2)]')
    models.adder(site / "bucket/m/1/model.onnx", 3)
    models.adder(site / "hub/org/adder/model.onnx", 4)
    TextModel(site / "hub/org/text", file="onnx/model.onnx").with_modules()


def store(release, site, environment):
    def run(*arguments):
        result = run_corkage(*arguments, env=environment, cwd=site)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert release in run("--version")
    paths = {name: f"models/{name}" for name in ("dense", "ir", "code")} | {"s3": "s3://b/m", "hf": "hf://org/adder"}
    if release in CAN_PULL:
        run("--pull", "--source_model", "org/text", "--model_repository_path", "models", "--truncate")
        run("--pull", "--source_model", "org/text", "--cache_dir", "cache")
        paths["text"] = "models/org/text"
    for name, path in paths.items():
        settings = ["--nireq", "2", "--plugin_config", '{"NUM_STREAMS": 1}'] if name == "ir" else []
        run("--add_to_config", "--config_path", "config.json", "--model_name", name, "--model_path", path, *settings)
    with Server("--config_path", "config.json", "--cache_dir", "cache", env=environment, cwd=site) as server:
        assert not any(map(server.failure, paths)), server.log


def without_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def make(release):
    with tempfile.TemporaryDirectory() as scratch:
        code, site = Path(scratch, "code"), Path(scratch, "site")
        packed = subprocess.check_output(["git", "archive", COMMITS[release], "server", "client"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            archive.extractall(code, filter="data")
        write_sources(site)
        bucket = HashingBucket({"m/1/model.onnx": (site / "bucket/m/1/model.onnx").read_bytes()})
        with mock_hub(site / "hub") as hub, answering(bucket) as url:
            old = {"PYTHONPATH": os.pathsep.join([str(code / "server"), str(code / "client")]), "S3_ENDPOINT": url}
            store(release, site, hub.environment | old)
        shutil.rmtree(site / "hub/.home", ignore_errors=True)
        with tarfile.open(Path(__file__).with_name(f"stored_by_{release}.tar.xz"), "w:xz") as archive:
            archive.add(site, ".", filter=without_owner)


if __name__ == "__main__":
    for each in sys.argv[1:]:
        make(each)
