"""Turns files into requests, for the commands and for `verify_inputs`."""

import math
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corkage.config.json_files import JsonFile
from corkage.config.kind_settings import split_named_file, with_folders_opened
from corkage.config.model_settings import ModelSettings
from corkage.config.text_files import read_text
from corkage.errors import CorkageError, InvalidRequest, LoadError, short_repr, suggestion
from corkage.servables import descriptions
from corkage.servables.inputs import InputPreparer
from corkage.servables.interface import Servable
from corkage.telemetry.counters import ServableKind
from corkage.tensors.decoding import DecodeBudget, invalid_input
from corkage.tensors.json_values import json_field, json_shape, tensor_from_json
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor
from corkage_client import ModelMetadata, TensorMetadata
from corkage_client.wire.datatypes import DATATYPES, FLOATS, NUMPY_TYPES, narrow

Inputs = dict[str, Any]

_MOST_BEFORE_SERVING = 16


def print_note(note: str) -> None:
    print(f"corkage: {note}", file=sys.stderr)


def read_requests(
    files: Sequence[str], texts: Sequence[str], model: ModelMetadata, note: Callable[[str], None] = print_note
) -> list[tuple[str, Inputs]]:
    """Each request, with what to call it. `note` hears of each array whose type had to be changed."""
    requests = [(repr(text), {_only_input(model): text}) for text in texts]
    named: Inputs = {}
    for argument in files:
        name, path = split_named_file(argument)
        value = _read(path)
        if name is not None:
            if isinstance(value, dict) and name not in value:
                raise CorkageError(f"{path} holds {', '.join(value)}, but no {name!r}")
            if name in named:
                raise CorkageError(
                    f"the input {name!r} is given twice; the files written as NAME=FILE make one request"
                )
            named[name] = value[name] if isinstance(value, dict) else value
        else:
            requests.append((argument, value if isinstance(value, dict) else {_only_input(model): value}))
    if named:
        requests.append((", ".join(named), named))
    return [
        (label, {name: _fitted(name, value, model, note) for name, value in inputs.items()})
        for label, inputs in requests
    ]


def _only_input(model: ModelMetadata) -> str:
    if len(model.inputs) != 1:
        names = ", ".join(model.inputs) or "no declared names"
        raise CorkageError(f"the inputs of {model.name!r} have {names}; write NAME=FILE, or use a .npz or .json file")
    return next(iter(model.inputs))


def _read(path: Path) -> Any:
    try:
        match path.suffix.lower():
            case ".npy":
                return np.load(path)
            case ".npz":
                with np.load(path) as archive:
                    # `np.savez(path, array)` names it so.
                    return archive["arr_0"] if list(archive) == ["arr_0"] else dict(archive)
            case ".json":
                return _from_json(JsonFile(path).parse())
            case ".txt":
                return read_text(path).removesuffix("\n")
            case ".csv" | ".tsv" | ".parquet":
                raise CorkageError(f"{path}: only `corkage infer` reads tables; save the numbers as .npy or .json")
            case ".gz" | ".zip" if ".csv" in path.suffixes:
                raise CorkageError(f"{path}: a compressed table is not read; unpack it first")
            case ".xlsx" | ".xls" | ".ods":
                raise CorkageError(f"{path}: workbooks are not read; save the sheet as CSV")
            case _:
                return [path.read_bytes()]
    except InvalidRequest as error:
        raise CorkageError(f"{path}: {error}") from None
    except OSError as error:
        raise CorkageError(f"{path}: {error.strerror or error}") from None
    except (ValueError, TypeError, KeyError, EOFError, OverflowError, RecursionError, zipfile.BadZipFile) as error:
        raise CorkageError(f"{path} cannot be read: {type(error).__name__}: {error}") from None


