"""The asyncio client, which does the I/O for the calls in `_calls`."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self

from corkage_client._calls import STREAM_TIMEOUT_SECONDS, BaseClient, Version, read_reply
from corkage_client._errors import Error
from corkage_client._results import Outputs, Parameter
from corkage_client.transports import AsyncTransport, Plan, Result

Arguments = ParamSpec("Arguments")


def _awaitable(
    plan: Callable[Concatenate[BaseClient, Arguments], Plan[Result]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Result]]:
    @wraps(plan)
    async def call(self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return await self._run(plan(self, *args, **kwargs))

    return call


class AsyncClient(BaseClient):
    """`Client` for asyncio, with the same arguments and calls. Use it on one event loop.

    Each call is awaited, and `map` and `stream` are read with `async for`.
    """

    infer = _awaitable(BaseClient._infer)
    infer_table = _awaitable(BaseClient._infer_table)
    classify = _awaitable(BaseClient._classify)
    is_live = _awaitable(BaseClient._is_live)
    is_ready = _awaitable(BaseClient._is_ready)
    wait_until_ready = _awaitable(BaseClient._wait_until_ready)
    server_metadata = _awaitable(BaseClient._server_metadata)
    model_metadata = _awaitable(BaseClient._model_metadata)
    model_config = _awaitable(BaseClient._model_config)
    status = _awaitable(BaseClient._status)
    statistics = _awaitable(BaseClient._statistics)
    devices = _awaitable(BaseClient._devices)
    runtime = _awaitable(BaseClient._runtime)
    load = _awaitable(BaseClient._load)
    unload = _awaitable(BaseClient._unload)

    async def stream(
        self,
        model: str,
        inputs: Any,
        *,
        version: Version = None,
        outputs: Sequence[str] = (),
        parameters: Mapping[str, Parameter] | None = None,
        timeout: float | None = STREAM_TIMEOUT_SECONDS,
    ) -> AsyncGenerator[Outputs, None]:
        """See `Client.stream`."""
        exchange = await self._run(self._start_stream(model, inputs, version, outputs, parameters, timeout))
        async with aclosing(self._transport.stream(exchange.request, timeout)) as replies:
            async for reply in replies:
                if result := read_reply(exchange, reply):
                    yield result

    async def map(
        self, model: str, many: Iterable[Any], *, concurrency: int = 8, **options: Any
    ) -> AsyncGenerator[Outputs, None]:
        """See `Client.map`."""
        if concurrency < 1:
            raise ValueError("concurrency must be at least 1")
        running: deque[asyncio.Task[Outputs]] = deque()
        try:
            for inputs in many:
                running.append(asyncio.create_task(self.infer(model, inputs, **options)))
                if len(running) == concurrency:
                    yield await running.popleft()
            while running:
                yield await running.popleft()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def close(self) -> None:
        await self._run(self._release())
        await self._transport.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _connect(self) -> None:
        if self._endpoint.is_grpc:
            from corkage_client._grpc.transports import AsyncGrpcTransport

            self._transport: AsyncTransport = AsyncGrpcTransport(self._endpoint)
        else:
            from corkage_client._rest.transports import AsyncRestTransport

            self._transport = AsyncRestTransport(self._endpoint)

    async def _run(self, plan: Plan[Result]) -> Result:
        try:
            step = next(plan)
            while True:
                try:
                    reply = await (self._transport.send(*step) if isinstance(step, tuple) else asyncio.sleep(step))
                except Error as error:
                    step = plan.throw(error)
                else:
                    step = plan.send(reply)
        except StopIteration as end:
            result: Result = end.value
            return result
