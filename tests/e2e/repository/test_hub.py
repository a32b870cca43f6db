import json
import os
import time
from email.utils import formatdate

import numpy as np
import pytest

from harness import hub, models
from harness.calls import grpc_raw
from harness.mock_hub import mock_hub
from harness.server import Server, free_ports, run_corkage, wait_until, write_config
from harness.stand_ins import answering
from harness.traffic import amount

LOCATION = f"hf://{hub.MINILM}/onnx/model.onnx"


@pytest.fixture(scope="module")
def commit():
    return hub.download(hub.MINILM, "config.json").parent.name


@pytest.mark.slow
def test_a_model_is_served_from_the_hub_and_then_without_it(commit, tmp_path):
    ids = np.array([[101, 7592, 102]])
    inputs = {"input_ids": ids, "attention_mask": 0 * ids + 1, "token_type_ids": 0 * ids}
    flags = ["--model_name", "minilm", "--model_path", LOCATION, "--cache_dir", tmp_path]
    answers = []
    for environment in ({}, {"HF_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"}):
        with Server(*flags, env=environment) as server:
            answers.append(grpc_raw(server, "minilm", inputs)["last_hidden_state"])
            assert server.reload().status_code == 200
    assert answers[0].shape == (1, 3, 384)
    assert np.array_equal(*answers)
    assert [path.name for path in (tmp_path / "huggingface").rglob("*.onnx")] == ["model.onnx"]


def test_a_reader_of_a_branch_that_moves_sees_a_whole_commit(commit, tmp_path):
    pointer = tmp_path / "huggingface" / f"models--{hub.MINILM.replace('/', '--')}" / "refs" / "main"
    pointer.parent.mkdir(parents=True)
    pointer.write_text("0" * 40)
    with pointer.open() as reader, Server("--model_name", "minilm", "--model_path", LOCATION, "--cache_dir", tmp_path):
        assert (reader.read(), pointer.read_text()) == ("0" * 40, commit)


def test_a_damaged_download_is_never_served_and_does_not_stay_in_the_cache(tmp_path):
    good = models.adder(tmp_path / "hub/org/repo/model.onnx", 1).read_bytes()
    config = write_config(tmp_path / "config.json", {"m": {"base_path": "hf://org/repo"}})
    flags = ["--config_path", config, "--cache_dir", tmp_path, "--file_system_poll_wait_seconds", 0]
    with mock_hub(tmp_path / "hub") as mock:
        mock.damaged.add("model.onnx")
        with Server(*flags, env=mock.environment) as server:
            assert "model.onnx arrived damaged" in server.failure("m")
            assert list(tmp_path.glob("huggingface/*/blobs/*")) == []
            mock.damaged.clear()
            server.reload()
            assert amount(server, "m") == 1
        (cached,) = tmp_path.glob("huggingface/*/blobs/*")
        models.adder(tmp_path / "other.onnx", 2).replace(cached)
        with Server(*flags, env=mock.environment) as server:
            assert (amount(server, "m"), cached.read_bytes()) == (1, good)


def test_a_revision_and_a_folder(commit):
    shown = json.loads(run_corkage("inspect", f"hf://{hub.MINILM}@{commit}/onnx", "--json").stdout)
    assert shown["outputs"][0]["name"] == "last_hidden_state"


@pytest.mark.parametrize("path", ["/openvino", "/model.onnx"])
def test_a_wrong_path_lists_the_models(commit, path):
    assert "are: onnx/model.onnx" in run_corkage("inspect", f"hf://{hub.MINILM}{path}").stderr


@pytest.mark.parametrize(
    ("location", "complaint"), [("hf://model", "expected hf://org/repo"), ("hf://a/b", "hf://a/b: ")]
)
def test_mistakes_and_an_unreachable_hub(location, complaint):
    result = run_corkage("inspect", location, env=os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}"})
    assert result.returncode == 1, result.stderr
    assert result.stderr.count("\n") == 1, result.stderr
    assert complaint in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "retry_after", "least_seconds"),
    [(401, None, [2, 4]), (429, "5", [5]), (503, "a date", [4])],
)
def test_a_hub_that_refuses_is_left_alone_for_longer_and_longer(tmp_path, status, retry_after, least_seconds):
    asked = []

    def refuse(request):
        if "/api/models/" in request.path:
            asked.append(time.monotonic())
        wait = formatdate(time.time() + 6, usegmt=True) if retry_after == "a date" else retry_after
        return status, {"retry-after": wait} if wait else {}, b"{}"

    config = write_config(tmp_path / "config.json", {"m": {"base_path": "hf://org/private"}})
    flags = ["--config_path", config, "--cache_dir", tmp_path, "--file_system_poll_wait_seconds", 0.05]
    with answering(refuse) as url, Server(*flags, env={"HF_ENDPOINT": url}) as server:
        wait_until(lambda: len(asked) > len(least_seconds))
        assert all(np.diff(asked)[: len(least_seconds)] >= least_seconds), np.diff(asked)
        assert str(status) in server.failure("m")
        before = len(asked)
        server.reload()
        assert len(asked) > before
