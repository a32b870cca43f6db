"""Runs a TFLite file with LiteRT."""

from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from ai_edge_litert.interpreter import Interpreter

from corkage.engines.failures import plain_message
from corkage.engines.interface import EngineOptions
from corkage.engines.litert.hazards import find_hazards
from corkage.engines.own_library import OwnLibraryModel, RunArrays, element_type_of
from corkage.engines.port_names import with_aliases
from corkage.engines.signatures.tflite import tflite_signature
from corkage.engines.value_guards import empty_input
from corkage.errors import LoadError, UnreadableModel
from corkage.tensors.ports import Port
from corkage.tensors.shapes import PartialShape
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import Array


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
        self._hazards = find_hazards(self._content)
        if self._hazards.unwatchable and not options.is_reference:
            raise LoadError(f"LiteRT cannot serve the model safely, since it {self._hazards.unwatchable}")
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
        if not tensor.nbytes:
            raise empty_input(tensor)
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
            for pick in self._hazards.picks:
                pick.check(interpreter)
            outputs = list(map(interpreter.get_tensor, self._outputs))
            # An interpreter that has failed is not used again, and nor is one with variables, which no call resets.
            if not self._hazards.has_variables:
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
