"""Where log lines go, and how they look."""

import json
import logging
import select
import sys
from datetime import UTC, datetime
from pathlib import Path

from corkage.errors import ConfigError

_ACCESS_LOG = logging.getLogger("corkage.access")
# A line has about this much besides its text, in the longer of the two formats.
_LINE_BYTES = 256

# This is a call's line as text, and the same as fields for JSON.
AccessLine = tuple[str, dict[str, object]]


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        start = super().format(record)
        return "\n".join([start + text for text, _ in getattr(record, "lines", [("", {})])])


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        start = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
        }
        fields = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        lines = getattr(record, "lines", [(record.getMessage(), fields)])
        return "\n".join([json.dumps({**start, "message": text, **fields}) for text, fields in lines])


def log_calls(lines: list[AccessLine]) -> None:
    """A record costs more than a small inference, so the formatters above take many lines in one."""
    handlers = logging.root.handlers
    if not handlers or not all(isinstance(each.formatter, _TextFormatter | _JsonFormatter) for each in handlers):
        for text, fields in lines:
            _ACCESS_LOG.info("%s", text, extra={"fields": fields})
        return
    # Workers share one pipe, in which only a write up to this size stays in one piece.
    step = max(1, select.PIPE_BUF // (_LINE_BYTES + 2 * max([len(text) for text, _ in lines])))
    for start in range(0, len(lines), step):
        _ACCESS_LOG.info("", extra={"lines": lines[start : start + step]})


def configure_logging(level: str, path: Path | None, style: str) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr)]
    if path:
        try:
            handlers.append(logging.FileHandler(path, encoding="utf-8", errors="backslashreplace"))
        except OSError as error:
            raise ConfigError(f"cannot write the log to {path}: {error.strerror}") from None
    formatter = _JsonFormatter() if style == "json" else _TextFormatter("%(asctime)s %(levelname)s %(message)s")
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
    _ACCESS_LOG.setLevel(logging.INFO)
