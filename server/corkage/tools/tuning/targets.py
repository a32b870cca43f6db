"""The two ways in which a trial reaches a model: in this process, or over gRPC in a server of its own."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import cycle
from typing import Any

import grpc

from corkage.config.flags import flag_for
from corkage.errors import CorkageError
from corkage.runtime.children.child import ChildFailed
from corkage.runtime.children.hosts import HostProcess
from corkage.servables.interface import Models, Servable
from corkage.tensors.decoding import tensor_from_raw
from corkage.tensors.tensor import name_of
from corkage.tools.tuning.candidates import Flags
from corkage.tools.tuning.samples import KnownAnswer, Tensors, answer
from corkage.tools.tuning.server_host import ServerHost
from corkage.tools.tuning.subject import Candidate, TunedModel
from corkage_client.wire import inference

# A connection reaches one worker, so it takes many to keep all of them busy.
_CONNECTIONS = 16
_CHANNEL_OPTIONS = {
    "grpc.use_local_subchannel_pool": 1,
    "grpc.max_receive_message_length": -1,
    "grpc.enable_http_proxy": 0,
}


class InProcess:
    def __init__(self, servable: Servable, models: Models) -> None:
        self._servable, self._models = servable, models

    async def answer(self, sample: KnownAnswer) -> Tensors:
        return await answer(self._servable, sample.sent, self._models)

    def caller(self, samples: Sequence[KnownAnswer]) -> Callable[[], Awaitable[object]]:
        in_turn = cycle(samples)
        return lambda: self.answer(next(in_turn))


class OverGrpc:
    """It sends ready-made bytes, since the SDK would take more time than a small model's server does."""

    def __init__(self, name: str, channels: Sequence[grpc.aio.Channel]) -> None:
        self._name = name
        self._calls: Any = cycle([each.unary_unary("/inference.GRPCInferenceService/ModelInfer") for each in channels])

    async def answer(self, sample: KnownAnswer) -> Tensors:
        reply = inference.ModelInferResponse.FromString(await self._send(self._body(sample)))
        pairs = zip(reply.outputs, reply.raw_output_contents, strict=True)
        return sorted((tensor_from_raw(o.name, o.datatype, tuple(o.shape), raw) for o, raw in pairs), key=name_of)

    def caller(self, samples: Sequence[KnownAnswer]) -> Callable[[], Awaitable[object]]:
        in_turn = cycle([*map(self._body, samples)])
        return lambda: self._send(next(in_turn))

    def _body(self, sample: KnownAnswer) -> bytes:
        request = inference.ModelInferRequest(model_name=self._name)
        for tensor in sample.sent:
            request.inputs.add(name=tensor.name, datatype=tensor.datatype, shape=tensor.shape)
            request.raw_input_contents.append(bytes(tensor.row_major_bytes()))
        return request.SerializeToString()

    async def _send(self, body: bytes) -> bytes:
        try:
            return bytes(await next(self._calls)(body))
        except grpc.aio.AioRpcError as error:
            raise CorkageError(str(error.details())) from None


@asynccontextmanager
async def served(subject: TunedModel, candidate: Candidate, flags: Flags) -> AsyncIterator[OverGrpc]:
    """Starts a server on the loopback address. Raises CorkageError if it cannot."""
    given = subject.server.model_dump(exclude_unset=True) | flags
    given |= {} if subject.server.config_path else subject.entry_for(candidate)
    keywords = {flag_for(key).removeprefix("--"): value for key, value in given.items()}
    async with HostProcess[ServerHost]("corkage.tools.tuning.server_host") as child, AsyncExitStack() as stack:
        try:
            address = await child.host().start(keywords, subject.settings.name)
            channels = [grpc.aio.insecure_channel(address, [*_CHANNEL_OPTIONS.items()]) for _ in range(_CONNECTIONS)]
            yield OverGrpc(subject.settings.name, [await stack.enter_async_context(each) for each in channels])
        except ChildFailed as failure:
            raise CorkageError(f"the server {failure}") from None
        finally:
            # A server that is only killed would leave its temporary files behind.
            with suppress(ChildFailed):
                await child.host(30).stop()
