"""A span and a line in the access log for each call, on any protocol. Neither gets a header's or a tensor's values."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from typing import Any

from corkage.telemetry import traces
from corkage.telemetry.logs import ACCESS_LOG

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
    # The transport sets an HTTP status or a gRPC code, unless the client has left.
    status: int | str = "CANCELLED"
    model: str = ""
    version: str = ""


_CURRENT: ContextVar[CallRecord] = ContextVar("call")


def note_model(name: str, version: int) -> None:
    if call := _CURRENT.get(None):
        call.model, call.version = name, str(version)


@contextmanager
def observed(
    call: CallRecord, headers: Mapping[str, Any], tracer: traces.Tracer | None, *, access_log: bool
) -> Iterator[None]:
    call.target = call.target[:_LONGEST_TARGET].encode("unicode_escape").decode().replace(" ", "%20")
    _CURRENT.set(call)
    traces.CURRENT_TRACER.set(tracer)
    name = call.target.removeprefix("/") if call.method == "gRPC" else call.method
    started = time.monotonic()
    with tracer.call(name, headers) if tracer else nullcontext() as span:
        try:
            yield
        finally:
            if tracer:
                _describe(tracer, span, call)
            if access_log:
                _log(call, (time.monotonic() - started) * 1000, span)


def _describe(tracer: traces.Tracer, span: Any, call: CallRecord) -> None:
    span.set_attribute("client.address", call.client)
    if call.method == "gRPC":
        span.set_attributes({"rpc.system": "grpc", "rpc.method": call.target, "rpc.response.status_code": call.status})
    else:
        span.set_attributes({"http.request.method": call.method, "url.path": call.target})
        span.set_attribute("http.response.status_code", call.status if isinstance(call.status, int) else 499)
    if call.model:
        span.set_attributes({"corkage.model": call.model, "corkage.version": call.version})
        span.update_name(f"{span.name} {call.model}" if span.is_recording() else "")
    if call.status >= 500 if isinstance(call.status, int) else call.status in _SERVERS_FAULTS:
        tracer.mark_failed(span, str(call.status))


def _log(call: CallRecord, milliseconds: float, span: Any) -> None:
    fields = {key: value for key, value in asdict(call).items() if value} | {"milliseconds": round(milliseconds, 2)}
    if span:
        fields["trace_id"] = f"{span.get_span_context().trace_id:032x}"
    model = f" {call.model!r} version {call.version}" if call.model else ""
    line = f"{call.client} {call.method} {call.target} {call.status} {milliseconds:.1f} ms{model}"
    ACCESS_LOG.info("%s", line, extra={"fields": fields})
