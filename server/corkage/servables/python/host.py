"""The program of a handler's process."""

import inspect
import os
import traceback
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import count
from operator import index
from typing import Any

from corkage.errors import InvalidRequest
from corkage.runtime.channel import Message
from corkage.runtime.child_side import answer_parent
from corkage.runtime.process import keep_freed_memory
from corkage.servables.python import protocol
from corkage.servables.python.file_journal import FileJournal
from corkage.servables.python.importing import import_handler
from corkage.tensors.tensor import Tensor


class ContractError(Exception):
    """The handler breaks its contract. No traceback is sent, since it would show only the server's own code."""


class Host:
    """Holds the user's handler inside its process, and runs the server's commands on it."""

    def __init__(self) -> None:
        self._handler: Any = None
        self._takes_parameters = False
        self._generators: dict[int, Iterator[Any]] = {}
        self._generator_ids = count()
        self._commands: dict[str, Any] = {
            protocol.START: self._start,
            protocol.EXECUTE: self._execute,
            protocol.NEXT: self._next,
            protocol.ABANDON: self._abandon,
            protocol.FINALIZE: self._finalize,
        }

    def answer(self, message: Message) -> Message:
        command, *arguments = message.content
        try:
            reply: Message = self._commands[command](message.tensors, *arguments)
            return reply
        except (InvalidRequest, ContractError) as error:
            return Message((protocol.FAILED, isinstance(error, InvalidRequest), str(error), ""))
        except Exception as error:
            text = f"{type(error).__name__}: {error}".removesuffix(": ")
            return Message((protocol.FAILED, False, text, traceback.format_exc()))

    def _start(
        self, _: object, path: str, sources: dict[str, bytes], kwargs: dict[str, Any], journal: str | None
    ) -> Message:
        # By the time a process is replaced, a cleaner of old temporary files may have removed the journal.
        is_watched = journal and os.path.exists(journal)
        with FileJournal(str(journal), os.path.dirname(path)).starting() if is_watched else nullcontext():
            handler_class = _handler_class(path, sources)
            self._handler = handler = handler_class()
            if hasattr(handler, "initialize"):
                handler.initialize(kwargs)
        self._takes_parameters = "parameters" in list(inspect.signature(handler.execute).parameters)[1:]
        traits = {
            "inputs": _declared(handler, "declared_inputs"),
            "outputs": _declared(handler, "declared_outputs"),
            "takes_parameters": self._takes_parameters,
            "yields": inspect.isgeneratorfunction(handler.execute),
        }
        return Message((protocol.STARTED, traits))

    def _execute(self, inputs: list[Tensor], parameters: dict[str, Any]) -> Message:
        execute = self._handler.execute
        result = execute(inputs, parameters=parameters) if self._takes_parameters else execute(inputs)
        if not isinstance(result, Iterator):
            return _outputs(result)
        self._generators[generator_id := next(self._generator_ids)] = result
        return Message((protocol.GENERATOR, generator_id))

    def _next(self, _: object, generator_id: int) -> Message:
        try:
            return _outputs(next(self._generators[generator_id]))
        except StopIteration:
            del self._generators[generator_id]
            return Message((protocol.FINISHED,))

    def _abandon(self, _: object, generator_id: int) -> Message:
        if close := getattr(self._generators.pop(generator_id, None), "close", None):
            close()
        return Message((protocol.FINISHED,))

    def _finalize(self, _: object) -> Message:
        if hasattr(self._handler, "finalize"):
            self._handler.finalize()
        return Message((protocol.FINISHED,))


def _handler_class(path: str, sources: dict[str, bytes]) -> Any:
    needs = "it needs a class OvmsPythonModel with a method execute(self, inputs)"
    try:
        handler_class = getattr(import_handler(path, sources), "OvmsPythonModel", None)
    except ImportError:
        if b"class TritonPythonModel" not in sources.get(path, b""):
            raise
        raise ContractError(f"it is written for Triton's Python backend; here {needs}") from None
    if not callable(getattr(handler_class, "execute", None)):
        raise ContractError(needs)
    return handler_class


def _outputs(result: object) -> Message:
    if not isinstance(result, list) or not all(isinstance(item, Tensor) for item in result):
        kind = (
            f"a list of {', '.join(sorted({type(item).__name__ for item in result}))}"
            if isinstance(result, list)
            else type(result).__name__
        )
        raise ContractError(f"execute must return or yield a list of Tensor, not {kind}")
    outputs: dict[str, Tensor] = {}
    for tensor in result:
        if tensor.name in outputs:
            raise ContractError(f"execute gave two outputs called {tensor.name!r}")
        try:
            # The round trip through UTF-8 refuses lone surrogates and turns a subclass of str into a plain str.
            name, datatype = (text.encode().decode() for text in (tensor.name, tensor.datatype))
            outputs[name] = Tensor.wrap(name, datatype, tensor.array, tensor.shape).conformed()
        except ValueError as error:
            raise ContractError(f"the output {tensor.name!r} is mislabelled: {error}") from None
    return Message((protocol.OUTPUTS,), list(outputs.values()))


def _declared(handler: object, attribute: str) -> list[tuple[str, str, list[int]]] | None:
    declared = getattr(handler, attribute, None)
    try:
        if declared is None:
            return None
        return [
            (str(name), str.__str__(datatype), list(map(index, shape))) for name, (datatype, shape) in declared.items()
        ]
    except (TypeError, ValueError, AttributeError):
        raise ContractError(f'{attribute} must look like {{"x": ("FP32", [-1, 4])}}, not {declared!r}') from None


if __name__ == "__main__":
    keep_freed_memory()
    answer_parent(Host().answer)
