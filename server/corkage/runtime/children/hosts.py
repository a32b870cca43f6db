"""Typed calls to a host, which is the one object that a child process of the server's own offers.

Its methods are coroutines, so a proxy can have its type, and mypy checks each call against the real method.
"""

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar, cast

from corkage.errors import CorkageError, LoadError
from corkage.runtime.children.channel import Message
from corkage.runtime.children.child import Child, ChildFailed
from corkage.runtime.children.child_side import answer_parent
from corkage.runtime.threads import offload_if_large
from corkage.tensors.tensor import Tensor

AnyHost = TypeVar("AnyHost")


class Proxy:
    """Turns `proxy.method(x)` into `call("method", x)`."""

    def __init__(self, call: Callable[..., Awaitable[Any]]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._call, method)


class HostProcess(Child, Generic[AnyHost]):
    """Runs a module that ends in `run_host`."""

    def host(self, timeout: float | None = None, size: int = 0) -> AnyHost:
        """A call raises the host's own LoadError, or ChildFailed. `size` is about the bytes of its arguments.

        Arguments go by position. The keyword `tensors` is for tensors that should travel without being pickled.
        """

        async def call(method: str, *arguments: object, tensors: Sequence[Tensor] = ()) -> Any:
            content = await offload_if_large(size, pickle.dumps, (method, arguments))
            outcome = pickle.loads((await self.call(Message(content, tensors), timeout)).content)
            if isinstance(outcome, CorkageError):
                raise outcome
            return outcome

        return cast(AnyHost, Proxy(call))


def run_host(host: object, describe: Callable[[Exception], str] = str) -> None:
    """The child's side. `describe` words an exception that is no LoadError."""
    loop = asyncio.new_event_loop()

    def answer(request: Message) -> Message:
        method, arguments = pickle.loads(request.content)
        keywords = {"tensors": request.tensors} if request.tensors else {}
        try:
            return Message(pickle.dumps(loop.run_until_complete(getattr(host, method)(*arguments, **keywords))))
        except Exception as error:
            told = error if isinstance(error, LoadError) else ChildFailed(f"failed: {describe(error)}")
            return Message(pickle.dumps(told))

    answer_parent(answer)
