"""Every call, written once as a plan: a generator that yields what to send or how long to pause, and does no I/O."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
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
from corkage_client._results import ModelMetadata, ModelStatus, Outputs, Parameter, ScoredClass, TensorMetadata
from corkage_client._segment_pool import SegmentPool
from corkage_client.tables.answers import joined
from corkage_client.tables.batches import TableInputs, TableQuestion
from corkage_client.tables.cells import input_arrays
from corkage_client.tables.classes import class_names_in, rank, ranking_of
from corkage_client.tables.frames import Records, Table, as_table
from corkage_client.tables.matching import check_width, match_columns
from corkage_client.transports import (
    ClientCodec,
    Endpoint,
    FilePath,
    Inference,
    ModelCall,
    Plan,
    Result,
    RoundTrip,
    ServerCall,
)
from corkage_client.values import as_tensor, is_untyped
from corkage_client.wire.parameters import CLASS_NAMES

Version = int | str | None

STREAM_TIMEOUT_SECONDS = 600
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 2.0
# This lists no extensions, and takes binary data all the same.
_BINARY_WITHOUT_SAYING = ("OpenVINO Model Server",)


class BaseClient:
    _transport: Any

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

        `api_key` is sent as a bearer token. `ca_file` holds the authority that signed the server's certificate, and
        `cert_file` and `key_file` hold the client's own, for mutual TLS.

        With `shared_memory`, `infer` passes tensors through /dev/shm to a server on the same machine.
        """
        self._endpoint = endpoint = Endpoint(url, api_key, ca_file, cert_file, key_file)
        self._timeout, self._retries = timeout, retries
        self._metadata: dict[tuple[str, str], ModelMetadata] = {}
        # Each protocol is imported only when it is used.
        if endpoint.is_grpc:
            from corkage_client._grpc.codec import GrpcCodec

            self._codec: ClientCodec = GrpcCodec()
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
        """Runs a model on a mapping of names to values, on a table, or on a bare value if it has one input.

        It gives `Outputs`. `version` is a number or a label, and `outputs` names the outputs that are wanted. With
        `top_k`, each output comes as its best classes, in Triton's form `b"score:index:label"`.
        """
        deadline, key = self._deadline(timeout), (model, str(version or ""))

        def attempt() -> Plan[Outputs]:
            inference = yield from self._prepare(key, inputs, outputs, parameters, top_k, request_id, deadline)
            if self._segments:
                named = inference.outputs or list((yield from self._known_metadata(key, deadline)).outputs)
                return (yield from self._segments.infer(inference._replace(outputs=named), deadline))
            exchange = self._codec.infer(inference, binary=bool(self._takes_binary))
            result: Outputs = yield from self._send(exchange, deadline, is_repeatable=False)
            return result

        return self._following_reloads(key, deadline, attempt)

    def _infer_table(
        self,
        model: str,
        table: Any,
        *,
        columns: Sequence[Any] | None = None,
        top_k: int | None = None,
        softmax: bool = False,
        outputs: Sequence[str] = (),
        batch_size: int | None = None,
        version: Version = None,
        parameters: Mapping[str, Parameter] | None = None,
        timeout: float | None = None,
    ) -> Plan[Any]:
        """Runs a model on a pandas, Polars or Arrow table, or on a list of records. The answer is of the same kind.

        `columns` chooses the columns to send, and their order. With `top_k`, the answer holds the best classes.
        `timeout` is for each request, and a request has `batch_size` rows if that is given.
        """
        key, ranking = (model, str(version or "")), ranking_of(top_k, softmax, None)
        if not (view := Records(table) if isinstance(table, list) else as_table(table)):
            raise InvalidRequest(f"Expected: a DataFrame, an Arrow table or a list of dicts; Actual: {type(table)}")
        if batch_size is not None and not (isinstance(batch_size, Integral) and batch_size >= 1):
            raise InvalidRequest(f"Invalid batch_size - Expected: a whole number, 1 or more; Actual: {batch_size!r}")

        def attempt() -> Plan[Any]:
            ports = (yield from self._known_metadata(key, self._deadline(timeout))).inputs
            matches = match_columns(view, ports, [columns] if isinstance(columns, str) else columns)
            check_width(view.names, matches, ports, "columns=")
            inputs, parts = TableInputs(view, matches, input_arrays(view, matches, ports)), []
            question = TableQuestion(model, version, ports, outputs, ranking, parameters, timeout)
            step = question.fixed_rows or batch_size or view.rows or 1
            # Even a table with no rows is sent, for the answer's columns.
            for start in range(0, view.rows or 1, step):
                parts.append((yield from question.ask(self._infer, inputs, range(start, min(start + step, view.rows)))))
            return view.with_columns(joined(parts))

        if isinstance(table, list) and not table:
            return []
        return (yield from self._following_reloads(key, None, attempt))

    def _classify(
        self,
        model: str,
        inputs: Any,
        *,
        top_k: int = 5,
        softmax: bool = False,
        output: str | None = None,
        version: Version = None,
        parameters: Mapping[str, Parameter] | None = None,
        timeout: float | None = None,
    ) -> Plan[list[list[ScoredClass]]]:
        """Gives a list of `ScoredClass`, the best first, for each row of the inputs. Those are as for `infer`.

        `softmax` turns raw scores into probabilities. `output` is needed only if several outputs could hold scores.
        """
        if not (ranking := ranking_of(top_k, softmax, output)):
            raise InvalidRequest("Invalid top_k - Expected: a whole number, 1 or more; Actual: None")
        asked = {**(parameters or {}), CLASS_NAMES: True}
        answer = yield from self._infer(model, inputs, version=version, parameters=asked, timeout=timeout)
        ranked = rank(answer, class_names_in(answer.parameters), ranking)
        return [list(map(ScoredClass, *row)) for row in zip(*(each.tolist() for each in ranked), strict=True)]

    def _following_reloads(
        self, key: tuple[str, str], deadline: float | None, attempt: Callable[[], Plan[Result]]
    ) -> Plan[Result]:
        """Tries once more if the model has been replaced by one with other inputs or outputs."""
        remembered = self._metadata.get(key)
        try:
            return (yield from attempt())
        except InvalidRequest:
            now = remembered and (yield from self._fetch_metadata(key, deadline or self._deadline()))
            if not now or not remembered or (now.inputs, now.outputs) == (remembered.inputs, remembered.outputs):
                raise
        return (yield from attempt())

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
            metadata = yield from self._known_metadata(key, deadline)
            ports = metadata.inputs
            if top_k and not outputs:
                # A classifier may also give its best class as text, which cannot be ranked.
                every = metadata.outputs
                outputs = [name for name, port in every.items() if port.datatype != "BYTES"] or list(every)
        if not is_named and (table := as_table(inputs)) and not _is_bare_matrix(table, ports):
            inputs = input_arrays(table, match_columns(table, ports), ports)
        elif not is_named:
            if len(ports) != 1:
                names = ", ".join(ports) or "no declared names"
                raise InvalidRequest(f"Pass a mapping of names to values: the inputs of {key[0]!r} have {names}")
            inputs = dict.fromkeys(ports, inputs)
        tensors = [as_tensor(name, value, ports.get(name)) for name, value in inputs.items()]
        return Inference(*key, tensors, outputs, top_k, _plain(parameters) if parameters else {}, request_id)

    def _start_stream(
        self, model: str, inputs: Any, version: Version, outputs: Sequence[str], parameters: Any, timeout: float | None
    ) -> Plan[RoundTrip]:
        key = model, str(version or "")
        inference = yield from self._prepare(key, inputs, outputs, parameters, None, "", self._deadline(timeout))
        return self._codec.stream(inference, binary=bool(self._takes_binary))

    def _is_live(self) -> Plan[bool]:
        """Whether the server is running. It is False also if the server cannot be reached."""
        return (yield from self._probe(self._codec.build_request("live"), self._deadline()))

    def _is_ready(self, model: str | None = None, *, version: Version = None) -> Plan[bool]:
        """Whether the server, or a model, is ready. It is False also if the server cannot be reached."""
        return (yield from self._probe(self._readiness(model, version), self._deadline()))

    def _wait_until_ready(
        self, model: str | None = None, *, version: Version = None, timeout: float | None = None
    ) -> Plan[None]:
        """Waits for the server, or for a model. Raises Timeout, with the server's reason why a model is not loaded."""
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
        """A dict with the server's `name`, `version` and `extensions`."""
        return self._ask("server")

    def _model_metadata(self, model: str, *, version: Version = None) -> Plan[ModelMetadata]:
        """The model's versions, inputs and outputs, as a `ModelMetadata`."""
        return self._fetch_metadata((model, str(version or "")), self._deadline())

    def _model_config(self, model: str, *, version: Version = None) -> Plan[dict[str, Any]]:
        """The model in the form of Triton's ModelConfig."""
        return self._ask_model("config", model, version)

    def _status(self) -> Plan[list[ModelStatus]]:
        """A `ModelStatus` for every version of every model, with the reason for each failure."""
        rows = yield from self._ask("index")
        fields = ([row.get(key) or "" for key in ("name", "version", "state", "reason")] for row in rows)
        # MLServer writes `State.READY` over gRPC.
        return [ModelStatus(name, version, state.removeprefix("State."), why) for name, version, state, why in fields]

    def _statistics(self, model: str, *, version: Version = None) -> Plan[list[dict[str, Any]]]:
        """A dict of counts and times for each version, in the form of Triton's statistics."""
        return list((yield from self._ask_model("stats", model, version))["model_stats"])

    def _devices(self) -> Plan[dict[str, Any]]:
        """The server's devices. Only Corkage has this call."""
        return self._ask("devices")

    def _runtime(self, model: str, *, version: Version = None) -> Plan[dict[str, Any]]:
        """The backend, devices and properties in effect. Only Corkage has this call."""
        return self._ask_model("runtime", model, version)

    def _load(self, model: str, *, timeout: float | None = None) -> Plan[None]:
        """Loads a model, or applies its changes. The server needs `--allow_model_control`."""
        yield from self._ask_model("load", model, None, timeout)

    def _unload(self, model: str, *, timeout: float | None = None) -> Plan[None]:
        """Unloads a model until it is loaded again. The server needs `--allow_model_control`."""
        yield from self._ask_model("unload", model, None, timeout)

    def _ask(self, question: ServerCall) -> Plan[Any]:
        return self._send(self._codec.build_request(question), self._deadline())

    def _ask_model(self, question: ModelCall, model: str, version: Version, timeout: float | None = None) -> Plan[Any]:
        return self._send(self._codec.ask_model(question, model, str(version or "")), self._deadline(timeout))

    def _readiness(self, model: str | None, version: Version) -> RoundTrip:
        return (
            self._codec.ask_model("ready", model, str(version or "")) if model else self._codec.build_request("ready")
        )

    def _probe(self, exchange: RoundTrip, deadline: float | None) -> Plan[bool]:
        try:
            return bool((yield from self._send(exchange, deadline, retries=0)))
        except (Unavailable, NotFound, Timeout):
            return False

    def _known_metadata(self, key: tuple[str, str], deadline: float | None) -> Plan[ModelMetadata]:
        return self._metadata.get(key) or (yield from self._fetch_metadata(key, deadline))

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
        self, exchange: RoundTrip, deadline: float | None, *, is_repeatable: bool = True, retries: int | None = None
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


def _is_bare_matrix(table: Table, ports: Mapping[str, TensorMetadata]) -> bool:
    """For one input of which nothing is known, a frame is an array like any other."""
    return [(port.datatype, port.shape) for port in ports.values()] == [("INVALID", ())] and not isinstance(
        table, Records
    )


def read_reply(exchange: RoundTrip, reply: Any) -> Any:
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
