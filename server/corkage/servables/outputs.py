"""Gives a client the outputs that it asked for, in its order and under its names."""

from collections.abc import Sequence
from operator import attrgetter

import orjson

from corkage.errors import InvalidRequest, short_repr, suggestion
from corkage.servables.interface import Servable, WantedOutput
from corkage.tensors.classification import top_classes
from corkage.tensors.tensor import Tensor


def check_wanted(wanted: Sequence[WantedOutput], servable: Servable) -> None:
    seen: set[str] = set()
    for name, _ in wanted:
        if servable.outputs and not servable.outputs.find(name):
            raise _unknown(name, [port.name for port in servable.outputs])
        if name in seen:
            raise InvalidRequest(f"Invalid output name - {short_repr(name)} is requested twice")
        seen.add(name)


def select(outputs: list[Tensor], wanted: Sequence[WantedOutput], servable: Servable, is_whole: bool) -> list[Tensor]:
    """A response on a stream need not be whole, and may hold only some of the outputs."""
    if not wanted:
        return outputs if len(outputs) == 1 else sorted(outputs, key=attrgetter("name"))
    by_name, selected = {tensor.name: tensor for tensor in outputs}, []
    for name, classes in wanted:
        tensor = by_name.get(port.name if (port := servable.outputs.find(name)) else name)
        if tensor is not None:
            if classes:
                labels = servable.output_labels.get(tensor.name, servable.labels)
                tensor = top_classes(tensor, classes, labels, is_batched=bool(servable.batching))
            selected.append(tensor.renamed(name))
        elif is_whole:
            raise _unknown(name, list(by_name))
    return selected


def class_names(outputs: list[Tensor], servable: Servable) -> str:
    """As JSON, the labels for each of these outputs that could hold scores."""
    names: dict[str, Sequence[str]] = {}
    for tensor in outputs:
        port, labels = (
            servable.outputs.find(tensor.name),
            servable.output_labels.get(tensor.name, servable.labels or None),
        )
        # A vector of any length has one value for each row, and not for each class.
        has_classes = port.shape.sizes != [-1] if port else len(tensor.shape) > 1
        if labels is not None and tensor.datatype != "BYTES" and has_classes:
            names[tensor.name] = labels
    return orjson.dumps(names).decode()


def _unknown(name: str, known: list[str]) -> InvalidRequest:
    expected = ", ".join(sorted(known)) or "none"
    return InvalidRequest(
        f"Invalid output name - Expected: {expected}; Actual: {short_repr(name)}{suggestion(name, known)}"
    )
