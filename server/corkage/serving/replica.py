"""One process's copy of a loaded version."""

import asyncio
import time
from collections.abc import Awaitable, Iterable, Sequence
from typing import Self

from corkage.runtime.process import return_freed_memory
from corkage.runtime.threads import run_blocking
from corkage.scheduling.members import Apart, Outcome, share_of
from corkage.servables.interface import InferRequest, Servable
from corkage.serving.load_spec import LoadSpec
from corkage.serving.observers import Answered, Observer, Question
from corkage.serving.records import LoadedVersion
from corkage.storage.loaded_files import LoadedFiles
from corkage.telemetry.counters import Counters
from corkage.telemetry.run_timer import RunTimer
from corkage.tensors.tensor import Tensor


class Replica:
    """It is not freed while anyone holds a lease on it."""

    # Both are set when a record first names it.
    loaded: LoadedVersion
    counters: Counters

    def __init__(self, servable: Servable, spec: LoadSpec, loaded_from: LoadedFiles | None) -> None:
        self.servable, self.spec, self.leases, self.is_published = servable, spec, 0, False
        self.loaded_from, self.last_used = loaded_from, time.monotonic()
        # An observer may take itself out while it has seen enough, and requests then cost nothing extra.
        self.observers: set[Observer] = set()
        self._unused: asyncio.Event | None = None

    def gauges(self) -> dict[str, int]:
        capacity = {"slots": self.servable.slots, "streams": self.servable.engine_streams} if self.is_published else {}
        return {"in_progress": self.leases, **capacity}

    def lease(self, requests: int = 1) -> Self:
        self.leases += requests
        return self

    def release(self, requests: int = 1, *, was_used: bool = True) -> None:
        self.leases -= requests
        if was_used:
            self.last_used = time.monotonic()
        if self._unused and not self.leases:
            self._unused.set()

    def infer(self, request: InferRequest) -> Awaitable[list[Tensor]]:
        return self._infer_observed(request) if self.observers else self.servable.infer(request)

    async def _infer_observed(self, request: InferRequest) -> list[Tensor]:
        with RunTimer() as timer:
            try:
                outputs = await self.servable.infer(request)
            except Apart as apart:
                self._show_each(request, apart.outcomes, timer.seconds)
                raise
        shares = (share_of(outputs, request.members, member) for member in range(request.members))
        self._show_each(request, shares, timer.seconds)
        return outputs

    def _show_each(self, request: InferRequest, outcomes: Iterable[Outcome], seconds: float) -> None:
        for member, outcome in enumerate(outcomes):
            if not self.observers:
                return
            if isinstance(outcome, list):
                inputs = share_of(request.inputs, request.members, member)
                self.show(Question(request.parameters), inputs, outcome, seconds)

    def show(self, question: Question, inputs: Sequence[Tensor], outputs: Sequence[Tensor], seconds: float) -> None:
        """Tells the observers of a whole answer."""
        for observer in tuple(self.observers):
            observer.observe(Answered(question, inputs, tuple(outputs), seconds))

    async def free(self) -> None:
        """Waits for the last lease to end."""

        def drop() -> None:
            # Dropping the last reference runs the engine's destructors, which take too long for the event loop.
            del self.servable
            return_freed_memory()

        if self.leases:
            self._unused = asyncio.Event()
            await self._unused.wait()
        await self.servable.close()
        await run_blocking(drop)
