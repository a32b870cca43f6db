"""What an HTTP request and a gRPC call have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from corkage.api.transport.admission import Admission
from corkage.runtime.byte_budget import ByteReservation
from corkage.telemetry.calls import CallRecord


class Exchange(ABC):
    """One request and its reply. The transport closes `memory` once the reply has been sent."""

    admission: Admission
    memory: ByteReservation
    # Only a server with the access log or traces keeps a record.
    record: CallRecord | None = None
    disconnected = False
    # Whoever works on the request sets this, to hear if the client leaves.
    on_leave: Callable[[], object] | None = None

    def leave(self) -> None:
        was_there, self.disconnected = not self.disconnected, True
        if was_there and self.on_leave:
            self.on_leave()

    @abstractmethod
    def short_body(self) -> bytes | None:
        """The body, if it is whole by now and has at most the admission's `short_bytes`. It can still be read."""

    @abstractmethod
    def fail(self, error: Exception) -> None:
        """Answers with the error."""
