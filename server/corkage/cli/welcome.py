"""What a server says once it is ready: where it listens, and a request to try."""

import json
import math
import shlex
from typing import Any
from urllib.parse import quote

from corkage.api.transport.sockets import reachable
from corkage.config.tasks import Task, parse_task
from corkage.serving.records import Records
from corkage.tensors.ports import Port
from corkage_client.wire.datatypes import NUMPY_TYPES

_MOST_VALUES = 16


def welcome(records: Records, urls: list[str]) -> str:
    served = {name: record.default.info for name, record in records.items() if record.default}
    ready = sum(bool(record.offered) for record in records.values())
    lines = [f"Ready with {ready} of {len(records)} models at {' and '.join(urls)}"]
    url = reachable(urls[0])
    command = f"corkage status {shlex.quote(url)}"
    if url.startswith("http"):
        lines.append(f"Console: {url}/")
        for name, servable in served.items():
            if task := servable.description.get("task"):
                command = shlex.join(["curl", *_task_request(url, name, task)])
                break
            entries = list(map(_sample, servable.inputs))
            if entries and all(entries):
                route = f"{url}/v2/models/{quote(name, safe='')}/infer{'_stream' * servable.is_streaming}"
                command = shlex.join(["curl", route, "-d", json.dumps({"inputs": entries})])
                break
    return "\n  ".join([*lines, f"Try: {command}"])


def _task_request(url: str, name: str, task: dict[str, Any]) -> list[str]:
    if task.get("chat") is False:
        return [f"{url}/v1/completions", "-d", json.dumps({"model": name, "prompt": "Red wine", "max_tokens": 50})]
    kind = parse_task(task["name"]).kind
    if not kind.route:
        body = ["-d", json.dumps(kind.example)] if kind.example else ["-F", "image=@photo.jpg"]
        return [f"{url}/v2/models/{quote(name, safe='')}/infer", *body]
    if not kind.example:
        return [url + kind.route, "--form-string", f"model={name}", "-F", "file=@speech.wav"]
    saving = ["-o", "speech.mp3"] if task["name"] == Task.TEXT_TO_SPEECH else []
    return [url + kind.route, "-d", json.dumps({"model": name, **kind.example}), *saving]


def _sample(port: Port) -> dict[str, object] | None:
    """An input for the request to try, or None if it would not fit on a line."""
    shape = [dimension.nearest(1) for dimension in port.shape.dimensions or ()]
    if math.prod(shape) > _MOST_VALUES or port.datatype not in (*NUMPY_TYPES, "BYTES"):
        return None
    value = {"BOOL": True, "BYTES": "some text"}.get(port.datatype, 1)
    return {"name": port.name, "datatype": port.datatype, "shape": shape, "data": [value] * math.prod(shape)}
