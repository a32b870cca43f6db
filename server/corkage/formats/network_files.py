"""The formats that the tensor engines read: OpenVINO's IR, ONNX, Paddle, TensorFlow and TFLite."""

from corkage.engines.files import MODEL_SUFFIXES, is_model_file
from corkage.formats.code_files import HANDLER_FILE
from corkage.formats.format import Format, Place, TaskSource, VersionFiles
from corkage.formats.model_files import inner_model, model_files, model_in
from corkage.formats.task_files import as_task_with_tokenizer_nearby, is_text_model, with_text_files


def _from_file(place: Place, name: str) -> VersionFiles:
    name = name.removesuffix(".pdiparams") + ".pdmodel" if name.endswith(".pdiparams") else name
    model = model_files(place, name)
    return as_task_with_tokenizer_nearby(model, place) if place.entry.settings.asks_for_task else model


def _in_folder(place: Place) -> VersionFiles | None:
    if model := model_in(place):
        # A numbered version is laid out for KServe, and settings such as `shape` only make sense for tensors.
        is_bare = not place.prefix and is_text_model(place.folder) and not place.entry.settings.reshaping_settings
        return with_text_files(model, place, TaskSource(is_implied=True)) if is_bare else model
    return None if HANDLER_FILE in place.folder.files() else inner_model(place)


NETWORK = Format(
    (*MODEL_SUFFIXES, ".pdiparams"),
    _from_file,
    _in_folder,
    is_model_file,
    ".onnx, .xml with .bin, .pdmodel with .pdiparams, .pb, .tflite",
)
