"""All that the rest of the server knows of an engine."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from corkage.engines.signatures.signature import Signature
from corkage.tensors.ports import Ports
from corkage.tensors.shapes import PartialShape
from corkage.tensors.tensor import Tensor

# Runs one inference at a time and blocks. It takes a valid tensor for each input port and gives one for each output
# port, in port order. The outputs stay valid when the slot runs again.
Slot = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class EngineOptions:
    """What the server's flags decide for every model."""

    cache_dir: Path | None = None
    extension: Path | None = None
    # Whether nobody will write to the model's files, so that processes can share them by mapping them.
    files_are_private: bool = False
    # Whether a CPU may compute FP32 weights in the narrower type that it is quicker at.
    fast_precision: bool = False
    # Set for a reference, so that it has the same inputs as the model whose settings adapt them.
    is_adapted: bool = False


class CompiledModel(Protocol):
    platform: str
    inputs: Ports
    outputs: Ports
    signature: Signature
    rt_info: dict[str, Any]
    warnings: list[str]
    # How many inferences the engine can usefully run at once.
    streams: int
    # Whether inputs of one shape always take about the same time, whatever their values.
    cost_follows_shape: bool
    # Whether equal inputs may give other answers.
    is_random: bool
    # The datatype that floats are computed in, and the one that most weights are stored in.
    precision: str
    weights_type: str
    # For each input that is known to pick rows of a table, how many there are.
    table_rows: Mapping[int, int]

    def new_slot(self) -> Slot: ...

    def describe(self) -> dict[str, Any]:
        """`backend`, `execution_devices`, `precision` and `properties`, read back from the engine."""


class ReshapableModel(CompiledModel, Protocol):
    # For each input that is `auto`, the shapes that it may be asked to take.
    auto_shapes: dict[str, PartialShape]

    def with_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> CompiledModel:
        """The same model, compiled anew for other shapes of the named inputs."""
