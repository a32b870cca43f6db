"""Says which library is missing or of the wrong release, with the command that mends it."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from corkage.servables.python.declarations import ContractError
from corkage.servables.python.install_command import install_command

# Only a known name is suggested, since anyone may have published a package under that of a user's own module.
_PACKAGES = {"sklearn": "scikit-learn", "imblearn": "imbalanced-learn", "mlflow": "mlflow-skinny"} | {
    name: name
    for name in (
        *("catboost", "category_encoders", "cloudpickle", "feature_engine", "joblib", "lightgbm", "lz4"),
        *("pandas", "pyarrow", "scipy", "skops", "statsmodels", "torch", "xgboost"),
    )
}


def mend(problem: str, *requirements: str) -> ContractError:
    command = install_command(sys.executable, *requirements, has_pip=bool(find_spec("pip")))
    return ContractError(f"{problem}; name another environment with the setting python, or run: {command}")


def other_release(package: str, saved: str, installed: str) -> ContractError:
    return mend(f"it was saved with {package} {saved}, and {installed} is installed", f"{package}=={saved}")


def release_of(version: str) -> list[str]:
    return version.split(".")[:2]


@contextmanager
def naming_what_is_amiss() -> Iterator[None]:
    """scikit-learn only warns of a model from another release, whose answers may be wrong."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield
        except ModuleNotFoundError as error:
            _refuse_other_release(caught)
            raise _missing(error.name or str(error)) from None
        except Exception:
            _refuse_other_release(caught)
            raise
        _refuse_other_release(caught)


def _refuse_other_release(caught: list[warnings.WarningMessage]) -> None:
    for warning in (each.message for each in caught):
        if saved := getattr(warning, "original_sklearn_version", None):
            installed = sys.modules["sklearn"].__version__
            if release_of(saved) != release_of(installed):
                raise other_release("scikit-learn", saved, installed) from None


def _missing(module: str) -> ContractError:
    top = module.partition(".")[0]
    if top in sys.modules:
        return ContractError(f"it needs {module}, so it was saved with another release of {top} than is installed")
    if package := _PACKAGES.get(top):
        return mend(f"it needs {package}, which is not installed", package)
    return ContractError(f"it needs the module {top!r}; install that for {sys.executable}, or put {top}.py beside it")
