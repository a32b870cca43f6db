"""A request, and what every kind of servable offers to the core."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from corkage.config.kind_settings import DynamicBatching
from corkage.engines.signatures.signature import Signature
from corkage.errors import InvalidRequest, short_repr
from corkage.runtime.byte_budget import UNCOUNTED, ByteReservation
from corkage.scheduling.members import Absences, share_of
from corkage.telemetry.counters import CallLabels, Counters, ServableKind
from corkage.tensors.parameters import Parameters
from corkage.tensors.ports import Ports
from corkage.tensors.shared_memory import SharedMemorySlice, SharedTensors
from corkage.tensors.tensor import Tensor

TIMESTAMP = "OVMS_MP_TIMESTAMP"
FINAL_RESPONSE = "triton_final_response"
WANTS_EMPTY_FINAL_RESPONSE = "triton_enable_empty_final_response"

_FROM_A_GRAPH = CallLabels("", "", "")


class WantedOutput(NamedTuple):
    name: str
    # If this is not zero, that many of its best classes are given in place of its scores.
    classes: int = 0


class Leased(Protocol):
    """A model that stays loaded until it is released."""

    @property
    def servable(self) -> "Servable": ...

    def infer(self, request: "InferRequest") -> Awaitable[list[Tensor]]: ...

    def release(self) -> None: ...


class Models(Protocol):
    """This is all that a graph knows of the registry."""

    async def acquire(self, name: str, version: str) -> Leased: ...


@dataclass(slots=True)
class InferRequest:
    """A decoded request, whichever protocol it came by, or a group of requests that differ only in their values."""

    model_name: str
    inputs: list[Tensor]
    outputs: Sequence[WantedOutput] = ()
    parameters: Parameters = field(default_factory=dict)
    # The inputs hold the rows of this many requests, as `scheduling.members` describes. So will the outputs.
    members: int = 1
    # These tensors lie in shared memory, and are added to `inputs` once they have been read.
    shared: SharedTensors | None = None
    # Only TensorFlow Serving's API can name a signature.
    signature_name: str = ""

    # The call sets these three. Whatever a servable allocates for the request is charged to `memory`.
    labels: CallLabels = _FROM_A_GRAPH
    memory: ByteReservation = UNCOUNTED
    # Only a group has these.
    absences: Absences | None = None
    # A graph gets its models from here.
    models: Models | None = None
    # A graph sets these two. The second counts the branches that each demultiplexer has made for the request.
    entered_graph: bool = False
    branches: Counter[Hashable] | None = None

    def of_members(self, start: int, count: int) -> "InferRequest":
        """The request of only some of the members."""
        inputs = share_of(self.inputs, self.members, start, count)
        return InferRequest(self.model_name, inputs, self.outputs, self.parameters, count, None, self.signature_name)

    def timestamp(self) -> int:
        """The client's timestamp, or else the time in microseconds."""
        given = self.parameters.get(TIMESTAMP)
        if given is None:
            return time.time_ns() // 1000
        # The limit is short of 64 bits, to leave a generator room to count on.
        if type(given) is not int or abs(given) > 2**63 - 2**40:
            raise InvalidRequest(f"Invalid {TIMESTAMP} - Expected: a 64-bit integer; Actual: {short_repr(given)}")
        return given


@dataclass(slots=True)
class InferResponse:
    """An answer, ready for any protocol to encode."""

    model_name: str
    model_version: str
    outputs: list[Tensor]
    parameters: Parameters | None = None
    # These outputs have been written to shared memory.
    places: Mapping[str, SharedMemorySlice] | None = None
    # This says what the BYTES outputs hold, by their names.
    holds: Mapping[str, str] | None = None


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
    def items(self) -> AsyncGenerator[StreamItem, None]: ...

    @abstractmethod
    def close(self) -> None: ...


class Servable(ABC):
    """Anything that answers requests: a model, Python code or a graph. It is used only from the event loop."""

    platform: str
    # The ports are empty if they are not known, as for Python code that declares none.
    inputs: Ports
    outputs: Ports
    # Batches and auto shapes let a model take more than its `inputs` show.
    accepted = Ports()
    rt_info: dict[str, Any]
    warnings: list[str]
    signature = Signature()
    labels: Sequence[str] = ()
    # These take the place of `labels` for single outputs. An empty list marks an output that must not be ranked.
    output_labels: Mapping[str, Sequence[str]] = {}
    kind: ServableKind = ServableKind.MODEL
    slots: int = 1
    engine_streams: int = 1
    batching: DynamicBatching | None = None
    # A streaming servable may give a request any number of responses.
    is_streaming: bool = False
    # If this is set, even a single response carries its timestamp.
    has_timestamps: bool = False
    # If this is not set, a stream gives each request just the answer of `infer`, as its final item.
    streams_timestamps: bool = False

    @abstractmethod
    async def infer(self, request: InferRequest) -> list[Tensor]:
        """Every output, in any order. Cancelling it drops the request if it is still waiting."""

    @abstractmethod
    def count_into(self, counters: Counters) -> None:
        """Gives the servable the counters for its runs, before its first request."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """What is in effect: at least `backend`, `execution_devices` and `properties`. May block."""

    def most_members(self, inputs: Sequence[Tensor]) -> int:
        """How many requests with inputs like these `infer` takes as one. It may raise InvalidRequest."""
        return 1

    async def stream(self, request: InferRequest) -> AsyncGenerator[StreamItem, None]:
        """The last item is final. Closing the generator stops the work."""
        yield StreamItem(request, await self.infer(request), True)

    def open_session(self) -> Session | None:
        """Gives None if each request on a stream stands alone."""
        return None

    async def close(self) -> None:  # noqa: B027
        """This is called once after the last request, for what dropping the object does not free."""
