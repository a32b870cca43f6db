"""The interfaces between the calls, the codecs and the transports. Only a transport does any I/O."""

import os
from collections.abc import AsyncGenerator, Callable, Generator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

from corkage_client._errors import (
    Error,
    Forbidden,
    InvalidRequest,
    NoContent,
    NotFound,
    ServerFailure,
    Timeout,
    Unavailable,
    code_of,
)
from corkage_client._results import Outputs, Parameter
from corkage_client._shared_memory import Sharing
from corkage_client.values import WireTensor

ServerCall = Literal["live", "ready", "server", "index", "devices"]
ModelCall = Literal["ready", "metadata", "config", "stats", "runtime", "load", "unload"]
FilePath = str | os.PathLike[str]
Result = TypeVar("Result")
# A step is either a request with its timeout, or a number of seconds to pause.
Step = tuple[Any, float | None] | float
Plan = Generator[Step, Any, Result]

_DEFAULT_PORTS = {"grpc": 9000, "grpcs": 443, "http": 80, "https": 443}


class Inference(NamedTuple):
    """One inference request, before a codec turns it into REST or gRPC."""

    model: str
    version: str
    inputs: Sequence[WireTensor]
    outputs: Sequence[str]
    top_k: int | None
    parameters: Mapping[str, Parameter]
    id: str
    sharing: Sharing | None = None


class RoundTrip(NamedTuple):
    """A request in the transport's own form, and how to read what comes back."""

    request: Any
    read: Callable[[Any], Any]


class ClientCodec(Protocol):
    """Builds the requests of one protocol, each with the function that reads its reply."""

    def build_request(self, question: ServerCall) -> RoundTrip:
        """Builds a request about the server. Its reply is read as the JSON that the REST route gives."""

    def ask_model(self, question: ModelCall, model: str, version: str) -> RoundTrip: ...

    def register(self, name: str, size: int) -> RoundTrip:
        """Builds a request to register a shared memory file, with its name as the region's name."""

    def unregister(self, name: str) -> RoundTrip: ...

    def infer(self, inference: Inference, *, binary: bool) -> RoundTrip:
        """Builds an inference request, whose reply is read as Outputs."""

    def stream(self, inference: Inference, *, binary: bool) -> RoundTrip:
        """Builds a streaming request, each of whose replies is read as Outputs."""


class Transport(Protocol):
    """Sends a codec's requests and blocks until the replies come."""

    def send(self, request: Any, timeout: float | None) -> Any: ...

    def stream(self, request: Any, timeout: float | None) -> Generator[Any, None, None]: ...

    def close(self) -> None: ...


class AsyncTransport(Protocol):
    """`Transport` for asyncio."""

    async def send(self, request: Any, timeout: float | None) -> Any: ...

    def stream(self, request: Any, timeout: float | None) -> AsyncGenerator[Any, None]: ...

    async def close(self) -> None: ...


class Endpoint:
    """A server's URL, with the credentials for it. Raises ValueError if they do not fit together."""

    def __init__(
        self,
        url: str,
        api_key: str | None,
        ca_file: FilePath | None,
        cert_file: FilePath | None,
        key_file: FilePath | None,
    ) -> None:
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname or parts.username or parts.query:
            raise ValueError("expected a URL such as grpc://localhost:9000, or one with grpcs://, http:// or https://")
        self.url, self.api_key = url, api_key
        self.ca_file, self.cert_file, self.key_file = ca_file, cert_file, key_file
        self.is_grpc = parts.scheme.startswith("grpc")
        self.uses_tls = parts.scheme.endswith("s")
        self.host = parts.hostname
        self.port = parts.port or _DEFAULT_PORTS[parts.scheme]
        self.authority = f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
        self.path = parts.path.rstrip("/")
        if self.is_grpc and self.path:
            raise ValueError("a gRPC URL has no path")
        if (ca_file or cert_file or key_file) and not self.uses_tls:
            raise ValueError(f"certificates need {parts.scheme}s://")
        if api_key is not None and not (api_key.isascii() and api_key.isprintable()):
            raise ValueError("the API key has a line break, or a character that is not ASCII")


def new_outputs(arrays: Any, model_version: str, request_id: str, parameters: dict[str, Parameter]) -> Outputs:
    outputs = Outputs(arrays)
    outputs.model_version, outputs.id, outputs.parameters = model_version, request_id, parameters
    return outputs


_BY_STATUS: dict[int | str, type[Error]] = {
    **dict.fromkeys(
        [400, 412, 413, 422, "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION"], InvalidRequest
    ),
    **dict.fromkeys([401, 403, "UNAUTHENTICATED", "PERMISSION_DENIED"], Forbidden),
    **dict.fromkeys([404, 405, 501, "NOT_FOUND", "UNIMPLEMENTED"], NotFound),
    **dict.fromkeys([204, "ABORTED"], NoContent),
    **dict.fromkeys([429, 502, 503, "UNAVAILABLE", "CANCELLED"], Unavailable),
    **dict.fromkeys([408, 504, "DEADLINE_EXCEEDED"], Timeout),
}


def error_for(status: int | str, message: str, code: str | None) -> Error:
    error = _BY_STATUS.get(status, ServerFailure)(message, status, code)
    # Over REST a model that is still loading is a 404, and over gRPC it is UNAVAILABLE.
    return Unavailable(message, status, code) if status == 404 and code_of(error) == "not_loaded" else error
