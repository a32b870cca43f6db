"""The files of other libraries, each of which a handler of ours serves in that library."""

from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

from corkage.config.kind_settings import LibrarySettings, PyTorchSettings
from corkage.engines.files import LABELS_FILE
from corkage.errors import LoadError
from corkage.formats.code_files import HANDLER_FILE, code_in, everything_in
from corkage.formats.format import Format, Place, VersionFiles
from corkage.servables import libraries
from corkage.servables.python.environment import REQUIREMENTS_FILE

MLFLOW_FILE = "MLmodel"
_PICKLES, _PYTORCH = (".joblib", ".pkl", ".pickle"), (".pt2", ".pt", ".pth", ".torchscript")
_OF_XGBOOST, _OF_LIGHTGBM, _OF_SKOPS = (".ubj", ".json", ".bst"), (".txt", ".lgb"), (".skops",)
_SUFFIXES = (*_PICKLES, *_PYTORCH, *_OF_XGBOOST, *_OF_LIGHTGBM, *_OF_SKOPS)


def is_booster_file(name: str) -> bool:
    """Only these endings leave no doubt that a file is a model, and that opening it runs no code."""
    return name.lower().endswith((".ubj", ".lgb"))


def _is_offered(suffixes: tuple[str, ...], name: str) -> bool:
    """Any other file is served only if it is named, so that none is opened for merely lying in a folder."""
    stem, dot, ending = name.lower().rpartition(".")
    return dot + ending in suffixes and (stem == "model" or is_booster_file(name))


def _with_companions(place: Place, name: str, *, may_need_code: bool) -> VersionFiles:
    files = place.version(name, LABELS_FILE, REQUIREMENTS_FILE)
    return files.with_files(code_in(place, owns_folder=False)) if may_need_code else files


def _library(suffixes: tuple[str, ...], handler: str, described_as: str, *, runs_code: bool = False) -> Format:
    from_file = partial(_with_companions, may_need_code=suffixes in (_PICKLES, _OF_SKOPS))

    def in_folder(place: Place) -> VersionFiles | None:
        files = place.folder.files()
        offered = sorted(filter(partial(_is_offered, _SUFFIXES), files))
        if len(offered) > 1:
            raise LoadError(f"found several models ({', '.join(offered)}); keep one, or point base_path at the file")
        # Paddle's newer files are called model.json too.
        is_ours = offered and _is_offered(suffixes, offered[0]) and "model.pdiparams" not in files
        return from_file(place, offered[0]) if is_ours else None

    marks_folder = partial(_is_offered, suffixes)
    return Format(
        suffixes, from_file, in_folder, marks_folder, described_as, runs_code, _handler(handler), LibrarySettings
    )


def _handler(module: str) -> Path:
    return Path(libraries.__file__).with_name(f"{module}.py")


def _mlflow_folder(place: Place) -> VersionFiles | None:
    files = place.folder.files()
    if MLFLOW_FILE not in files or (HANDLER_FILE in files and _has_handler(place)):
        return None
    return VersionFiles.of(place.prefix + MLFLOW_FILE, everything_in(place))


def _has_handler(place: Place) -> bool:
    """MLflow may keep a model's own code under the name that a handler has."""
    assert place.storage
    code = place.version(HANDLER_FILE)
    # Under this other spelling, its download does not displace that of a whole handler.
    return _is_handler(place.storage.fetch(code._replace(main=f"./{code.main}")), code.fingerprints)


@lru_cache(maxsize=256)
def _is_handler(file: Path, fingerprints: Hashable) -> bool:
    return b"OvmsPythonModel" in file.read_bytes()


MLFLOW = Format(
    (),
    Place.version,
    _mlflow_folder,
    MLFLOW_FILE.__eq__,
    MLFLOW_FILE,
    runs_code=True,
    handler=_handler("mlflow_models"),
    settings=LibrarySettings,
)
XGBOOST = _library(_OF_XGBOOST, "xgboost_models", "XGBoost's model.json or .ubj")
LIGHTGBM = _library(_OF_LIGHTGBM, "lightgbm_models", "LightGBM's model.txt")
PICKLE = _library(_PICKLES, "pickled_models", "model.joblib, model.pkl", runs_code=True)
SKOPS = _library(_OF_SKOPS, "skops_models", "model.skops")
PYTORCH = replace(_library(_PYTORCH, "pytorch_models", "model.pt2, model.pt", runs_code=True), settings=PyTorchSettings)
