"""Reads what a handler's class says of itself: its ports and the names of its classes."""

import json
from collections.abc import Mapping
from operator import index
from typing import Any, NamedTuple

import numpy as np

from corkage.tensors.tensor import Tensor
from corkage_client.wire import contents

# A handler may declare these in place of a datatype. Each travels as BYTES. Only the first is for users' code.
JSON, CATEGORY, DATE = "JSON", "corkage.category", "corkage.date"
HELD_AS_BYTES = {JSON: contents.JSON, CATEGORY: contents.CATEGORY, DATE: contents.DATE}
# The values of each request decide the datatype of such a port.
ANY_DATATYPE = "corkage.any"
# A request with this parameter has a body for MLflow's `/invocations` as its input. The value is its content type.
INVOCATION = "corkage_invocation"

# A shape of None has any rank.
Declared = list[tuple[str, str, list[int] | None]]


class ContractError(Exception):
    """The handler breaks its contract. No traceback is sent, since it would show only the server's own code."""


class LibraryTraits(NamedTuple):
    """What the handler of a library's file has found out about its model."""

    name: str
    version: str
    device: str
    batch_rows: int
    # This says why callers must not share batches.
    objection: str | None
    answers_invocations: bool = False


def declared_in(handler: object, attribute: str) -> Declared | None:
    declared = getattr(handler, attribute, None)
    try:
        if declared is None:
            return None
        return [
            (str(name), str.__str__(datatype), None if datatype == ANY_DATATYPE and not shape else [*map(index, shape)])
            for name, (datatype, shape) in declared.items()
        ]
    except (TypeError, ValueError, AttributeError):
        raise ContractError(f'{attribute} must look like {{"x": ("FP32", [-1, 4])}}, not {declared!r}') from None


def declared_classes(handler: object, outputs: Declared | None) -> dict[str, list[str]]:
    """Their names, by the output that holds their scores."""
    given = getattr(handler, "declared_classes", {})
    if not isinstance(given, Mapping) or not all(np.ndim(names) == 1 for names in given.values()):
        raise ContractError(f'declared_classes must look like {{"scores": ["cat", "dog"]}}, not {given!r:.200}')
    shapes = {name: shape for name, _, shape in outputs or ()}
    for output, names in given.items():
        if outputs and output not in shapes:
            raise ContractError(f"declared_classes has {output!r}, which is not among declared_outputs")
        if (shape := shapes.get(output)) and len(names) not in shape and -1 not in shape[1:]:
            raise ContractError(f"declared_classes has {len(names)} names for {output!r}, whose shape is {shape}")
    return {str(output): list(map(str, names)) for output, names in given.items()}


def json_tensor(name: str, value: Any, rank: int) -> Tensor:
    """The outer `rank` levels of lists are the tensor's axes. Raises TypeError or ValueError."""
    documents, shape = [value], []
    for _ in range(rank):
        if not all(isinstance(each, list | tuple | np.ndarray) for each in documents):
            raise TypeError("expected a list with a value for each row")
        if len(lengths := set(map(len, documents))) > 1:
            raise ValueError("its lists differ in length")
        shape.append(lengths.pop() if lengths else 0)
        documents = [item for each in documents for item in each]
    return Tensor.from_elements(name, map(_ENCODER.encode, documents), shape)


def _plain(value: object) -> object:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"JSON has no place for a {type(value).__name__}")
    return value.tolist()


_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain)
