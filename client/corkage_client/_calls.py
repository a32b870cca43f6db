"""Every call, written once as a plan: a generator that yields what to send or how long to pause, and does no I/O."""

import random
import time
from collections.abc import Mapping, Sequence
from typing import Any

from corkage_client._errors import (
    ConnectionFailed,
    Error,
    InvalidRequest,
    NotFound,
    ServerFailure,
    Timeout,
    Unavailable,
    code_of,
)
from corkage_client._protocol import Codec, Endpoint, Exchange, FilePath, Inference, ModelCall, Plan, ServerCall
from corkage_client._results import ModelMetadata, ModelStatus, Outputs, Parameter
from corkage_client._segment_pool import SegmentPool
from corkage_client._values import as_tensor, is_untyped

Version = int | str | None

STREAM_TIMEOUT_SECONDS = 600
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
# This lists no extensions, and takes binary data all the same.
_BINARY_WITHOUT_SAYING = ("OpenVINO Model Server",)


class BaseClient:
    def __init__(
        self,
        url: str,
        *,
        timeout: float | None = 60,
        retries: int = 3,
        api_key: str | None = None,
        ca_file: FilePath | None = None,
        cert_file: FilePath | None = None,
        key_file: FilePath | None = None,
        shared_memory: bool = False,
    ) -> None:
        """`url` starts with grpc://, grpcs://, http:// or https://. `timeout` is for a whole call, with its retries.

        With `shared_memory`, `infer` passes tensors through /dev/shm to a server on the same machine.
        """
        self._endpoint = endpoint = Endpoint(url, api_key, ca_file, cert_file, key_file)
        self._timeout, self._retries = timeout, retries
        self._metadata: dict[tuple[str, str], ModelMetadata] = {}
        # Each protocol is imported only when it is used.
        if endpoint.is_grpc:
            from corkage_client._grpc.codec import GrpcCodec

            self._codec: Codec = GrpcCodec()
        else:
            from corkage_client._rest.codec import RestCodec

            self._codec = RestCodec(endpoint)
        self._takes_binary = True if endpoint.is_grpc else None
        self._segments = SegmentPool(self._codec, self._send) if shared_memory else None
        self._connect()

    def _connect(self) -> None:
        raise NotImplementedError

    def _infer(
        self,
        model: str,
        inputs: Any,
        *,
        version: Version = None,
        outputs: Sequence[str] = (),
        parameters: Mapping[str, Parameter] | None = None,
        top_k: int | None = None,
        request_id: str = "",
        timeout: float | None = None,
    ) -> Plan[Outputs]:
        """Runs a model on a mapping of names to values, or on a bare value if it has one input.

        `outputs` picks outputs. With `top_k`, each comes as its best classes: `b"score:index:label"`.
        """
        deadline, key = self._deadline(timeout), (model, str(version or ""))
        remembered = self._metadata.get(key)
        while True:
            try:
                inference = yield from self._prepare(key, inputs, outputs, parameters, top_k, request_id, deadline)
                if self._segments:
                    named = inference.outputs or (yield from self._outputs_of(key, deadline))
                    return (yield from self._segments.infer(inference._replace(outputs=named), deadline))
                exchange = self._codec.infer(inference, binary=bool(self._takes_binary))
                result: Outputs = yield from self._send(exchange, deadline, is_repeatable=False)
                return result
            except InvalidRequest:
                # The model may have been replaced by one with other inputs.
                now = remembered and (yield from self._fetch_metadata(key, deadline))
                if not now or not remembered or (now.inputs, now.outputs) == (remembered.inputs, remembered.outputs):
                    raise
                remembered = None

    def _outputs_of(self, key: tuple[str, str], deadline: float | None) -> Plan[list[str]]:
        return list((self._metadata.get(key) or (yield from self._fetch_metadata(key, deadline))).outputs)

    def _release(self) -> Plan[None]:
        if self._segments:
            yield from self._segments.release_all()

    def _prepare(
        self,
        key: tuple[str, str],
        inputs: Any,
        outputs: Sequence[str],
        parameters: Mapping[str, Parameter] | None,
        top_k: int | None,
        request_id: str,
        deadline: float | None,
    ) -> Plan[Inference]:
        if self._takes_binary is None:
            yield from self._learn_extensions(deadline)
        outputs, is_named = [outputs] if isinstance(outputs, str) else outputs, isinstance(inputs, (dict, Mapping))
        ports = {}
        if not is_named or any(map(is_untyped, inputs.values())) or (top_k and not outputs):
            metadata = self._metadata.get(key) or (yield from self._fetch_metadata(key, deadline))
            ports, outputs = metadata.inputs, outputs or (list(metadata.outputs) if top_k else ())
        if not is_named:
            if len(ports) != 1:
                names = ", ".join(ports) or "no declared names"
                raise InvalidRequest(f"Pass a mapping of names to values: the inputs of {key[0]!r} have {names}")
            inputs = dict.fromkeys(ports, inputs)
        tensors = [as_tensor(name, value, ports.get(name)) for name, value in inputs.items()]
        return Inference(*key, tensors, outputs, top_k, _plain(parameters) if parameters else {}, request_id)

    def _start_stream(
        self, model: str, inputs: Any, version: Version, outputs: Sequence[str], parameters: Any, timeout: float | None
    ) -> Plan[Exchange]:
        key = model, str(version or "")
        inference = yield from self._prepare(key, inputs, outputs, parameters, None, "", self._deadline(timeout))
        return self._codec.stream(inference, binary=bool(self._takes_binary))

    def _is_live(self) -> Plan[bool]:
        """False also if the server cannot be reached."""
        return (yield from self._probe(self._codec.build_request("live"), self._deadline()))

    def _is_ready(self, model: str | None = None, *, version: Version = None) -> Plan[bool]:
        """Whether the server, or a model, is ready. False also if the server cannot be reached."""
        return (yield from self._probe(self._readiness(model, version), self._deadline()))

    def _wait_until_ready(
        self, model: str | None = None, *, version: Version = None, timeout: float | None = None
    ) -> Plan[None]:
        """Raises Timeout, with the reason why the model is not loaded if the server gives one."""
        deadline = self._deadline(timeout)
        while not (yield from self._probe(self._readiness(model, version), deadline)):
            if deadline is not None and time.monotonic() >= deadline:
                reason = ""
                try:
                    question = (
                        self._codec.ask_model("metadata", model, str(version or ""))
                        if model
                        else self._codec.build_request("server")
                    )
                    yield from self._send(question, self._deadline(1), retries=0)
                except Error as error:
                    reason = f": {error}"
                raise Timeout(f"{repr(model) if model else self._endpoint.url} did not become ready in time{reason}")
            yield _FIRST_PAUSE_SECONDS

    def _server_metadata(self) -> Plan[dict[str, Any]]:
        """`name`, `version` and `extensions`."""
        return self._ask("server")

    def _model_metadata(self, model: str, *, version: Version = None) -> Plan[ModelMetadata]:
        return self._fetch_metadata((model, str(version or "")), self._deadline())

    def _model_config(self, model: str, *, version: Version = None) -> Plan[dict[str, Any]]:
        """The model in the form of Triton's ModelConfig."""
        return self._ask_model("config", model, version)

    def _status(self) -> Plan[list[ModelStatus]]:
        """Every version of every model, with the reason for each failure."""
        rows = yield from self._ask("index")
        fields = ([row.get(key) or "" for key in ("name", "version", "state", "reason")] for row in rows)
        # MLServer writes `State.READY` over gRPC.
        return [ModelStatus(name, version, state.removeprefix("State."), why) for name, version, state, why in fields]

    def _statistics(self, model: str, *, version: Version = None) -> Plan[list[dict[str, Any]]]:
        """Triton's counters, for each version."""
        return list((yield from self._ask_model("stats", model, version))["model_stats"])

    def _devices(self) -> Plan[dict[str, Any]]:
        """The server's devices. Only Corkage has this call."""
        return self._ask("devices")

    def _runtime(self, model: str, *, version: Version = None) -> Plan[dict[str, Any]]:
        """The backend, devices and properties in effect. Only Corkage has this call."""
        return self._ask_model("runtime", model, version)

    def _load(self, model: str, *, timeout: float | None = None) -> Plan[None]:
        yield from self._ask_model("load", model, None, timeout)

    def _unload(self, model: str, *, timeout: float | None = None) -> Plan[None]:
        yield from self._ask_model("unload", model, None, timeout)

    def _ask(self, question: ServerCall) -> Plan[Any]:
        return self._send(self._codec.build_request(question), self._deadline())

    def _ask_model(self, question: ModelCall, model: str, version: Version, timeout: float | None = None) -> Plan[Any]:
        return self._send(self._codec.ask_model(question, model, str(version or "")), self._deadline(timeout))

    def _readiness(self, model: str | None, version: Version) -> Exchange:
        return (
            self._codec.ask_model("ready", model, str(version or "")) if model else self._codec.build_request("ready")
        )

    def _probe(self, exchange: Exchange, deadline: float | None) -> Plan[bool]:
        try:
            return bool((yield from self._send(exchange, deadline, retries=0)))
        except (Unavailable, NotFound, Timeout):
            return False

    def _fetch_metadata(self, key: tuple[str, str], deadline: float | None) -> Plan[ModelMetadata]:
        document = yield from self._send(self._codec.ask_model("metadata", *key), deadline)
        self._metadata[key] = metadata = ModelMetadata._from_document(document)
        return metadata

    def _learn_extensions(self, deadline: float | None) -> Plan[None]:
        try:
            server = yield from self._send(self._codec.build_request("server"), deadline)
        except NotFound:
            # A gateway may route only the models' paths.
            self._takes_binary = True
        else:
            extensions = server.get("extensions") or ()
            self._takes_binary = "binary_tensor_data" in extensions or server.get("name") in _BINARY_WITHOUT_SAYING

    def _send(
        self, exchange: Exchange, deadline: float | None, *, is_repeatable: bool = True, retries: int | None = None
    ) -> Plan[Any]:
        attempt = 0
        while True:
            try:
                timeout = None if deadline is None else max(deadline - time.monotonic(), 1e-3)
                return read_reply(exchange, (yield exchange.request, timeout))
            except Unavailable as error:
                pause = min(_FIRST_PAUSE_SECONDS * 2**attempt, _LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1.5)
                has_time = deadline is None or time.monotonic() + pause < deadline
                attempt += 1
                if attempt > (self._retries if retries is None else retries) or not has_time:
                    raise
                if not is_repeatable and not _never_ran(error):
                    raise
            yield pause

    def _deadline(self, timeout: float | None = None) -> float | None:
        seconds = self._timeout if timeout is None else timeout
        return None if seconds is None else time.monotonic() + seconds


def read_reply(exchange: Exchange, reply: Any) -> Any:
    try:
        return exchange.read(reply)
    except Error:
        raise
    except Exception as error:  # JSON, protobuf and NumPy each have their own ways to say that bytes make no sense.
        raise ServerFailure(f"The answer is not KServe v2: {type(error).__name__}: {error}") from error


def _never_ran(error: Unavailable) -> bool:
    """Python code may have effects, so an inference is sent again only if none of it can have run."""
    return code_of(error) in ("queue_full", "too_many_bytes") or isinstance(error, ConnectionFailed)


def _plain(parameters: Mapping[str, Any]) -> dict[str, Parameter]:
    plain = {key: value.item() if hasattr(value, "item") else value for key, value in parameters.items()}
    for key, value in plain.items():
        if type(value) not in (bool, int, float, str):
            raise InvalidRequest(f"The parameter {key!r} must be a bool, an int, a float or a str")
    return plain
