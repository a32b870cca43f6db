"""OpenTelemetry traces. They are off, and nothing of it is imported, unless its standard variables ask for them."""

import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
        from opentelemetry import context, propagate, trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        resource = Resource.create({"service.version": version})
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "corkage"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in exporters:
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
        self._tracer = self._provider.get_tracer("corkage", version)
        self._extract, self._trace, self.current_context = propagate.extract, trace, context.get_current

    def call(self, name: str, headers: Mapping[str, Any]) -> AbstractContextManager[Any]:
        """Continues the caller's trace."""
        return self.span(name, self._extract(headers), self._trace.SpanKind.SERVER)

    @contextmanager
    def span(self, name: str, parent: Any, kind: Any = None) -> Iterator[Any]:
        """An error's text is left out, since it may quote a tensor's values."""
        with self._tracer.start_as_current_span(
            name, parent, kind or self._trace.SpanKind.INTERNAL, record_exception=False, set_status_on_exception=False
        ) as span:
            try:
                yield span
            except Exception as error:
                self.mark_failed(span, type(error).__name__)
                raise

    def mark_failed(self, span: Any, kind: str) -> None:
        span.set_status(self._trace.StatusCode.ERROR)
        span.set_attribute("error.type", kind)

    def past_span(self, name: str, started: float, ended: float, attributes: Mapping[str, int] | None = None) -> None:
        """For what happened on another thread. The times are those of `time.monotonic`."""
        offset = time.time_ns() - time.monotonic_ns()
        span = self._tracer.start_span(name, attributes=attributes, start_time=int(started * 1e9) + offset)
        span.end(int(ended * 1e9) + offset)

    def close(self) -> None:
        self._provider.force_flush(2000)


# A call's tracer follows it into the scheduler and into the tasks of a graph.
CURRENT_TRACER: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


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


def span(name: str, parent: Any) -> AbstractContextManager[object]:
    return tracer.span(name, parent) if (tracer := CURRENT_TRACER.get()) else nullcontext()


def current_context() -> Any:
    return (tracer := CURRENT_TRACER.get()) and tracer.current_context()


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
