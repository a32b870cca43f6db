"""KServe's REST calls."""

import json
from functools import partial
from typing import Any
from urllib.parse import quote

from corkage_client._errors import InvalidRequest
from corkage_client._rest.messages import Response, RestRequest
from corkage_client._results import Outputs
from corkage_client._shared_memory import Sharing
from corkage_client.transports import Endpoint, Inference, ModelCall, RoundTrip, ServerCall, error_for, new_outputs
from corkage_client.values import WireTensor, array_from_raw, array_from_values
from corkage_client.wire.error_codes import ERROR_CODE

_PATHS = {"live": "/v2/health/live", "ready": "/v2/health/ready", "server": "/v2", "devices": "/v2/devices"}
_encode = json.JSONEncoder(separators=(",", ":")).encode


class RestCodec:
    def __init__(self, endpoint: Endpoint) -> None:
        self._prefix = quote(endpoint.path, safe="/%")
        key = f"Authorization: Bearer {endpoint.api_key}\r\n" if endpoint.api_key else ""
        self._headers = f"Host: {endpoint.authority.encode('idna').decode()}\r\n{key}"

    def build_request(self, question: ServerCall) -> RoundTrip:
        if question == "index":
            return RoundTrip(self._post("/v2/repository/index", b"{}"), _document)
        return RoundTrip(self._get(_PATHS[question]), _readiness if question in ("live", "ready") else _document)

    def ask_model(self, question: ModelCall, model: str, version: str) -> RoundTrip:
        if question in ("load", "unload"):
            return RoundTrip(self._post(f"/v2/repository/models/{quote(model, safe='')}/{question}", b"{}"), _checked)
        path = _model_path(model, version) + ("" if question == "metadata" else f"/{question}")
        return RoundTrip(self._get(path), _readiness if question == "ready" else _document)

    def register(self, name: str, size: int) -> RoundTrip:
        text = _encode({"key": f"/{name}", "offset": 0, "byte_size": size}).encode()
        return RoundTrip(self._post(f"/v2/systemsharedmemory/region/{name}/register", text), _checked)

    def unregister(self, name: str) -> RoundTrip:
        return RoundTrip(self._post(f"/v2/systemsharedmemory/region/{name}/unregister", b""), _checked)

    def infer(self, inference: Inference, *, binary: bool) -> RoundTrip:
        read = partial(_outputs, sharing=inference.sharing) if inference.sharing else _outputs
        return RoundTrip(self._inference("infer", inference, binary), read)

    def stream(self, inference: Inference, *, binary: bool) -> RoundTrip:
        return RoundTrip(self._inference("infer_stream", inference, binary), _event)

    def chat(self, request: dict[str, Any]) -> RoundTrip:
        return RoundTrip(self._post("/v1/chat/completions", json.dumps(request).encode()), _chat_chunk)

    def _inference(self, route: str, inference: Inference, binary: bool) -> RestRequest:
        model, version, inputs, outputs, top_k, parameters, request_id, sharing = inference
        document: dict[str, Any] = {"inputs": [_entry(tensor, binary) for tensor in inputs]}
        if parameters or binary:
            document["parameters"] = {**parameters, "binary_data_output": True} if binary else dict(parameters)
        if outputs:
            own = ({"binary_data": True} if binary else {}) | ({"classification": top_k} if top_k else {})
            document["outputs"] = [{"name": name, "parameters": own} for name in outputs]
        if sharing:
            for entry, place in zip(document["inputs"], sharing.inputs, strict=True):
                entry["parameters"] = place
            for entry in document.get("outputs", ()):
                entry["parameters"] = {**entry["parameters"], "binary_data": False, **sharing.outputs[entry["name"]]}
        if request_id:
            document["id"] = request_id
        path, text = f"{_model_path(model, version)}/{route}", _encode(document).encode()
        return self._post(path, text, [tensor.content for tensor in inputs] if binary and not sharing else None)

    def _get(self, path: str) -> RestRequest:
        return RestRequest(f"GET {self._prefix}{path} HTTP/1.1\r\n{self._headers}\r\n".encode())

    def _post(self, path: str, text: bytes, tail: list[memoryview] | None = None) -> RestRequest:
        body: list[bytes | memoryview] = [text, *(tail or ())]
        kind = "json" if tail is None else f"octet-stream\r\nInference-Header-Content-Length: {len(text)}"
        sizes = f"Content-Type: application/{kind}\r\nContent-Length: {sum(map(len, body))}\r\n"
        return RestRequest(f"POST {self._prefix}{path} HTTP/1.1\r\n{self._headers}{sizes}\r\n".encode(), body)


