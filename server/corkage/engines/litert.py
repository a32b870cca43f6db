"""Runs a TFLite file with LiteRT, which is that format's own library."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from corkage.engines.failures import plain_message
from corkage.engines.interface import EngineOptions
from corkage.engines.own_library import OwnLibraryModel, RunArrays, element_type_of
from corkage.engines.port_names import with_aliases
from corkage.engines.signatures.tflite import tflite_signature
from corkage.engines.value_guards import not_empty
from corkage.errors import LoadError, UnreadableModel
from corkage.tensors.ports import Port
from corkage.tensors.shapes import PartialShape
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import Array

_OPERATORS, _TYPES = schema.BuiltinOperator, schema.TensorType


class LiteRtModel(OwnLibraryModel):
    platform, backend, version = "LiteRT", "litert", version("ai-edge-litert")

    def __init__(self, path: Path, options: EngineOptions) -> None:
        signature = tflite_signature(content := path.read_bytes())
        self._content, self._threads = signature.rewritten or content, options.cores
        self.signature = replace(signature, rewritten=None)
        try:
            interpreter = self._interpreter()
            interpreter.allocate_tensors()
        except (RuntimeError, ValueError) as error:
            raise UnreadableModel(f"LiteRT cannot load {path.name}: {plain_message(error)}") from None
        operations = list(_operations(self._content))
        if not options.is_reference and any(_may_trap(*each) for each in operations):
            raise LoadError("the model takes a remainder of integers, on which LiteRT could end the process")
        self._has_variables = any(operator == _OPERATORS.VAR_HANDLE for operator, _ in operations)
        inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        self._inputs, self._outputs = ([each["index"] for each in side] for side in (inputs, outputs))
        super().__init__(
            path,
            with_aliases(_ports(inputs), signature.input_names),
            with_aliases(_ports(outputs), signature.output_names),
        )

    def _interpreter(self) -> Any:
        return Interpreter(model_content=self._content, num_threads=self._threads)

    def _as_array(self, tensor: Tensor) -> Array:
        # Its kernels are not written for empty tensors, and would leave an earlier request's values in the output.
        not_empty(0)([tensor])
        return super()._as_array(tensor)

    def _new_runner(self) -> RunArrays:
        kept: list[Any] = []

        def run(arrays: list[Array]) -> list[Array]:
            interpreter = kept.pop() if kept else self._interpreter()
            for index, array in zip(self._inputs, arrays, strict=True):
                interpreter.resize_tensor_input(index, array.shape)
            interpreter.allocate_tensors()
            # A recurrent layer would otherwise begin with the last request's state.
            interpreter.reset_all_variables()
            for index, array in zip(self._inputs, arrays, strict=True):
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            outputs = list(map(interpreter.get_tensor, self._outputs))
            # An interpreter that has failed is not used again, and nor is one with variables, which no call resets.
            if not self._has_variables:
                kept.append(interpreter)
            return outputs

        return run


def _ports(details: list[dict[str, Any]]) -> list[Port]:
    return [
        Port(
            index,
            each["name"],
            element_type_of(each["name"], each["dtype"]),
            PartialShape.of(each["shape_signature"].tolist()),
        )
        for index, each in enumerate(details)
    ]


def _operations(content: bytes) -> Iterator[tuple[int, list[Any]]]:
    """Each operation's operator, and those of its inputs after the first that are not constants."""
    model = schema.Model.GetRootAs(content)
    codes = map(model.OperatorCodes, range(model.OperatorCodesLength()))
    operators = [max(code.BuiltinCode(), code.DeprecatedBuiltinCode()) for code in codes]
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for operation in map(graph.Operators, range(graph.OperatorsLength())):
            positions = map(operation.Inputs, range(1, operation.InputsLength()))
            tensors = [graph.Tensors(position) for position in positions if position >= 0]
            computed = [tensor for tensor in tensors if not model.Buffers(tensor.Buffer()).DataLength()]
            yield operators[operation.OpcodeIndex()], computed


def _may_trap(operator: int, computed: list[Any]) -> bool:
    """LiteRT checks for a zero divisor, but the processor also traps on the remainder of the lowest integer by -1."""
    return operator == _OPERATORS.FLOOR_MOD and any(each.Type() in (_TYPES.INT32, _TYPES.INT64) for each in computed)
