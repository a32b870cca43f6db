"""Runs a handler in the calling process, for its unit tests."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from corkage.config.model_settings import ModelSettings
from corkage.errors import InvalidRequest
from corkage.servables.descriptions import tensor_metadata
from corkage.servables.inputs import InputPreparer, in_name_order
from corkage.servables.python.handler import Handler, find_handler_class, tensor_from_value
from corkage.servables.python.importing import ON_HANDLERS_PATH
from corkage.servables.python.instance import handler_kwargs
from corkage.servables.python.ports import checked_outputs, declared_ports
from corkage.tensors.tensor import Tensor
from corkage_client import Error
from corkage_client.values import array_from_raw
from corkage_client.wire.datatypes import Array

_MOST_BYTES = 2**40
# This has the file of each handler that has not been closed.
_OPEN: dict["LocalHandler", Path] = {}


class LocalHandler:
    """Calls a handler as the server does, with the same conversions and checks. Its exceptions reach the caller."""

    def __init__(
        self, path: str | os.PathLike[str], *, models: object = None, params: Mapping[str, Any] | None = None
    ) -> None:
        """`models` is passed to `execute` as it is, so it may be a mock or a client. `params` are a pipeline node's."""
        file, self._models = Path(os.path.abspath(path)), models
        kwargs = handler_kwargs(file.stem, file, [], []) | ({} if params is None else {"params": dict(params)})
        self._folder, self._imports = file.parent, (list(sys.path), list(sys.path_hooks), set(sys.modules))
        _refuse_clashing_modules(file)
        _OPEN[self] = file
        try:
            self._handler = _outside_any_loop(
                Handler, find_handler_class(str(file), {str(file): file.read_bytes()}), kwargs
            )
        except BaseException:
            self._forget_imports()
            raise
        self._inputs, self._outputs = (declared_ports(self._handler.traits[side], []) for side in ("inputs", "outputs"))

    def infer(self, inputs: Any, *, parameters: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """Takes values by name, or one bare value, and gives each output as an array."""
        result = self._execute(inputs, parameters)
        if isinstance(result, Iterator | AsyncIterator):
            raise InvalidRequest("The handler streams its answer - call stream")
        return self._arrays(result)

    def stream(self, inputs: Any, *, parameters: Mapping[str, Any] | None = None) -> Iterator[dict[str, Array]]:
        """Each answer of a handler that yields."""
        result = self._execute(inputs, parameters)
        if isinstance(result, AsyncIterator):
            result = self._steps(result)
        return map(self._arrays, result if isinstance(result, Iterator) else [result])

    def close(self) -> None:
        """Calls the handler's `finalize`."""
        try:
            self._run(self._handler.finalize)
        finally:
            _outside_any_loop(self._handler.runner.close)
            self._forget_imports()

    def _forget_imports(self) -> None:
        """The next handler may have modules of the same names beside it."""
        _OPEN.pop(self, None)
        path, hooks, modules = self._imports
        folder, is_new = str(self._folder), str(self._folder) not in path
        sys.path[:] = [each for each in sys.path if each in path or each not in (folder, ON_HANDLERS_PATH)]
        sys.path_hooks[:] = [each for each in sys.path_hooks if each in hooks]
        sys.path_importer_cache.pop(folder, None)
        for name in sys.modules.keys() - modules if is_new else ():
            own = self._folder / name.partition(".")[0]
            if str(getattr(sys.modules[name], "__file__", "")).startswith((f"{own}.py", f"{own}/")):
                del sys.modules[name]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _execute(self, inputs: Any, parameters: Mapping[str, Any] | None) -> Any:
        if self._handler.traits["takes_models"] and self._models is None:
            raise TypeError("execute takes models, so give LocalHandler a mock or a client as models=")
        return self._run(self._handler.execute, self._tensors(inputs), dict(parameters or {}), self._models)

    def _run(self, method: Callable[..., Any], *arguments: object) -> Any:
        return _outside_any_loop(lambda: self._handler.settled(method(*arguments)))

    def _tensors(self, inputs: Any) -> list[Tensor]:
        if not isinstance(inputs, Mapping):
            if len(self._inputs) != 1:
                raise InvalidRequest(f"Pass a mapping of names to values: the declared inputs are {self._inputs}")
            inputs = {self._inputs[0].name: inputs}
        ports = {port.name: tensor_metadata(port) for port in self._inputs}
        try:
            tensors = [tensor_from_value(name, value, ports.get(name)) for name, value in inputs.items()]
        except Error as error:
            raise InvalidRequest(str(error)) from None
        if self._handler.traits["inputs"] is None:
            return in_name_order(tensors)
        preparer = InputPreparer(self._inputs, ModelSettings(name="local"), _MOST_BYTES)
        return preparer.accept_now(tensors)

    def _steps(self, generator: AsyncIterator[Any]) -> Iterator[Any]:
        async def step() -> Any:
            return await anext(generator, generator)

        while (result := self._run(step)) is not generator:
            yield result

    def _arrays(self, result: object) -> dict[str, Array]:
        outputs = in_name_order(checked_outputs(self._handler.outputs_of(result), self._outputs))
        # A copy, since a client's answer does not change when the handler uses its buffer again.
        return {each.name: array_from_raw(each.datatype, each.shape, bytes(each.row_major_bytes())) for each in outputs}


def _refuse_clashing_modules(file: Path) -> None:
    """In one process, the second handler would get the first one's module of that name."""
    for other in _OPEN.values():
        for path in file.parent.iterdir() if other.parent != file.parent else ():
            origin = getattr(sys.modules.get(path.stem), "__file__", None) or ""
            if path != file and origin.startswith((f"{other.parent / path.stem}.py", f"{other.parent / path.stem}/")):
                raise RuntimeError(f"{other} has a module {path.stem!r} too; close its LocalHandler first")


def _outside_any_loop(work: Callable[..., Any], *arguments: object) -> Any:
    """A notebook and an async test have a loop running, and the handler has one of its own."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work, *arguments).result()
    return work(*arguments)
