"""A compiled model that is compiled anew after an inference has failed on it.

A failure leaves the CPU plugin with the failed request's shapes in some operations and the last good request's in
others. Later requests then fail too, or get wrong answers. Nothing short of a new compilation reliably clears that.
"""

import threading
from collections.abc import Callable
from typing import Any

# Gives an infer request of that compiled model, with its inputs set.
Prepare = Callable[[Any], Any]


class Compilation:
    def __init__(self, compile_model: Callable[[], Any], *, has_open_shapes: bool, on_cpu: bool) -> None:
        self.compiled = compile_model()
        # A blocking call saves a hop between threads. But on one CPU thread it swallows a failure, and the outputs
        # are then those of the request before.
        self._may_block = on_cpu and self.compiled.get_property("INFERENCE_NUM_THREADS") > 1
        # Static shapes cannot be left wrong, so such a model need not keep its source.
        self._compile_again = compile_model if has_open_shapes else None
        self._needs_recompile = False
        self._renewing, self._starting = threading.Lock(), threading.Lock()
        self._in_flight: set[Any] = set()

    def run_alone(self, prepare: Prepare) -> None:
        """For a model with one slot."""
        try:
            request = prepare(self._current())
            if self._may_block:
                request.infer(share_outputs=True)
            else:
                _run(request)
        except RuntimeError:
            self._needs_recompile = bool(self._compile_again)
            raise

    def run_beside_others(self, prepare: Prepare) -> None:
        """Neither an answer nor a failure is trusted while another request's failure may be behind it."""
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
                # Before it leaves those in flight, so that no other request misses both signs.
                with self._renewing:
                    self._needs_recompile |= compiled is self.compiled
                break
            finally:
                self._in_flight.discard(request)
            with self._starting:
                others = self._in_flight.copy()
            # The thread of one that has failed may not have woken yet.
            if not any(map(_has_failed, others)) and not self._needs_recompile and compiled is self.compiled:
                return
        # Only a run on a compilation that nothing else has touched shows whose fault it was.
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


def _has_failed(request: Any) -> bool:
    try:
        request.wait_for(0)
    except RuntimeError:
        return True
    return False