def _model_path(model: str, version: str) -> str:
    return f"/v2/models/{quote(model, safe='')}" + (f"/versions/{quote(version, safe='')}" if version else "")


def _entry(tensor: WireTensor, binary: bool) -> dict[str, Any]:
    entry: dict[str, Any] = {"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape}
    if binary:
        entry["parameters"] = {"binary_data_size": len(tensor.content)}
        return entry
    values = array_from_raw(tensor.datatype, tensor.shape, tensor.content).ravel().tolist()
    try:
        return entry | {"data": [each.decode() for each in values] if tensor.datatype == "BYTES" else values}
    except UnicodeDecodeError:
        raise InvalidRequest(f"Input {tensor.name!r} is not text, and this server takes only JSON; use gRPC") from None


def _checked(response: Response) -> None:
    if response.status == 200:
        return
    text = str(response.body[:2000], "utf-8", "replace").strip()
    try:
        error = json.loads(bytes(response.body))["error"]
        text = str(error.get("message", error) if isinstance(error, dict) else error)
    except (ValueError, TypeError, KeyError):
        # A proxy's page, or no body at all.
        text = f"HTTP {response.status} {text[:300]}".strip()
    raise error_for(response.status, text, response.headers.get(ERROR_CODE.encode(), b"").decode("latin-1") or None)


def _readiness(response: Response) -> bool:
    # Servers differ in how they say no.
    if response.status not in (400, 404, 503):
        _checked(response)
    return response.status == 200


def _document(response: Response) -> Any:
    _checked(response)
    return json.loads(bytes(response.body))


def _outputs(response: Response, sharing: Sharing | None = None) -> Outputs:
    _checked(response)
    body = memoryview(response.body)
    length = int(response.headers.get(b"inference-header-content-length", len(body)))
    return _read_outputs(json.loads(bytes(body[:length])), body[length:], sharing)


def _read_outputs(document: dict[str, Any], tail: memoryview, sharing: Sharing | None = None) -> Outputs:
    arrays = {}
    for output in document["outputs"]:
        if sharing and output["name"] in sharing.outputs:
            labels = output["name"], output["datatype"], output["shape"]
            arrays[output["name"]] = sharing.read(*labels, output.get("parameters", {}))
        elif "data" in output:
            arrays[output["name"]] = array_from_values(output["datatype"], output["shape"], output["data"])
        else:
            size = output.get("parameters", {}).get("binary_data_size", 0)
            arrays[output["name"]], tail = array_from_raw(output["datatype"], output["shape"], tail[:size]), tail[size:]
    version, parameters = document.get("model_version") or "", document.get("parameters") or {}
    return new_outputs(arrays, version, document.get("id") or "", parameters)


def _event(event: bytes | Response) -> Outputs:
    """A whole response comes in place of events if the server did not begin a stream."""
    if isinstance(event, Response):
        return _outputs(event)
    fields = {name: value for name, _, value in (line.partition(b": ") for line in event.split(b"\n"))}
    document = json.loads(fields[b"data"])
    if fields.get(b"event") == b"error":
        raise error_for(document["status"], document["error"], document.get("code"))
    return _read_outputs(document, memoryview(b""))


def _chat_chunk(event: bytes | Response) -> dict[str, Any] | None:
    """None for an event that holds no chunk, such as the one that ends the stream."""
    if isinstance(event, Response):
        _checked(event)
        raise ValueError
    if not event.startswith(b"data: {"):
        return None
    chunk: dict[str, Any] = json.loads(event.removeprefix(b"data: "))
    if error := chunk.get("error"):
        raise error_for(500, str(error["message"] if isinstance(error, dict) else error), None)
    return chunk
