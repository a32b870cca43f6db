"""config.json as the server and `corkage check` take it."""

import json

import jsonschema
import pytest

from harness import models
from harness.configs import AS_STRINGS, CLEAN, document
from harness.server import ROOT, Server, run_corkage
from harness.traffic import amount


def test_such_a_file_is_served_from_any_working_folder(tmp_path):
    models.adder(tmp_path / CLEAN["base_path"], 3)
    (tmp_path / "config.json").write_text(document(AS_STRINGS), "utf-8-sig", newline="\r\n")
    with Server("--config_path", tmp_path / "config.json", cwd="/") as server:
        assert amount(server, "café") == 3


def test_check_reports_every_problem_at_once(tmp_path):
    models.adder(tmp_path / "m.onnx")
    entries = [
        {"name": "good", "base_path": "m.onnx", "plugin_config": {"AFFINITY": "NONE"}},
        {"name": "typo", "base_path": "m.onnx", "target_devise": "CPU", "nireq": "x"},
        {"name": "value", "base_path": "m.onnx", "layout": "NXC"},
        {"name": "missing", "base_path": "n.onnx"},
        {"name": "property", "base_path": "m.onnx", "target_device": "CPU", "plugin_config": {"NUM_STREAM": 1}},
    ]
    (tmp_path / "config.json").write_text(document(*entries))
    result = run_corkage("check", cwd=tmp_path)
    lines = result.stdout.splitlines()
    assert (result.returncode, result.stderr, lines[-1]) == (1, "", "config.json: 5 models, 5 problems")
    for expected in [
        "warning: config.json:4: model_config_list[0].config (good): OpenVINO no longer has AFFINITY",
        "error: config.json:16: model_config_list[1].config.target_devise: unknown key (did you mean 'target_device'?)",
        "error: config.json:17: model_config_list[1].config.nireq: 'x' should be a valid integer",
        "error: config.json:24: model_config_list[2].config.layout: 'NXC'",
        "error: config.json:28: model_config_list[3].config (missing): ",
        "error: config.json:34: model_config_list[4].config (property): plugin_config: NUM_STREAM is not",
    ]:
        assert any(line.startswith(expected) for line in lines), expected
    assert run_corkage("check", "--no_load", cwd=tmp_path).stdout.endswith("3 problems\n")
    assert run_corkage("check", "--config_path", ROOT / "config.json").returncode == 0


def test_the_published_schema_judges_files():
    schema = json.loads((ROOT / "docs/config.schema.json").read_text())
    for text in (document(CLEAN), (ROOT / "config.json").read_text()):
        jsonschema.validate(json.loads(text), schema)
    for wrong in ({"name": "m", "nireqs": 1}, {"base_path": "m"}, {"name": "m", "backend": "torch"}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(json.loads(document(wrong)), schema)
