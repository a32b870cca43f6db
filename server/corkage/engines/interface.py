"""All that the rest of the server knows of an engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corkage.devices.cpu_budget import usable_cores
from corkage.engines.rungs import Rung
from corkage.engines.signatures.signature import Signature
from corkage.tensors.ports import Ports
from corkage.tensors.shapes import PartialShape
from corkage.tensors.tensor import Tensor

# A slot runs one inference at a time and blocks. It takes a valid tensor for each input port and gives one for each
# output port, in port order. The outputs stay valid when the slot runs again.
Slot = Callable[[Sequence[Tensor]], list[Tensor]]


@dataclass(frozen=True)
class EngineOptions:
    """What the server's flags decide for every model."""

    cache_dir: Path | None = None
    extension: Path | None = None
    # This is the process's share of the usable cores.
    cores: int = field(default_factory=usable_cores)
    # If nobody will write to the model's files, processes can share them by mapping them.
    files_are_private: bool = False
    # This lets a device compute in the narrower type that it is quicker at.
    fast_precision: bool = False
    # A reference gets only the inputs of a check, and never a client's.
    is_reference: bool = False
    # This is set for a reference, so that it has the same inputs as the model whose settings adapt them.
    is_adapted: bool = False
    # This is set if nearly every run has a shape of its own, so that keeping kernels for each would only fill memory.
    has_passing_shapes: bool = False
    rung: Rung | None = None
    # For static INT8, this IR is read in place of the model's own graph.
    quantized_copy: Path | None = None


class CompiledModel(ABC):
    """A model that an engine has compiled for a device. It is run through slots."""

    platform: str
    inputs: Ports
    outputs: Ports
    signature: Signature = Signature()
    rt_info: dict[str, Any]
    warnings: list[str]
    # The engine can usefully run this many inferences at once.
    streams: int = 1
    # If so, rows run faster on several streams than in one batch.
    prefers_streams: bool = False
    # This is true only if inputs of one shape always take about the same time, whatever their values.
    cost_follows_shape: bool = False
    # A random model may give equal inputs other answers.
    is_random: bool = False
    # This names an operator that scales all rows of a batch by one number, if the model has one.
    scale_sharer: str | None = None
    # The engine computes floats in the first of these datatypes. The second is the coarsest that the file calls for.
    precision: str = "FP32"
    rounding_type: str = "FP32"
    # An encoder has to pad its texts to a multiple of this many tokens.
    token_block: int = 1
    # Each input that is known to pick rows of a table has that table's number of rows here.
    table_rows: Mapping[int, int] = {}

    @abstractmethod
    def new_slot(self) -> Slot: ...

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """`backend`, `execution_devices`, `precision` and `properties`, read back from the engine."""


class ReshapableModel(CompiledModel):
    # Each input that is `auto` has here the shapes that it may be asked to take.
    auto_shapes: dict[str, PartialShape]

    @abstractmethod
    def with_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> CompiledModel:
        """The same model, compiled anew for other shapes of the named inputs."""