def _from_json(document: Any) -> Any:
    """Values, an object of them by name, or the body of a KServe request."""
    entries = document.get("inputs") if isinstance(document, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        return document
    # The server's own functions read it, so it is refused in the same words.
    inputs, budget = {}, DecodeBudget(2**31)
    for entry in entries:
        name = json_field(entry, "name", str, "an input")
        datatype = json_field(entry, "datatype", str, f"input {short_repr(name)}")
        shape = budget.declare(name, datatype, json_shape(name, entry))
        tensor = tensor_from_json(name, datatype, shape, entry.get("data"))
        if name in inputs:
            raise invalid_input(name, "Invalid number of inputs", "it is given twice")
        inputs[name] = np.array(tensor.elements(), object).reshape(shape) if datatype == "BYTES" else tensor.array
    return inputs


def _fitted(name: str, value: Any, model: ModelMetadata, note: Callable[[str], None]) -> Any:
    port = model.inputs.get(name)
    if port is None and model.inputs:
        hint = suggestion(name, model.inputs)
        raise CorkageError(f"{model.name!r} has no input {name!r}{hint}; it has {', '.join(model.inputs)}")
    if port is None or port.datatype not in NUMPY_TYPES:
        return value
    if isinstance(value, str) and len(port.shape) >= 4:
        raise CorkageError(f"{name!r} takes images, not text")
    if isinstance(value, np.ndarray) and value.dtype in DATATYPES:
        return _with_batch(_converted(value, port, note), value.ndim, port)
    first, depth = value, 0
    while isinstance(first, list) and first:
        first, depth = first[0], depth + 1
    return _with_batch(value, depth, port) if isinstance(first, int | float) else value


def _converted(array: Any, port: TensorMetadata, note: Callable[[str], None]) -> Any:
    """NumPy saves FP64 and INT64 unless told otherwise, and few models take those."""
    if DATATYPES[array.dtype] == port.datatype:
        return array
    try:
        converted = narrow(array, port.datatype)
    except ValueError as error:
        raise CorkageError(f"{port.name}: {error}") from None
    if port.datatype in FLOATS and (lost := _lost_values(array, converted)).size:
        raise CorkageError(
            f"{port.name}: {lost.flat[0]} would change as {port.datatype}, which the model takes; convert the array "
            "with astype if that is meant"
        )
    rounding = ", rounding to the nearest" if port.datatype in FLOATS else ""
    note(f"sending {port.name!r} as {port.datatype}, not {array.dtype}{rounding}")
    return converted


def _lost_values(array: Any, floats: Any) -> Any:
    """Those that change by more than the rounding of FP32. Whole numbers may be ids, and must not change at all."""
    with np.errstate(all="ignore"):
        if DATATYPES[array.dtype] not in FLOATS:
            return array[floats.astype(array.dtype) != array]
        # The far tail of a filter or a distribution may vanish beside its largest value.
        exact, limits = array.astype(np.float64), np.finfo(np.float32)
        largest = np.abs(exact[np.isfinite(exact)]).max(initial=0)
        allowed = float(limits.eps) * np.maximum(np.abs(exact), min(largest, float(limits.tiny)))
        return array[np.abs(floats.astype(np.float64) - exact) > allowed]


def _with_batch(value: Any, rank: int, port: TensorMetadata) -> Any:
    if rank + 1 != len(port.shape) or port.shape[0] not in (1, -1):
        return value
    return value[None] if isinstance(value, np.ndarray) else [value]


def metadata_of(name: str, servable: Servable | descriptions.ServableInfo) -> ModelMetadata:
    inputs, outputs = (
        {port.name: descriptions.tensor_metadata(port) for port in sorted(ports, key=lambda port: port.name)}
        for ports in (servable.inputs, servable.outputs)
    )
    return ModelMetadata(name, ("1",), servable.platform, inputs, outputs)


def as_sent(inputs: Inputs, ports: Ports) -> list[Tensor]:
    """The request as a client would send it. Values with no type of their own get their port's, if it has one."""

    def tensor(name: str, value: Any) -> Tensor:
        port = ports.find(name)
        datatype = port.datatype if port else ""
        try:
            objects = np.array(value, object, ndmin=1)
            if objects.size and all(isinstance(each, str | bytes) for each in objects.flat):
                rank = port.shape.rank if port and datatype == "BYTES" and isinstance(value, str) else None
                return Tensor.from_elements(name, objects.flat, objects.shape if rank is None else [1] * rank)
            return Tensor(name, narrow(np.asarray(value), datatype) if datatype in NUMPY_TYPES else np.asarray(value))
        except (ValueError, TypeError, KeyError) as error:
            raise InvalidRequest(f"the sample for {name!r} is not {datatype or 'a tensor'}: {error}") from None

    return [tensor(name, value) for name, value in inputs.items()]


def sent_requests(settings: ModelSettings, servable: Servable, most: int) -> list[tuple[str, list[Tensor]]]:
    """The requests of `verify_inputs` as a client would send them, from at most that many files. Raises LoadError."""
    try:
        # A task's texts and images are no requests to the model within it, and that model's are none to the task.
        is_task, given = servable.kind is ServableKind.TASK, with_folders_opened(settings.verify_inputs)
        files = [each for each in given if is_for_task(each, settings) == is_task]
        model = metadata_of(settings.name, servable)
        # Files written as NAME=FILE make one request together.
        named = [each for each in files if split_named_file(each)[0]]
        whole = [each for each in files if each not in named]
        requests = read_requests([*whole[:: math.ceil(len(whole) / most) or 1], *named], [], model, lambda _: None)
        return [(label, as_sent(inputs, servable.inputs)) for label, inputs in requests]
    except (CorkageError, OSError) as error:
        raise LoadError(f"verify_inputs: {error}") from None


def is_for_task(file: str, settings: ModelSettings) -> bool:
    if settings.task and settings.task.takes_images:
        return not file.lower().endswith((".npy", ".npz", ".json"))
    return bool(settings.task) and file.lower().endswith(".txt")


async def given_requests(settings: ModelSettings, servable: Servable, max_bytes: int) -> list[tuple[str, list[Tensor]]]:
    """Each request of `verify_inputs` as the engine gets it: checked, in port order, and with its images decoded."""
    # The many samples that an accuracy needs would keep the model from serving. Its ladder runs them afterwards.
    requests = sent_requests(settings, servable, _MOST_BEFORE_SERVING if settings.accuracy else sys.maxsize)
    accept, accepted = InputPreparer(servable.inputs, settings, max_bytes).accept, []
    for label, inputs in requests:
        try:
            accepted.append((label, (await accept(inputs))[0]))
        except CorkageError as error:
            raise LoadError(f"verify_inputs: {label}: {error}") from None
    return accepted
