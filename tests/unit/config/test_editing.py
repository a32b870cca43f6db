import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from corkage.config.editing import add_entry, remove_entry
from corkage.errors import ConfigError
from harness import models
from harness.server import run_corkage

ORIGINAL = """{
\t"$schema": "config.schema.json",
\t"model_config_list": [
\t\t{"config": {"name": "żółć", "scale": 1.50, "base_path": "a]"}} ,
\t\t{ "config": { "name": "b" } }
\t],
\t"unknown_to_us": [1e3]
}
""".replace("\n", "\r\n")


def names(path):
    return [entry["config"]["name"] for entry in json.loads(path.read_bytes())["model_config_list"]]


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
    assert names(config) == ["7"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_keeps_its_bytes_mode_and_link(tmp_path, encoding):
    real, link = tmp_path / "real.json", tmp_path / "config.json"
    real.write_bytes(ORIGINAL.encode(encoding))
    real.chmod(0o640)
    link.symlink_to(real)
    add_entry(link, {"name": "new"})
    assert names(real) == ["żółć", "b", "new"]
    remove_entry(link, "new")
    assert real.read_bytes() == ORIGINAL.encode(encoding)
    assert link.is_symlink()
    assert real.stat().st_mode & 0o777 == 0o640
    assert len(os.listdir(tmp_path)) == 2
    for name, left in (("żółć", ["b"]), ("b", [])):
        remove_entry(link, name)
        assert names(real) == left
    assert '"unknown_to_us": [1e3]' in real.read_text(encoding)


@pytest.mark.parametrize(
    ("content", "edit", "complaint"),
    [
        (ORIGINAL, lambda path: add_entry(path, {"name": "b"}), "already lists 'b'"),
        (ORIGINAL, lambda path: remove_entry(path, "B"), "did you mean 'b'"),
        (ORIGINAL[:50], lambda path: add_entry(path, {"name": "c"}), "not valid JSON"),
        ('{"model_config_list": {}}', lambda path: add_entry(path, {"name": "c"}), "expected"),
    ],
)
def test_a_refused_edit_changes_nothing(tmp_path, content, edit, complaint):
    (path := tmp_path / "config.json").write_bytes(content.encode())
    with pytest.raises(ConfigError, match=complaint):
        edit(path)
    assert path.read_bytes() == content.encode()


def test_edits_at_the_same_time_all_land(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: add_entry(tmp_path / "config.json", {"name": index}), map(str, range(24))))
    assert sorted(map(int, names(tmp_path / "config.json"))) == list(range(24))
