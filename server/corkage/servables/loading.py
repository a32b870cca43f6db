"""Makes the right kind of servable from a file."""

from pathlib import Path
from typing import cast

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.choice import compile_model
from corkage.engines.interface import EngineOptions, ReshapableModel
from corkage.servables.auto_shape import AutoShapeServable
from corkage.servables.interface import Servable
from corkage.servables.model import ModelServable


def load_model(path: Path, settings: ModelSettings, server: ServerSettings) -> Servable:
    """Compiles and warms up. Blocks."""
    choice = compile_model(path, settings, EngineOptions(server.cache_dir, server.cpu_extension))
    if settings.has_auto_shape:
        # A shape setting always leads to an engine that can reshape.
        return AutoShapeServable(cast(ReshapableModel, choice.model), choice.reason, settings, server.max_request_bytes)
    return ModelServable(choice, settings, server.max_request_bytes)
