"""Where log lines go, and how they look."""

import logging
import sys
from pathlib import Path

from corkage.errors import ConfigError

LEVELS = {
    "TRACE": logging.DEBUG,
    "DEBUG": logging.DEBUG,
    "INFO": logging.INFO,
    "WARNING": logging.WARNING,
    "ERROR": logging.ERROR,
}


def configure_logging(level: str, path: Path | None = None) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr)]
    if path:
        try:
            handlers.append(logging.FileHandler(path, encoding="utf-8"))
        except OSError as error:
            raise ConfigError(f"cannot write the log to {path}: {error.strerror}") from None
    # Libraries stay at WARNING or above: at lower levels they log each request, with its headers.
    logging.basicConfig(
        level=max(LEVELS[level], logging.WARNING), format="%(asctime)s %(levelname)s %(message)s", handlers=handlers
    )
    logging.getLogger("corkage").setLevel(LEVELS[level])
