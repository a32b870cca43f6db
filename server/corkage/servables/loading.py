"""Makes the right kind of servable from a file."""

from pathlib import Path
from typing import Any, cast

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.config.text_files import read_text
from corkage.engines.choice import compile_model
from corkage.engines.files import LABELS_FILE
from corkage.engines.interface import EngineOptions, ReshapableModel
from corkage.servables.auto_shape import AutoShapeServable
from corkage.servables.interface import Servable
from corkage.servables.model import ModelServable


def load_model(path: Path, settings: ModelSettings, server: ServerSettings, *, is_private: bool = False) -> Servable:
    """Compiles and warms up. Blocks."""
    choice = compile_model(path, settings, EngineOptions(server.cache_dir, server.cpu_extension, is_private))
    if settings.has_auto_shape:
        # A shape setting always leads to an engine that can reshape.
        servable: Servable = AutoShapeServable(
            cast(ReshapableModel, choice.model), choice.reason, settings, server.max_request_bytes
        )
    else:
        servable = ModelServable(choice, settings, server.max_request_bytes)
    servable.labels = _labels(path.with_name(LABELS_FILE), servable.rt_info)
    return servable


def _labels(path: Path, rt_info: dict[str, Any]) -> list[str]:
    """A label on each line of the file, or else the words of `model_info.labels`."""
    if not path.exists():
        given = rt_info.get("model_info", {}).get("labels")
        return given.split() if isinstance(given, str) else []
    # A blank line is a class without a label, so it keeps its place.
    return [line.strip() for line in read_text(path).rstrip().splitlines()]
