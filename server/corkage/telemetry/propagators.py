"""Keeps OpenTelemetry from failing on a propagator that is not installed. Clusters often set one list for all pods."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points

VARIABLE = "OTEL_PROPAGATORS"


def missing_propagators() -> list[str]:
    return [name for name in _wanted() if not _is_installed(name)]


@contextmanager
def only_installed_propagators() -> Iterator[None]:
    """OpenTelemetry reads the variable once, as it is imported. Handlers' processes get it unchanged."""
    if (given := os.environ.get(VARIABLE)) is None:
        yield
        return
    os.environ[VARIABLE] = ",".join(filter(_is_installed, _wanted()))
    try:
        yield
    finally:
        os.environ[VARIABLE] = given


def _wanted() -> list[str]:
    return [name for name in os.environ.get(VARIABLE, "").lower().replace(" ", "").split(",") if name]


def _is_installed(name: str) -> bool:
    return name == "none" or bool(entry_points(group="opentelemetry_propagator", name=name))
