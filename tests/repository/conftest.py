from pathlib import Path

import pytest

from harness.server import Server, write_config


class Site:
    """A server that polls quickly, shared by a module's tests. Each test sets the whole config anew."""

    def __init__(self, folder: Path, *flags):
        self.config = write_config(folder / "config.json", {})
        self.server = Server("--config_path", self.config, *flags)

    def configure(self, **models):
        write_config(self.config, models)

    def serve(self, **models):
        self.configure(**models)
        return self.server.reload()


@pytest.fixture(scope="package")
def polled(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("polled"), "--file_system_poll_wait_seconds", 0.05)
    with site.server:
        yield site


@pytest.fixture(scope="package")
def unpolled(tmp_path_factory):
    site = Site(tmp_path_factory.mktemp("unpolled"), "--file_system_poll_wait_seconds", 0)
    with site.server:
        yield site
