"""A model in the format of skops, which runs no code unless it names some that skops does not vouch for."""

from pathlib import Path
from typing import Any

from corkage.servables.libraries.estimators import predictor_for
from corkage.servables.libraries.library_handler import LibraryHandler
from corkage.servables.libraries.predictor import Predictor
from corkage.servables.python.declarations import ContractError


class OvmsPythonModel(LibraryHandler):
    def load(self, file: Path, kwargs: dict[str, Any]) -> Predictor:
        import skops.io

        if (others := skops.io.get_untrusted_types(file=file)) and not kwargs["is_trusted"]:
            raise ContractError(
                f"it comes from remote storage, and names code that skops does not vouch for: {others[:9]}; to run "
                'that, set "trust_remote_code": true'
            )
        return predictor_for(skops.io.load(file, trusted=others))
