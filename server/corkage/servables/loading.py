"""Makes the right kind of servable from a file."""

import json
import re
from pathlib import Path
from typing import Any, cast

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.choice import compile_model
from corkage.engines.files import LABELS_FILE
from corkage.engines.interface import EngineOptions, ReshapableModel
from corkage.errors import LoadError
from corkage.servables.auto_shape import AutoShapeServable
from corkage.servables.interface import Servable
from corkage.servables.model import ModelServable


def load_model(path: Path, settings: ModelSettings, server: ServerSettings) -> Servable:
    """Compiles and warms up. Blocks."""
    choice = compile_model(path, settings, EngineOptions(server.cache_dir, server.cpu_extension))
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
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise LoadError(f"{path.name}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
    # A blank line is a class without a label, so it keeps its place.
    return [line.strip() for line in re.split(r"\r\n|\r|\n", text.rstrip())]
