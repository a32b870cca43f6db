"""A span and a line in the access log for each call, on any protocol. Neither gets a header's or a tensor's values."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass

from corkage.telemetry import traces
from corkage.telemetry.logs import AccessLine, log_calls

_LONGEST_TARGET = 500
_SERVERS_FAULTS = ("INTERNAL", "UNAVAILABLE", "DEADLINE_EXCEEDED", "UNIMPLEMENTED")


@dataclass(slots=True)
class CallRecord:
    """What a span and the access log say of a call."""

    client: str
    # This is an HTTP method, or `gRPC`.
    method: str
    # This is a path without its query.
    target: str
    started: float
    span: traces.TraceSpan | None
    # The transport sets an HTTP status or a gRPC code, unless the client has left.
    status: int | str = "CANCELLED"
    model: str = ""
    version: str = ""


_CURRENT: ContextVar[Sequence[CallRecord]] = ContextVar("calls", default=())


def work_for(calls: Sequence[CallRecord]) -> None:
    """What the current task does from now on belongs to each of these calls."""
    _CURRENT.set(calls)
    traces.PARENTS.set([call.span for call in calls if call.span and call.span.is_sampled])


def note_model(name: str, version: int) -> None:
    for call in _CURRENT.get():
        call.model, call.version = name, str(version)


class CallObserver:
    """Exists only if the access log or traces are on."""

    def __init__(self, tracer: traces.Tracer | None, *, access_log: bool) -> None:
        self._tracer, self._has_access_log = tracer, access_log
        self._unlogged: list[AccessLine] = []

    def begin(self, client: str, method: str, target: str, headers: Mapping[bytes, bytes]) -> CallRecord:
        target = target[:_LONGEST_TARGET].encode("unicode_escape").decode().replace(" ", "%20")
        name = target.removeprefix("/") if method == "gRPC" else method
        span = self._tracer.call(name, headers) if self._tracer else None
        return CallRecord(client, method, target, time.monotonic(), span)

    def end(self, call: CallRecord) -> None:
        if call.span and call.span.is_sampled:
            _end_span(call.span, call)
        if self._has_access_log:
            if not self._unlogged:
                asyncio.get_running_loop().call_soon(self._log)
            self._unlogged.append(_line(call))

    def close(self) -> None:
        """Blocks."""
        if self._tracer:
            self._tracer.close()

    def _log(self) -> None:
        """The lines of one turn of the event loop are written together, since each write is a system call."""
        lines, self._unlogged = self._unlogged, []
        log_calls(lines)


def _end_span(span: traces.TraceSpan, call: CallRecord) -> None:
    attributes: dict[str, int | str] = {"client.address": call.client}
    if call.method == "gRPC":
        attributes |= {"rpc.system": "grpc", "rpc.method": call.target, "rpc.response.status_code": call.status}
    else:
        attributes |= {"http.request.method": call.method, "url.path": call.target}
        attributes["http.response.status_code"] = call.status if isinstance(call.status, int) else 499
    if call.model:
        attributes |= {"corkage.model": call.model, "corkage.version": call.version}
        span.extend_name(call.model)
    has_failed = call.status >= 500 if isinstance(call.status, int) else call.status in _SERVERS_FAULTS
    span.end(attributes, str(call.status) if has_failed else "")


def _line(call: CallRecord) -> AccessLine:
    milliseconds = (time.monotonic() - call.started) * 1000
    text = f"{call.client} {call.method} {call.target} {call.status} {milliseconds:.1f} ms"
    fields: dict[str, object] = {
        "client": call.client,
        "method": call.method,
        "target": call.target,
        "status": call.status,
    }
    if call.model:
        text += f" {call.model!r} version {call.version}"
        fields["model"], fields["version"] = call.model, call.version
    fields["milliseconds"] = round(milliseconds, 2)
    if call.span:
        fields["trace_id"] = call.span.trace_id
    return text, fields
