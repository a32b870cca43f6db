import pytest

from corkage.config.config_file import ModelEntry
from corkage.config.model_settings import ModelSettings
from corkage.formats.discovery import find_models, find_versions
from corkage.storage.local import LocalFolder, LocalStorage


def touch(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).touch()


@pytest.mark.parametrize("others", [["1/a.gguf"], ["1/tokenizer.json", "1/config.json", "1/onnx/model.onnx"]])
def test_a_model_one_folder_deeper_comes_before_a_task_that_nobody_asked_for(tmp_path, others):
    touch(tmp_path, "1/model.savedmodel/saved_model.pb", *others)
    found = find_versions(LocalStorage(str(tmp_path)), ModelEntry(ModelSettings(name="m")), {}, force=True)
    assert (found.sources[1].main, found.sources[1].task) == ("1/model.savedmodel/saved_model.pb", None)


def test_a_version_with_leading_zeros_does_not_hide_the_models_beside_it(tmp_path):
    touch(tmp_path, "team/01/model.onnx", "team/ranker/1/model.onnx")
    assert [name for name, _ in find_models(LocalFolder(str(tmp_path)))] == ["team", "team/ranker"]
