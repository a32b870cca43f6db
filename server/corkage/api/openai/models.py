"""Models as OpenAI's clients list them."""

import time
from typing import Any

from corkage.core.service import Service

_STARTED_AT = int(time.time())


def model_object(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED_AT, "owned_by": "corkage"}


def model_list(service: Service) -> dict[str, Any]:
    names = sorted(name for name, record in service.registry.records.items() if record.offered)
    return {"object": "list", "data": list(map(model_object, names))}
