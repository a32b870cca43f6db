"""A model that joblib or pickle has saved."""

import pickle
import re
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from corkage.servables.libraries.estimators import predictor_for
from corkage.servables.libraries.library_handler import LibraryHandler
from corkage.servables.libraries.mending import other_release, release_of
from corkage.servables.libraries.predictor import Predictor
from corkage.servables.python.declarations import ContractError

_SAVED_BY = re.compile(rb"_sklearn_version.{1,8}?(\d+\.\d+\.\d+)", re.DOTALL)


class OvmsPythonModel(LibraryHandler):
    def load(self, file: Path, kwargs: dict[str, Any]) -> Predictor:
        try:
            model = _unpickled(file)
        except (AttributeError, ImportError, TypeError, ValueError) as error:
            # Another release may lack a class that the file names, and then never gets as far as its own warning.
            saved, installed = (
                _SAVED_BY.search(file.read_bytes()),
                getattr(sys.modules.get("sklearn"), "__version__", ""),
            )
            if saved and installed and release_of(saved[1].decode()) != release_of(installed):
                raise other_release("scikit-learn", saved[1].decode(), installed) from None
            if "'__main__'" in str(error):
                raise ContractError(
                    f"it needs code from the script that saved it ({str(error).partition(' on <')[0]}). Move that "
                    "code into a module beside the file, import it from there, and save the model again"
                ) from None
            raise
        except (EOFError, KeyError, IndexError, pickle.UnpicklingError) as error:
            raise ContractError(f"it is not a whole pickle ({type(error).__name__}: {error})") from None
        return predictor_for(model)


def _unpickled(file: Path) -> Any:
    """joblib reads plain pickles too."""
    if file.suffix.lower() != ".joblib" and not find_spec("joblib"):
        return pickle.loads(file.read_bytes())
    import joblib

    return joblib.load(file)
