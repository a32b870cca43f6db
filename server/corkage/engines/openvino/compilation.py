"""A compiled model that is recompiled after an inference has failed on it.

A failure leaves the CPU plugin with the failed request's shapes in some operations and the last good request's in
others. Later requests then fail too, or get wrong answers. Nothing short of a new compilation reliably clears that.
"""

import threading
from collections.abc import Callable
from typing import Any

# A Prepare takes a compiled model and returns one of its infer requests, with the inputs set.
Prepare = Callable[[Any], Any]


class Compilation:
    """Owns the compiled model that all slots share, and replaces it when a failed inference may have corrupted it."""

    def __init__(self, compile_model: Callable[[], Any], *, has_open_shapes: bool, is_cpu: bool) -> None:
        self.compiled = compile_model()
        # With one CPU thread, the blocking call swallows failures and returns the previous request's outputs.
        read = self.compiled.get_property
        self._may_block = is_cpu and str(read("NUM_STREAMS")) == "1" and read("INFERENCE_NUM_THREADS") > 1
        # A failure cannot corrupt static shapes, so a static model need not keep its source for recompiling.
        self._compile_again = compile_model if has_open_shapes else None
        self._needs_recompile = False
        # Each slot counts itself here before any of them takes a request.
        self.slots = 0
        self._renewing, self._starting = threading.Lock(), threading.Lock()
        self._in_flight: set[Any] = set()

    def run(self, prepare: Prepare) -> None:
        (self._run_alone if self.slots == 1 else self._run_beside_others)(prepare)

    def _run_alone(self, prepare: Prepare) -> None:
        """Runs a request on a model that has only one slot, so no other request can be in flight."""
        try:
            (_run_on_this_thread if self._may_block else _run)(prepare(self._current()))
        except RuntimeError:
            self._needs_recompile = bool(self._compile_again)
            raise

    def _run_beside_others(self, prepare: Prepare) -> None:
        """Runs a request while others may be in flight.

        Another request's failure can corrupt this one's answer or make it fail. If that may have happened, the request
        is run again on a fresh compilation.
        """
        if not self._compile_again:
            _run(prepare(self.compiled))
            return
        while True:
            request = prepare(compiled := self._current())
            try:
                with self._starting:
                    request.start_async()
                    self._in_flight.add(request)
                request.wait()
            except RuntimeError:
                # Set `_needs_recompile` before leaving `_in_flight`, so a concurrent request sees one of the two.
                with self._renewing:
                    self._needs_recompile |= compiled is self.compiled
                break
            finally:
                self._in_flight.discard(request)
            with self._starting:
                others = self._in_flight.copy()
            # Ask the other requests directly, because the thread of a failed one may not have set the flag yet.
            if not any(map(_has_failed, others)) and not self._needs_recompile and compiled is self.compiled:
                return
        # Only a run on a fresh compilation shows whether this request or another one caused the failure.
        with self._renewing:
            _run(prepare(untouched := self._compile_again()))
            self.compiled, self._needs_recompile = untouched, False

    def _current(self) -> Any:
        if self._needs_recompile and self._compile_again:
            with self._renewing:
                if self._needs_recompile:
                    self.compiled, self._needs_recompile = self._compile_again(), False
        return self.compiled


def _run(request: Any) -> None:
    request.start_async()
    request.wait()


def _run_on_this_thread(request: Any) -> None:
    """This spares the hop to OpenVINO's own thread and back."""
    request.infer(share_outputs=True)


def _has_failed(request: Any) -> bool:
    try:
        request.wait_for(0)
    except RuntimeError:
        return True
    return False
