import json
import os

from harness import models
from harness.server import run_corkage


def test_list_add_check_and_remove(tmp_path):
    for path in ("repository/a/1/m.onnx", "repository/org/b/m.onnx", "repository/c.onnx"):
        models.adder(tmp_path / path)
    (tmp_path / "repository/empty").mkdir()
    environment = os.environ | {"OVMS_MODEL_REPOSITORY_PATH": str(tmp_path / "repository")}
    assert run_corkage("--list_models", env=environment).stdout.split() == ["a", "c", "org/b"]

    config = tmp_path / "repository/config.json"
    assert run_corkage("--add_to_config", "--model_name", "a", env=environment).returncode == 0
    flags = [
        "--model_path",
        "repository/c.onnx",
        "--nireq",
        "2",
        "--plugin_config",
        '{"NUM_STREAMS": 1}',
        "--mean",
        "1",
    ]
    assert (
        run_corkage("--add-to-config", "--config_path", config, "--model_name", "7", *flags, cwd=tmp_path).returncode
        == 0
    )
    assert json.loads(config.read_text())["model_config_list"][1]["config"] == {
        "name": "7",
        "base_path": "c.onnx",
        "nireq": 2,
        "plugin_config": {"NUM_STREAMS": 1},
        "mean": "1",
    }
    assert run_corkage("check", config).returncode == 0
    assert run_corkage("--add_to_config", "--model_name", "d", "--shape", "wide", env=environment).returncode == 64
    assert run_corkage("--remove_from_config", "--model_name", "a", env=environment).returncode == 0
    assert [entry["config"]["name"] for entry in json.loads(config.read_text())["model_config_list"]] == ["7"]
