"""What calls give back."""

from dataclasses import dataclass, field
from typing import Any, Self

from corkage_client.wire.contents import HOLDS
from corkage_client.wire.datatypes import Array
from corkage_client.wire.properties import leaves

Parameter = bool | int | float | str


class Outputs(dict[str, Array]):
    """A dict with a NumPy array for each output. It also has the attributes `model_version`, `id` and `parameters`.

    An array may be read-only, and strings are `bytes` in an array of objects.
    """

    __slots__ = ("id", "model_version", "parameters")

    model_version: str
    id: str
    parameters: dict[str, Parameter]


@dataclass(frozen=True)
class ScoredClass:
    """One of a classifier's best classes. Where the model has no labels, the label is the index as text."""

    label: str
    score: float
    index: int


@dataclass(frozen=True)
class TensorMetadata:
    """The name, datatype and shape of one input or output of a model."""

    name: str
    datatype: str
    # -1 stands for a size that is not fixed.
    shape: tuple[int, ...]
    # For BYTES, a model may say that each element is `json`, a `category` or a `date`.
    holds: str = field(default="", repr=False)


@dataclass(frozen=True)
class ModelMetadata:
    """What a server reports about a model: its versions, inputs and outputs."""

    name: str
    versions: tuple[str, ...]
    platform: str
    inputs: dict[str, TensorMetadata]
    outputs: dict[str, TensorMetadata]
    # These are the model's own notes, such as `model_info.labels`.
    properties: dict[str, str] = field(default_factory=dict)

    @classmethod
    def _from_document(cls, document: dict[str, Any]) -> Self:
        properties = document.get("properties") or dict(leaves(document.get("rt_info", {})))
        inputs, outputs = (
            {
                port["name"]: TensorMetadata(
                    port["name"],
                    port.get("datatype", ""),
                    tuple(map(int, port.get("shape", ()))),
                    properties.get(f"{HOLDS}.{side}.{port['name']}", ""),
                )
                for port in document.get(side) or ()
            }
            for side in ("inputs", "outputs")
        )
        versions, platform = tuple(document.get("versions") or ()), document.get("platform", "")
        return cls(document["name"], versions, platform, inputs, outputs, properties)


@dataclass(frozen=True)
class ModelStatus:
    """The state of one version of a model, with the reason if it is not ready or has a warning."""

    name: str
    # The version and the state are empty for a model that was never loaded.
    version: str = ""
    # The state is READY, LOADING, UNLOADING or UNAVAILABLE.
    state: str = ""
    reason: str = ""
