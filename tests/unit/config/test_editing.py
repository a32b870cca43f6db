import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from corkage.config.editing import add_entry, remove_entry
from corkage.errors import ConfigError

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
