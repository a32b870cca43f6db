"""A request, and what every kind of servable offers to the core."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from corkage.config.model_settings import DynamicBatching
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor

Parameters = Mapping[str, bool | int | float | str]


@dataclass(slots=True)
class InferRequest:
    model_name: str
    # As the client wrote it. Empty means the default.
    model_version: str
    inputs: list[Tensor]
    output_names: Sequence[str] = ()
    parameters: Parameters = field(default_factory=dict)
    id: str = ""


@dataclass(slots=True)
class InferResponse:
    model_name: str
    model_version: str
    id: str
    outputs: list[Tensor]
    parameters: Parameters | None = None


class Servable(ABC):
    """Made on a loading thread, then used only from the event loop."""

    platform: str
    inputs: Ports
    outputs: Ports
    rt_info: dict[str, Any]
    warnings: list[str]
    slots: int = 1
    batching: DynamicBatching | None = None

    @abstractmethod
    async def infer(self, request: InferRequest) -> list[Tensor]:
        """Every output, in any order. Cancelling it drops the request if it is still waiting."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What is in effect: at least `backend`, `execution_devices` and `properties`. May block."""

    def close(self) -> None:  # noqa: B027
        """Called once after the last request, off the event loop, for what dropping the object does not free."""
