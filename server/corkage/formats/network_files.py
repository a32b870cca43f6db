"""The formats that the tensor engines read: OpenVINO's IR, ONNX, Paddle, TensorFlow and TFLite."""

from corkage.engines.files import MODEL_SUFFIXES, is_model_file, pick_model_file
from corkage.formats.code_files import HANDLER_FILE
from corkage.formats.format import Format, Place, TaskSource, VersionFiles
from corkage.formats.generative_files import main_generative_file
from corkage.formats.model_files import model_files
from corkage.formats.task_files import as_task_with_tokenizer_nearby, is_text_model, with_text_files


def _from_file(place: Place, name: str) -> VersionFiles:
    name = name.removesuffix(".pdiparams") + ".pdmodel" if name.endswith(".pdiparams") else name
    model = model_files(place.folder, place.prefix, name, place.named)
    is_task = place.entry.settings.asks_for_task
    return as_task_with_tokenizer_nearby(model, place.folder, place.prefix) if is_task else model


def _in_folder(place: Place) -> VersionFiles | None:
    _, entry, named, folder, prefix = place
    if not main_generative_file(folder) and (main := pick_model_file(folder.files())):
        model = model_files(folder, prefix, main, named)
        # A numbered version is laid out for KServe, and settings such as `shape` only make sense for tensors.
        is_bare = not prefix and is_text_model(folder) and not entry.settings.reshaping_settings
        return with_text_files(model, folder, prefix, TaskSource(is_implied=True)) if is_bare else model
    # Triton keeps a model of several files in a folder such as model.savedmodel/ or model.onnx/.
    inner = [name for name in folder.folders() if name.startswith("model.")]
    return _in_folder(place.child(inner[0])) if len(inner) == 1 and HANDLER_FILE not in folder.files() else None


NETWORK = Format(
    (*MODEL_SUFFIXES, ".pdiparams"),
    _from_file,
    _in_folder,
    is_model_file,
    ".onnx, .xml with .bin, .pdmodel with .pdiparams, .pb, .tflite",
)
