"""The protocols: thin edges that decode a call, hand it to the service, and encode what comes back."""

from importlib import import_module

from corkage.telemetry.propagators import only_installed_propagators

# FastAPI imports OpenTelemetry, whether traces are on or not.
with only_installed_propagators():
    import_module("fastapi")
