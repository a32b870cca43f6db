"""The contract with a user's class: what it has to offer, how it is called, and what it may give back."""

import asyncio
import inspect
import platform
from collections.abc import Mapping
from typing import Any

from corkage.runtime.children.channel import tensor_over
from corkage.servables.python.declarations import JSON, ContractError, declared_classes, declared_in, json_tensor
from corkage.servables.python.importing import import_handler
from corkage.tensors.tensor import Tensor
from corkage_client import Error, TensorMetadata
from corkage_client.values import as_tensor

# `execute` gets each of these if it has an argument of that name.
_OPTIONAL_ARGUMENTS = ("parameters", "models")


class Handler:
    """An initialised instance of the user's class. Whatever of it is async runs on the loop of `runner`."""

    def __init__(self, handler_class: type[Any], kwargs: dict[str, Any]) -> None:
        self.runner = asyncio.Runner()
        if _is_async(handler_class.execute):
            # This makes the loop the current one, for a plain `initialize` that asks for it.
            self.runner.get_loop()
        self._instance = instance = handler_class()
        if hasattr(instance, "initialize"):
            self.settled(instance.initialize(kwargs))
        execute = instance.execute
        self.is_async = _is_async(execute)
        # Behind a plain decorator, async code takes one call at a time, and still awaits its models.
        self.awaits = self.is_async or _is_async(inspect.unwrap(execute))
        self._arguments = _optional_arguments(execute)
        outputs = declared_in(instance, "declared_outputs")
        self._output_ports = {
            name: TensorMetadata(name, datatype, tuple(shape or ())) for name, datatype, shape in outputs or ()
        }
        self.traits: dict[str, Any] = {
            "inputs": declared_in(instance, "declared_inputs"),
            "outputs": outputs,
            "classes": declared_classes(instance, outputs),
            # Only the handlers that come with a format have this.
            "library": tuple(getattr(instance, "corkage_library", ())),
            "takes_parameters": "parameters" in self._arguments,
            "takes_models": "models" in self._arguments,
            "yields": inspect.isgeneratorfunction(execute) or inspect.isasyncgenfunction(execute),
            "is_async": self.is_async,
            "python_version": platform.python_version(),
        }

    def settled(self, result: Any) -> Any:
        """Runs a coroutine to its end. A plain method runs outside any loop, and so may start one of its own."""
        return self.runner.run(result) if inspect.iscoroutine(result) else result

    def execute(self, inputs: list[Tensor], parameters: Mapping[str, Any], models: object) -> Any:
        offered = {"parameters": parameters, "models": models}
        return self._instance.execute(inputs, **{name: offered[name] for name in self._arguments})

    def finalize(self) -> Any:
        return self._instance.finalize() if hasattr(self._instance, "finalize") else None

    def outputs_of(self, result: object) -> list[Tensor]:
        """What `execute` returned or yielded, as tensors that can be sent."""
        is_by_name = isinstance(result, Mapping)
        if isinstance(result, Mapping):
            result = [self._output(name, value) for name, value in result.items()]
        if not isinstance(result, list) or not all(isinstance(item, Tensor) for item in result):
            kind = (
                f"a list of {', '.join(sorted({type(item).__name__ for item in result}))}"
                if isinstance(result, list)
                else type(result).__name__
            )
            raise ContractError(f"execute must return or yield a dict of outputs or a list of Tensor, not {kind}")
        outputs: dict[str, Tensor] = {}
        for tensor in result:
            if tensor.name in outputs:
                raise ContractError(f"execute gave two outputs called {tensor.name!r}")
            try:
                # The round trip through UTF-8 refuses lone surrogates and turns a subclass of str into a plain str.
                name, datatype = (text.encode().decode() for text in (tensor.name, tensor.datatype))
                outputs[name] = Tensor.wrap(name, datatype, tensor.array, tensor.shape).conformed()
                if (port := self._output_ports.get(name)) and port.datatype == JSON and not is_by_name:
                    raise ValueError("it is declared as JSON, so return its values in a dict of outputs")
            except ValueError as error:
                raise ContractError(f"the output {tensor.name!r} is mislabelled: {error}") from None
        return list(outputs.values())

    def _output(self, name: object, value: object) -> Tensor:
        if not isinstance(name, str):
            raise ContractError(f"the name of an output is a str, not {name!r}")
        if (port := self._output_ports.get(name)) and port.datatype == JSON:
            try:
                return json_tensor(name, value, len(port.shape))
            except (TypeError, ValueError) as error:
                raise ContractError(f"the output {name!r} cannot be sent as JSON: {error}") from None
        try:
            return tensor_from_value(name, value, port)
        except Error as error:
            has_objects = isinstance(value, Mapping) or (isinstance(value, list) and dict in map(type, value))
            advice = f'; for objects, declare it as ("{JSON}", [-1])' * has_objects
            raise ContractError(f"the output {name!r} {str(error).removeprefix(f'Input {name!r} ')}{advice}") from None


def tensor_from_value(name: str, value: object, port: TensorMetadata | None) -> Tensor:
    """Converts a value as the SDK does an input: an array keeps its datatype, and Python's numbers take the port's."""
    *signature, content = as_tensor(name, value, port)
    return tensor_over(content, *signature)  # type: ignore[arg-type]


def find_handler_class(path: str, sources: dict[str, bytes]) -> type[Any]:
    needs = "it needs a class OvmsPythonModel with a method execute(self, inputs)"
    try:
        handler_class: Any = getattr(import_handler(path, sources), "OvmsPythonModel", None)
    except ImportError:
        if b"class TritonPythonModel" not in sources.get(path, b""):
            raise
        raise ContractError(f"it is written for Triton's Python backend; here {needs}") from None
    if not callable(getattr(handler_class, "execute", None)):
        raise ContractError(needs)
    found: type[Any] = handler_class
    return found


def _is_async(method: object) -> bool:
    return inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)


def _optional_arguments(execute: Any) -> list[str]:
    """Those that `execute` takes. A decorator may supply any of them itself, so its own signature has to agree."""
    outermost = inspect.signature(execute, follow_wrapped=False)
    passes_any = any(each.kind is each.VAR_KEYWORD for each in outermost.parameters.values())
    named = list(inspect.signature(execute).parameters)[1:]
    taken = [name for name in _OPTIONAL_ARGUMENTS if name in named and (passes_any or name in outermost.parameters)]
    try:
        outermost.bind([], **dict.fromkeys(taken))
    except TypeError as error:
        raise ContractError(
            f"execute cannot be called ({error}); it takes self and inputs, and may take parameters and models"
        ) from None
    return taken
