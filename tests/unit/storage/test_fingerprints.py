import pytest

from corkage.config.config_file import ModelEntry
from corkage.config.model_settings import ModelSettings
from corkage.formats.discovery import find_versions
from corkage.storage.fingerprints import ScanCache
from corkage.storage.local import LocalStorage
from harness import models
from harness.server import wait_until

CHANGES = {
    "a new version": lambda folder: models.adder(folder / "2/m.onnx"),
    "a rewritten file": lambda folder: models.adder(folder / "1/m.onnx", 2),
    "a new companion": lambda folder: (folder / "1/mapping_config.json").write_text("{}"),
    "a removed file": lambda folder: (folder / "1/m.onnx").unlink(),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: models.adder(tmp_path_factory.mktemp("stamps") / "1/m.onnx").parents[1] for name in CHANGES}


@pytest.mark.parametrize("change", CHANGES)
def test_a_search_is_skipped_only_until_something_changes(folders, change):
    storage, entry, last = LocalStorage(str(folders[change])), ModelEntry(ModelSettings(name="m")), ScanCache()

    def search():
        return last.repeat(entry, lambda: find_versions(storage, entry, {}, force=False), force=False)

    wait_until(lambda: search() is search(), "the files to be old enough to trust")
    before = search()
    CHANGES[change](folders[change])
    assert search() != before
