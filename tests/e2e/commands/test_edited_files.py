"""Editing a config file changes its text, and nothing else about it."""

import json
import os

import pytest

from harness.server import run_corkage, write_config


@pytest.mark.parametrize("has_second_name", [False, True])
def test_a_config_keeps_its_mode_owner_attributes_and_links(tmp_path, has_second_name):
    config = write_config(tmp_path / "real.json", {})
    (link := tmp_path / "config.json").symlink_to(config)
    config.chmod(0o640)
    os.setxattr(config, "user.team", b"vision")
    if os.geteuid() == 0:
        os.chown(config, 1234, 5678)
    other = tmp_path / "second.json"
    if has_second_name:
        other.hardlink_to(config)

    def facts():
        status = config.stat()
        return status.st_mode, status.st_uid, status.st_gid, status.st_nlink, os.listxattr(config), link.is_symlink()

    before = facts()
    for flags, count in ((["--add_to_config", "--model_path", "/models/m"], 1), (["--remove_from_config"], 0)):
        assert run_corkage(*flags, "--config_path", link, "--model_name", "m").returncode == 0
        listed = json.loads((other if has_second_name else config).read_text())["model_config_list"]
        assert (len(listed), facts()) == (count, before)
