"""A compiled model that is compiled anew after an inference has failed on it.

A failure leaves the CPU plugin with the failed request's shapes in some operations and the last good request's in
others. Later requests then fail too, or get wrong answers. Nothing short of a new compilation reliably clears that.
"""

import threading
from collections.abc import Callable
from typing import Any


class Compilation:
    def __init__(self, compile_model: Callable[[], Any], *, has_open_shapes: bool) -> None:
        self.compiled = compile_model()
        # Static shapes cannot be left wrong, so such a model need not keep its source.
        self._compile_again = compile_model if has_open_shapes else None
        self._is_spoilt = False
        self._renewing = threading.Lock()
        self._in_flight: set[Any] = set()

    def current(self) -> Any:
        if self._is_spoilt and self._compile_again:
            with self._renewing:
                if self._is_spoilt:
                    self.compiled, self._is_spoilt = self._compile_again(), False
        return self.compiled

    def run(self, compiled: Any, request: Any, *, on_own_thread: bool) -> bool:
        """False if another request's failure may have spoilt this one's answer."""
        try:
            if on_own_thread:
                request.infer(share_outputs=True)
            else:
                request.start_async()
                self._in_flight.add(request)
                request.wait()
        except RuntimeError:
            if compiled is not self.compiled or self._is_spoilt:
                return False
            self._is_spoilt = bool(self._compile_again)
            raise
        finally:
            self._in_flight.discard(request)
        # The thread of one that has failed may not have woken yet.
        if self._compile_again and any(map(_has_failed, self._in_flight.copy())):
            return False
        return compiled is self.compiled and not self._is_spoilt


def _has_failed(request: Any) -> bool:
    try:
        request.wait_for(0)
    except RuntimeError:
        return True
    return False
