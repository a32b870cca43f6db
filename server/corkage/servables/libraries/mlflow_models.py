"""A folder that MLflow has saved."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from corkage.errors import InvalidRequest
from corkage.servables.libraries.estimators import predictor_for
from corkage.servables.libraries.features import BOOLEANS, DATES, NAMES, NUMBERS, Feature
from corkage.servables.libraries.library_handler import LibraryHandler, refusing_bad_values
from corkage.servables.libraries.predictor import PREDICTION, Arrays, Declarations, Predictor
from corkage.servables.libraries.table_inputs import AnyColumns, NamedColumns
from corkage.servables.python.declarations import ANY_DATATYPE, INVOCATION, json_tensor
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import DATATYPES

_WHOLE = (1, 3, 42, 2, 7)
_COLUMNS = {"double": NUMBERS, "boolean": BOOLEANS, "string": NAMES, "datetime": DATES} | {
    "float": Feature("FP32", NUMBERS.samples),
    "long": Feature("INT64", _WHOLE),
    "integer": Feature("INT32", _WHOLE),
}
# The model within these is served as its own file would be, and so has its probabilities and its batches.
_OPEN_FLAVOURS = ("mlflow.sklearn", "mlflow.xgboost", "mlflow.lightgbm")


class OvmsPythonModel(LibraryHandler):
    def load(self, file: Path, kwargs: dict[str, Any]) -> Predictor:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        import mlflow.pyfunc

        self._pyfunc = pyfunc = mlflow.pyfunc.load_model(str(file.parent))
        self._refusal = mlflow.exceptions.MlflowException
        self._schema, parameters = pyfunc.metadata.get_input_schema(), pyfunc.metadata.get_params_schema()
        self._parameter_names = [each.name for each in parameters or ()]
        if pyfunc.loader_module in _OPEN_FLAVOURS and not parameters:
            return predictor_for(pyfunc.get_raw_model(), _stated_columns(self._schema))
        self._function = PyfuncPredictor(pyfunc, self._schema)
        return self._function

    def initialize(self, kwargs: dict[str, Any]) -> None:
        super().initialize(kwargs)
        self.corkage_library = self.corkage_library._replace(answers_invocations=True)

    def execute(self, inputs: list[Tensor], parameters: Mapping[str, Any] = {}) -> dict[str, Any]:
        with refusing_bad_values(self._refusal):
            if INVOCATION in parameters:
                return {INVOCATION: [self._invocation(inputs[0].elements()[0], parameters[INVOCATION])]}
            if chosen := {name: parameters[name] for name in self._parameter_names if name in parameters}:
                return self._function.predict(self.arrays_of(inputs), chosen)
            return super().execute(inputs)

    def _invocation(self, body: bytes, content_type: str) -> str:
        """MLflow's own code reads the request and writes the reply."""
        from mlflow.pyfunc.scoring_server import invocations

        reply = invocations(body, content_type, self._pyfunc, self._schema)
        if reply.status != 200:
            raise InvalidRequest(f"Invalid request - {reply.response}")
        return str(reply.response)


class _Signature:
    """It makes no rows up, since a model of its owner's code may do anything with a call."""

    def __init__(self, schema: Any) -> None:
        self._is_tensors = bool(schema and schema.is_tensor_spec())
        stated = _stated_columns(schema)
        self._columns = NamedColumns(stated) if stated else AnyColumns(())
        self.declared: Declarations | None = self._columns.declared
        if self._is_tensors:
            self.declared = {each.name or "input": (DATATYPES.get(each.type, "BYTES"), each.shape) for each in schema}
            self._is_bare = not schema.has_input_names()

    def frame(self, arrays: Arrays) -> Any:
        if not self._is_tensors:
            return self._columns.frame(arrays)
        copies = {name: array.astype(str if array.dtype == object else array.dtype) for name, array in arrays.items()}
        return copies["input"] if self._is_bare else copies

    def made_up(self) -> Iterator[Arrays]:
        return iter(())


class PyfuncPredictor(Predictor):
    library = "MLflow"

    def __init__(self, pyfunc: Any, schema: Any) -> None:
        import mlflow

        self.version, self._pyfunc = mlflow.__version__, pyfunc
        self.inputs: _Signature = _Signature(schema)

    def predict(self, arrays: Arrays, parameters: Mapping[str, Any] | None = None) -> dict[str, Any]:
        answer = self._pyfunc.predict(self.inputs.frame(arrays), params=parameters)
        columns = (
            answer.items() if isinstance(answer, Mapping) or hasattr(answer, "columns") else [(PREDICTION, answer)]
        )
        return {str(name): _output(str(name), values) for name, values in columns}


def _stated_columns(schema: Any) -> dict[str, Feature]:
    if not schema or schema.is_tensor_spec() or not schema.has_input_names():
        return {}
    others = Feature(ANY_DATATYPE, NUMBERS.samples)
    return {str(each.name): _COLUMNS.get(getattr(each.type, "name", ""), others) for each in schema}


def _output(name: str, values: Any) -> Any:
    """What is neither numbers nor text becomes JSON in each row."""
    if getattr(values, "dtype", np.dtype(object)) in DATATYPES:
        return np.asarray(values)
    cells = list(values) if np.iterable(values) and not isinstance(values, str | Mapping) else [values]
    if all(isinstance(each, str) for each in cells) or all(isinstance(each, int | float | np.number) for each in cells):
        return np.array(cells)
    return json_tensor(name, cells, 1)
