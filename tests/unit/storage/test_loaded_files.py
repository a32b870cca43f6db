import pytest

from corkage.errors import LoadError
from corkage.storage.loaded_files import LoadedFiles


def test_files_that_have_changed_are_not_copied_at_all(tmp_path):
    (file := tmp_path / "model.onnx").write_text("old")
    files = LoadedFiles([file], is_download=False)
    file.write_text("another")
    with pytest.raises(LoadError, match="have changed since it was loaded"):
        files.copy(tmp_path / "cache")
    assert not (tmp_path / "cache").exists()
