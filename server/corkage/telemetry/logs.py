"""Where log lines go, and how they look."""

import json
import logging
import sys
from datetime import UTC, datetime
from pathlib import Path

from corkage.errors import ConfigError

ACCESS_LOG = logging.getLogger("corkage.access")


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        return json.dumps(line | ({"exception": self.formatException(record.exc_info)} if record.exc_info else {}))


def configure_logging(level: str, path: Path | None, style: str) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr)]
    if path:
        try:
            handlers.append(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
        except OSError as error:
            raise ConfigError(f"cannot write the log to {path}: {error.strerror}") from None
    formatter = _JsonFormatter() if style == "json" else logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    for handler in handlers:
        handler.setFormatter(formatter)
    threshold = logging.DEBUG if level == "TRACE" else logging.getLevelNamesMapping()[level]
    # Libraries stay at WARNING or above: at lower levels they log each request, with its headers.
    logging.basicConfig(level=max(threshold, logging.WARNING), handlers=handlers)
    logging.captureWarnings(True)
    # grpcio logs a traceback whenever a client leaves while its reply is being sent.
    logging.getLogger("grpc._cython.cygrpc").addFilter(lambda record: "ExecuteBatchError" not in record.getMessage())
    logging.getLogger("corkage").setLevel(threshold)
    # The access log has its own flag, so the log level must not silence it.
    ACCESS_LOG.setLevel(logging.INFO)
