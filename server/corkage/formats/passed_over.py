"""The messages that explain why a file or a folder is not served."""

from collections.abc import Collection

from corkage.errors import short_repr
from corkage.storage.interface import Folder
from corkage.tasks.model_folder import is_module_folder

ENSEMBLE = "Triton's ensembles are not supported; write its steps as a pipeline in config.json"
_MOST_NAMES = 8
_ADVICE = {
    (".ort",): "is in ONNX Runtime's own format; serve the .onnx file that it was made from",
    (".pdiparams",): "needs a .pdmodel file; for Paddle's newer .json format, convert with paddle2onnx",
    (".graphdef",): "is a frozen TensorFlow graph; rename it to end in .pb",
    (".plan", ".engine"): "is a TensorRT engine; serve the .onnx file that it was built from",
    (".safetensors",): "holds PyTorch weights; save the model with torch.export, or load it in a model.py",
    (".h5", ".keras"): "is a Keras model; export it as a SavedModel",
    (".pkl", ".pickle", ".joblib", ".skops", ".pt2", ".pt", ".pth"): (
        "may run code as it is opened, so it is served only if base_path names it, or if its name begins with 'model.'"
    ),
}


def not_a_model(name: str, expected: str) -> str:
    return _advice([name]) or f"{name} is not a model that can be served. Expected {expected}"


def no_model_in(folder: Folder, place: str, expected: str) -> str:
    names = [*sorted(folder.files()), *(f"{name}/" for name in sorted(folder.folders()))]
    found = f", only {_listed(names)}" if names else ""
    return f"{place} holds no model{found}. {_advice(names) or f'Expected {expected}'}"


def misnamed_versions(root: Folder, versions: Collection[str]) -> list[str]:
    """A warning, if folders such as `v2` or `2.1` lie beside what is served."""
    names = [f"{name}/" for name in sorted(root.folders()) if name not in versions and _looks_like_a_version(name)]
    rule = "a version's folder is named by a whole number from 1, such as 2/"
    return [f"passed over {_listed(names)}: {rule}"] if names else []


def _looks_like_a_version(name: str) -> bool:
    return name.lower().removeprefix("version").lstrip("v_- ")[:1].isdigit() and not is_module_folder(name)


def _advice(names: Collection[str]) -> str | None:
    fitting = (f"{name} {text}" for ends, text in _ADVICE.items() for name in names if name.lower().endswith(ends))
    return next(fitting, None)


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(short_repr, names[:_MOST_NAMES])) + more
