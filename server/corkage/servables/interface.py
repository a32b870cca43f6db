"""A request, and what every kind of servable offers to the core."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from corkage.config.model_settings import DynamicBatching
from corkage.engines.signatures.signature import Signature
from corkage.errors import InvalidRequest, short_repr
from corkage.telemetry.counters import CallLabels, Counters, ServableKind
from corkage.tensors.parameters import Parameters
from corkage.tensors.ports import Ports
from corkage.tensors.shared_memory import Region, SharedMemorySlice, SharedTensors
from corkage.tensors.tensor import Tensor

TIMESTAMP = "OVMS_MP_TIMESTAMP"
FINAL_RESPONSE = "triton_final_response"
WANTS_EMPTY_FINAL_RESPONSE = "triton_enable_empty_final_response"

_A_GRAPH = CallLabels("", "", "")


class WantedOutput(NamedTuple):
    name: str
    # How many of its best classes to give in place of its scores, if not zero.
    classes: int = 0


@dataclass(slots=True)
class InferRequest:
    model_name: str
    # As the client wrote it. Empty means the default.
    model_version: str
    inputs: list[Tensor]
    outputs: Sequence[WantedOutput] = ()
    parameters: Parameters = field(default_factory=dict)
    id: str = ""
    # The tensors that lie in shared memory. Its inputs are not yet among `inputs`.
    shared: SharedTensors | None = None
    claimed: dict[str, Region] | None = None
    call_labels: CallLabels = _A_GRAPH
    # Set by a graph once it has let the request in.
    has_entered: bool = False
    # Only TensorFlow Serving's API can name one.
    signature_name: str = ""

    def timestamp(self) -> int:
        """The client's, or else the clock's in microseconds."""
        given = self.parameters.get(TIMESTAMP)
        if given is None:
            return time.time_ns() // 1000
        # Short of 64 bits, to leave a generator room to count on.
        if type(given) is not int or abs(given) > 2**63 - 2**40:
            raise InvalidRequest(f"Invalid {TIMESTAMP} - Expected: a 64-bit integer; Actual: {short_repr(given)}")
        return given


@dataclass(slots=True)
class InferResponse:
    model_name: str
    model_version: str
    id: str
    outputs: list[Tensor]
    parameters: Parameters | None = None
    # The outputs that have been written to shared memory.
    places: Mapping[str, SharedMemorySlice] | None = None


class StreamItem(NamedTuple):
    """One of a request's answers on a stream. A final one may have no outputs, and only mark the end."""

    request: InferRequest
    outputs: list[Tensor]
    is_final: bool
    timestamp: int | None = None


class Session(ABC):
    """State that lives for a client's stream, in which one request may supply inputs to another."""

    @abstractmethod
    async def send(self, request: InferRequest) -> None:
        """Waits while the servable is behind. After an InvalidRequest, the session goes on."""

    @abstractmethod
    def end_input(self) -> None: ...

    @abstractmethod
    def replies(self) -> AsyncGenerator[StreamItem, None]: ...

    @abstractmethod
    def close(self) -> None: ...


class Servable(ABC):
    """Once made, used only from the event loop."""

    platform: str
    # Empty if they are not known, as for Python code that declares none.
    inputs: Ports
    outputs: Ports
    rt_info: dict[str, Any]
    warnings: list[str]
    signature = Signature()
    labels: Sequence[str] = ()
    # For outputs that have labels of their own.
    output_labels: Mapping[str, Sequence[str]] = {}
    kind: ServableKind = ServableKind.MODEL
    slots: int = 1
    engine_streams: int = 1
    batching: DynamicBatching | None = None
    # Whether a request may get any number of replies.
    is_streaming: bool = False
    # Whether even a single reply carries its timestamp.
    has_timestamps: bool = False

    @abstractmethod
    async def infer(self, request: InferRequest) -> list[Tensor]:
        """Every output, in any order. Cancelling it drops the request if it is still waiting."""

    @abstractmethod
    def count_into(self, counters: Counters) -> None:
        """Gives the servable the counters for its runs, before its first request."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What is in effect: at least `backend`, `execution_devices` and `properties`. May block."""

    async def stream(self, request: InferRequest) -> AsyncGenerator[StreamItem, None]:
        """Ends with a final reply. Closing it stops the work."""
        yield StreamItem(request, await self.infer(request), True)

    def open_session(self) -> Session | None:
        """None if each request on a stream stands alone."""
        return None

    async def close(self) -> None:  # noqa: B027
        """Called once after the last request, for what dropping the object does not free."""
