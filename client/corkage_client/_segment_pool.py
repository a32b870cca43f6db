"""The shared memory that a client has registered with its server: a segment for each call in progress."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from corkage_client._errors import Error, InvalidRequest, NoContent, NotFound, ServerFailure, code_of
from corkage_client._forks import RESET_AFTER_FORK
from corkage_client._results import Outputs
from corkage_client._shared_memory import SharedFile, Sharing
from corkage_client.transports import ClientCodec, Inference, Plan

_RELEASE_SECONDS = 2


class SegmentPool:
    """Threads may share it, so a list is popped without first asking whether it is empty."""

    def __init__(self, codec: ClientCodec, send: Callable[..., Plan[Any]]) -> None:
        self._codec, self._send = codec, send
        self._free: list[SharedFile] = []
        # These are yet to be unregistered.
        self._spent: list[SharedFile] = []
        RESET_AFTER_FORK.add(self)

    def forget_inherited(self) -> None:
        self._free, self._spent = [], []

    def infer(self, inference: Inference, deadline: float | None) -> Plan[Outputs]:
        while True:
            segment, is_new = yield from self._take(len(inference.outputs), deadline)
            try:
                shared = inference._replace(sharing=Sharing(segment, inference.inputs, inference.outputs))
                exchange = self._codec.infer(shared, binary=True)
                result: Outputs = yield from self._send(exchange, deadline, is_repeatable=False)
            except (InvalidRequest, NotFound, NoContent, ServerFailure) as error:
                if code_of(error) != "unknown_region":
                    self._free.append(segment)
                    raise
                # The server has been restarted.
                segment.close()
                if is_new:
                    raise
            except BaseException:
                # The server may yet write to it.
                self._spent.append(segment)
                raise
            else:
                self._free.append(segment)
                return result

    def release_all(self) -> Plan[None]:
        yield from self._release(self._free)
        yield from self._release(self._spent)

    def _take(self, outputs: int, deadline: float | None) -> Plan[tuple[SharedFile, bool]]:
        with suppress(IndexError):
            if (segment := self._free.pop()).outputs >= outputs:
                return segment, False
            self._spent.append(segment)
        yield from self._release(self._spent)
        segment = SharedFile(outputs)
        try:
            yield from self._send(self._codec.register(segment.name, segment.size), deadline, is_repeatable=False)
        except BaseException:
            self._spent.append(segment)
            raise
        finally:
            segment.unlink()
        return segment, True

    def _release(self, segments: list[SharedFile]) -> Plan[None]:
        with suppress(IndexError):
            while segment := segments.pop():
                segment.close()
                with suppress(Error):
                    deadline = time.monotonic() + _RELEASE_SECONDS
                    yield from self._send(self._codec.unregister(segment.name), deadline, retries=0)
