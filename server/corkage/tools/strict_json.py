"""Lines of JSON that any parser reads, whatever values they hold."""

import base64
import json
import math
from typing import Any


def json_line(value: Any) -> str:
    """NaN is null and an infinity is a string, since JSON has neither. Bytes are `{"b64": ...}`, as in a request."""
    try:
        return _ENCODER.encode(value)
    except ValueError:
        return _ENCODER.encode(_finite(value))


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else json.dumps(value)
    return value


def _spelled(value: object) -> object:
    """The text of a decimal, a time or a UUID holds all of it."""
    return {"b64": base64.b64encode(value).decode()} if isinstance(value, bytes) else str(value)


_ENCODER = json.JSONEncoder(allow_nan=False, default=_spelled)
