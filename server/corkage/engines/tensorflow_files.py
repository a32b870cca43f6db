"""Runs a SavedModel or a frozen graph with TensorFlow itself, in a session, as TensorFlow Serving does."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

# TensorFlow reads this as it is imported. Each of its errors also arrives as an exception.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from corkage.engines.failures import plain_message
from corkage.engines.files import SAVED_MODEL
from corkage.engines.interface import EngineOptions
from corkage.engines.own_library import OwnLibraryModel, RunArrays, element_type_of
from corkage.engines.port_names import with_aliases, with_defaults
from corkage.engines.signatures.saved_model import saved_model_signature
from corkage.errors import InvalidRequest, LoadError, UnreadableModel
from corkage.tensors.ports import Port
from corkage.tensors.shapes import ANY_SHAPE, PartialShape
from corkage_client.wire.datatypes import Array

# Each of these leaves something behind that the next request would see.
_KEEP_STATE = ("Assign", "ResourceScatter", "ResourceApply", "LookupTableInsert", "LookupTableRemove", "QueueEnqueue")
tf.get_logger().setLevel("ERROR")


class TensorFlowModel(OwnLibraryModel):
    platform, backend, version = "TensorFlow", "tensorflow", tf.__version__

    def __init__(self, path: Path, options: EngineOptions, *, is_adapted: bool) -> None:
        config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=options.cores, device_count={"GPU": 0})
        self._session = tf.compat.v1.Session(graph=tf.Graph(), config=config)
        try:
            with self._session.graph.as_default():
                inputs, outputs = self._load(path, is_adapted) if path.name == SAVED_MODEL else self._load_frozen(path)
        except Exception as error:  # It raises Python's, protobuf's and its own.
            raise UnreadableModel(f"TensorFlow cannot load {path.name}: {plain_message(error)}") from None
        if kept := next((each for each in _operators(outputs) if each.startswith(_KEEP_STATE)), None):
            raise LoadError(f"in TensorFlow, the model's {kept} would carry data from one request to the next")
        self._feeds, self._fetches = list(inputs.values()), list(outputs.values())
        if any(each.dtype == tf.float64 for each in (*self._feeds, *self._fetches)):
            self.precision = "FP64"
        aliases = {alias: name for name, tensor in outputs.items() for alias in _names(tensor)}
        ports = with_aliases(_ports(outputs), {} if path.name == SAVED_MODEL else aliases)
        super().__init__(path, with_defaults(_ports(inputs), self.signature.defaults), ports)

    def _load(self, path: Path, is_adapted: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        signature = saved_model_signature(content := path.read_bytes(), is_adapted=is_adapted)
        self.signature = replace(signature, rewritten=None)
        graph = next((g for g in SavedModel.FromString(content).meta_graphs if signature.name in g.signature_def), None)
        if graph is None:
            raise LoadError("it has no default signature")
        tf.compat.v1.saved_model.load(self._session, graph.meta_info_def.tags, str(path.parent))
        ports = graph.signature_def[signature.name]
        inputs, outputs = (
            {name: self._session.graph.get_tensor_by_name(side[name].name) for name in sorted(side)}
            for side in (ports.inputs, ports.outputs)
        )
        # The signature was rewritten if its optional inputs are to be offered.
        return {name: each for name, each in inputs.items() if signature.rewritten or not _is_optional(each)}, outputs

    def _load_frozen(self, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        operations = self._session.graph.get_operations()
        read = {tensor.op for each in operations for tensor in each.inputs}
        read |= {earlier for each in operations for earlier in each.control_inputs}
        # Freezing a loop leaves placeholders and lists behind, which are no ports.
        inputs = [each.outputs[0] for each in operations if each.type == "Placeholder" and each in read]
        last = [each for each in operations if each not in read and each.type not in ("Const", "Placeholder")]
        outputs = [tensor for each in last for tensor in each.outputs if tensor.dtype.is_numpy_compatible]
        names = [min(_names(tensor)) for tensor in outputs]
        named = {
            name if names.count(name) == 1 else tensor.name: tensor for name, tensor in zip(names, outputs, strict=True)
        }
        return {each.name: each for each in inputs}, named

    def _new_runner(self) -> RunArrays:
        def run(arrays: list[Array]) -> list[Any]:
            try:
                return list(self._session.run(self._fetches, dict(zip(self._feeds, arrays, strict=True))))
            except tf.errors.InvalidArgumentError as error:
                cause = " ".join(error.message.rpartition("\nNode: ")[2].partition("[[")[0].split())
                raise InvalidRequest(f"The model cannot run on these inputs - {cause}") from None

        return run


def _names(tensor: Any) -> list[str]:
    """Its own name and those of the tensors that it only passes on. OpenVINO takes them all, and prefers the first."""
    is_passed_on = tensor.op.type == "Identity" and tensor.op.inputs[0].op.type != "Placeholder"
    return [tensor.name, *(_names(tensor.op.inputs[0]) if is_passed_on else ())]


def _is_optional(tensor: Any) -> bool:
    return bool(tensor.op.type == "PlaceholderWithDefault")


def _ports(tensors: dict[str, Any]) -> list[Port]:
    return [
        Port(index, name, element_type_of(name, tensor.dtype.as_numpy_dtype), _shape(tensor.shape))
        for index, (name, tensor) in enumerate(tensors.items())
    ]


def _shape(shape: Any) -> PartialShape:
    return (
        ANY_SHAPE if shape.rank is None else PartialShape.of(-1 if size is None else size for size in shape.as_list())
    )


def _operators(outputs: dict[str, Any]) -> Iterator[str]:
    """The operators that the outputs need, within the functions that they call too."""
    waiting, seen = [tensor.op for tensor in outputs.values()], set()
    library = waiting[0].graph.as_graph_def().library.function if waiting else ()
    functions = {each.signature.name: each.node_def for each in library}
    while waiting:
        if (operation := waiting.pop()) not in seen:
            seen.add(operation)
            waiting += [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]
    nodes = [operation.node_def for operation in seen]
    while nodes:
        yield (node := nodes.pop()).op
        called = [each.name for value in node.attr.values() for each in (value.func, *value.list.func)]
        nodes += [inner for name in (node.op, *called) for inner in functions.pop(name, ())]
