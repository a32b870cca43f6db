"""The blocking client, which does the I/O for the calls in `_calls`."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self

from corkage_client._calls import STREAM_TIMEOUT_SECONDS, BaseClient, Version, read_reply
from corkage_client._errors import Error
from corkage_client._results import Outputs, Parameter
from corkage_client.transports import Plan, Result, Transport

Arguments = ParamSpec("Arguments")


def _blocking(
    plan: Callable[Concatenate[BaseClient, Arguments], Plan[Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    @wraps(plan)
    def call(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return self._run(plan(self, *args, **kwargs))

    return call


class Client(BaseClient):
    """Talks to one server. Threads may share it."""

    infer = _blocking(BaseClient._infer)
    infer_table = _blocking(BaseClient._infer_table)
    classify = _blocking(BaseClient._classify)
    is_live = _blocking(BaseClient._is_live)
    is_ready = _blocking(BaseClient._is_ready)
    wait_until_ready = _blocking(BaseClient._wait_until_ready)
    server_metadata = _blocking(BaseClient._server_metadata)
    model_metadata = _blocking(BaseClient._model_metadata)
    model_config = _blocking(BaseClient._model_config)
    status = _blocking(BaseClient._status)
    statistics = _blocking(BaseClient._statistics)
    devices = _blocking(BaseClient._devices)
    runtime = _blocking(BaseClient._runtime)
    load = _blocking(BaseClient._load)
    unload = _blocking(BaseClient._unload)

    def stream(
        self,
        model: str,
        inputs: Any,
        *,
        version: Version = None,
        outputs: Sequence[str] = (),
        parameters: Mapping[str, Parameter] | None = None,
        timeout: float | None = STREAM_TIMEOUT_SECONDS,
    ) -> Generator[Outputs, None, None]:
        """Yields each answer of a model that streams.

        Closing the generator stops the model. `timeout` covers the whole stream.
        """
        exchange = self._run(self._start_stream(model, inputs, version, outputs, parameters, timeout))
        with closing(self._transport.stream(exchange.request, timeout)) as replies:
            for reply in replies:
                if result := read_reply(exchange, reply):
                    yield result

    def map(
        self, model: str, many: Iterable[Any], *, concurrency: int = 8, **options: Any
    ) -> Generator[Outputs, None, None]:
        """Calls `infer` on each item, up to `concurrency` at once, and yields the results in order.

        A failure is raised when its result is due, and ends the iteration.
        """
        running: deque[Future[Outputs]] = deque()
        with ThreadPoolExecutor(concurrency) as pool:
            for inputs in many:
                running.append(pool.submit(self.infer, model, inputs, **options))
                if len(running) == concurrency:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()

    def close(self) -> None:
        """Closes the connections and frees any shared memory. Leaving a `with` block does the same."""
        self._run(self._release())
        self._transport.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _connect(self) -> None:
        if self._endpoint.is_grpc:
            from corkage_client._grpc.transports import GrpcTransport

            self._transport: Transport = GrpcTransport(self._endpoint)
        else:
            from corkage_client._rest.transports import RestTransport

            self._transport = RestTransport(self._endpoint)

    def _run(self, plan: Plan[Result]) -> Result:
        try:
            step = next(plan)
            while True:
                if not isinstance(step, tuple):
                    time.sleep(step)
                    step = next(plan)
                    continue
                try:
                    reply = self._transport.send(*step)
                except Error as error:
                    step = plan.throw(error)
                else:
                    step = plan.send(reply)
        except StopIteration as end:
            result: Result = end.value
            return result
