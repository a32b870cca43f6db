"""OpenTelemetry traces. They are off, and nothing of it is imported, unless its standard variables ask for them."""

import logging
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from corkage.errors import ConfigError, short_repr
from corkage.telemetry.propagators import missing_propagators

log = logging.getLogger(__name__)

_OTLP_MODULES = {"grpc": "grpc", "http/protobuf": "http"}


class Tracer:
    """One server's spans. It has a provider of its own, and leaves OpenTelemetry's global one alone."""

    def __init__(self, exporters: list[str], version: str) -> None:
        from opentelemetry import propagate, trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.version": version})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "corkage"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        self.start_span = self._provider.get_tracer("corkage", version).start_span
        self.api, self._extract = trace, propagate.extract

    def call(self, name: str, headers: Mapping[bytes, bytes]) -> "TraceSpan":
        """Continues the caller's trace."""
        parent = self._extract({key.decode("latin-1"): value.decode("latin-1") for key, value in headers.items()})
        return TraceSpan(self, self.start_span(name, parent, self.api.SpanKind.SERVER))

    def close(self) -> None:
        self._provider.force_flush(2000)


class TraceSpan:
    """It is never made OpenTelemetry's current span, since one task may work for the calls of several traces."""

    __slots__ = ("_span", "_tracer", "is_sampled")

    def __init__(self, tracer: Tracer, span: Any) -> None:
        self._tracer, self._span, self.is_sampled = tracer, span, bool(span.is_recording())

    @property
    def trace_id(self) -> str:
        return f"{self._span.get_span_context().trace_id:032x}"

    def child(self, name: str, started_ns: int | None = None) -> "TraceSpan":
        parent = self._tracer.api.set_span_in_context(self._span)
        return TraceSpan(self._tracer, self._tracer.start_span(name, parent, start_time=started_ns))

    def extend_name(self, word: str) -> None:
        self._span.update_name(f"{self._span.name} {word}")

    def end(self, attributes: Mapping[str, int | str] = {}, error_type: str = "", ended_ns: int | None = None) -> None:
        if attributes:
            self._span.set_attributes(attributes)
        if error_type:
            self._span.set_status(self._tracer.api.StatusCode.ERROR)
            self._span.set_attribute("error.type", error_type)
        self._span.end(ended_ns)


# These are the sampled spans that the current task works within, one for each traced call.
PARENTS: ContextVar[Sequence[TraceSpan]] = ContextVar("spans", default=())


@contextmanager
def span(name: str, parents: Sequence[TraceSpan]) -> Iterator[None]:
    """An error's text is left out, since it may quote a tensor's values."""
    error_type = ""
    PARENTS.set(children := [parent.child(name) for parent in parents])
    try:
        yield
    except Exception as error:
        error_type = type(error).__name__
        raise
    finally:
        PARENTS.set(parents)
        for child in children:
            child.end(error_type=error_type)


def past_span(name: str, started: float, ended: float, attributes: Mapping[str, int] = {}) -> None:
    """For what happened on another thread. The times are those of `time.monotonic`."""
    offset = time.time_ns() - time.monotonic_ns()
    for parent in PARENTS.get():
        parent.child(name, int(started * 1e9) + offset).end(attributes, ended_ns=int(ended * 1e9) + offset)


def tracer_from_environment(version: str) -> Tracer | None:
    has_endpoint = any(os.environ.get(f"OTEL_EXPORTER_OTLP{signal}_ENDPOINT") for signal in ("", "_TRACES"))
    wanted = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if has_endpoint else "none")
    exporters = [name for name in wanted.lower().replace(" ", "").split(",") if name != "none"]
    if exporters and os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() != "true":
        for name in missing_propagators():
            log.warning("OTEL_PROPAGATORS: %s is left out, since no installed package provides it", short_repr(name))
        try:
            return Tracer(exporters, version)
        except ValueError as error:
            raise ConfigError(f"an OTEL_ variable is wrong: {error}") from None
        except ImportError:
            raise ConfigError(
                "the OTEL_ variables ask for traces; install Corkage's extra `tracing`, or set OTEL_SDK_DISABLED=true"
            ) from None
    return None


def _exporter(name: str) -> Any:
    if name == "console":
        return import_module("opentelemetry.sdk.trace.export").ConsoleSpanExporter()
    if name != "otlp":
        raise ConfigError(f"OTEL_TRACES_EXPORTER: expected otlp, console or none, not {short_repr(name)}")
    general = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "http/protobuf"
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or general
    if protocol not in _OTLP_MODULES:
        raise ConfigError(f"OTEL_EXPORTER_OTLP_PROTOCOL: expected grpc or http/protobuf, not {short_repr(protocol)}")
    return import_module(
        f"opentelemetry.exporter.otlp.proto.{_OTLP_MODULES[protocol]}.trace_exporter"
    ).OTLPSpanExporter()
