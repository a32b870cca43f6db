"""What every generative task shares: a bounded queue, and connections to the model's process."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.devices.targets import Target
from corkage.errors import CorkageError, InferenceFailed, InvalidRequest, LoadError, QueueFull, UnreadableModel
from corkage.runtime.children.child import ChildEnded, ChildFailed
from corkage.runtime.children.frames import frame, read_frame
from corkage.runtime.threads import offload_if_large
from corkage.runtime.turns import Turns
from corkage.servables.interface import InferRequest
from corkage.tasks.genai.messages import Launch, Launched
from corkage.tasks.servable import TaskServable
from corkage.telemetry.counters import Counters
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor

# It is entered around each load, and gives what the process is to load in place of the model's own files.
Preparation = Callable[[Launch], AbstractAsyncContextManager[Launch]]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Words what goes wrong while a child process reads a model."""
    try:
        yield
    except ChildEnded as ending:
        raise UnreadableModel(f"{path.name}: the process {ending} while it loaded the model") from None
    except (ChildFailed, LoadError) as error:
        raise LoadError(f"{path.name}: {error.reason if isinstance(error, ChildFailed) else error}") from None


class GenerativeLoadSpec(NamedTuple):
    """A model's process that is running. Any serving process can build a servable from this."""

    settings: ModelSettings
    # This is the path of the socket, which stays the same when the process is replaced.
    address: str
    launched: Launched
    # Each task has its own kind, with what it needs from the model's files.
    recipe: Any

    def build(self) -> "GenerativeServable":
        assert self.settings.task
        servable: GenerativeServable = self.settings.task.servable_class(self)
        return servable


class Prepared(NamedTuple):
    """What a task makes of its settings and files before its process starts."""

    settings: ModelSettings
    recipe: Any = None
    preparation: Preparation = nullcontext


class OpenOrder:
    """One request to the model's process."""

    def __init__(self, request: object, size: int = 0) -> None:
        """`size` is about how many bytes the request has."""
        self.request, self.size = request, size
        self.queued_at, self.started_at = time.monotonic(), 0.0
        self.writer: asyncio.StreamWriter | None = None

    def stop(self) -> None:
        """Asks the process to end the work, and still to send its last reply."""
        assert self.writer
        with suppress(OSError, RuntimeError):
            self.writer.write_eof()


class GenerativeServable(TaskServable):
    """Passes requests on to the model's process. It has no ports, and answers only on the OpenAI-style routes."""

    platform = "OpenVINO GenAI"

    @staticmethod
    async def prepare(main_file: Path, settings: ModelSettings, target: Target, private: Path) -> Prepared:
        """`private` is a folder that lasts as long as the model is served. Raises LoadError."""
        return Prepared(settings)

    def __init__(self, spec: GenerativeLoadSpec) -> None:
        assert spec.settings.task
        self.task_name, self._settings, self._address = spec.settings.task, spec.settings, spec.address
        self._description, self._traits = spec.launched.description, spec.launched.traits
        self.inputs, self.outputs, self.rt_info, self.warnings = Ports(), Ports(), {}, [*spec.launched.warnings]
        self.slots = self._traits.get("slots", 1)
        self._exchanges: set[OpenOrder] = set()
        self._counters = Counters()
        # Audio and images are converted on these threads.
        self.turns = Turns()

    @property
    def capacity(self) -> int:
        return self.slots + self._settings.max_queue_size

    async def infer(self, request: InferRequest) -> list[Tensor]:
        raise InvalidRequest(f"{request.model_name!r} takes no tensors - POST to {self.task_name.kind.route}")

    async def replies(self, exchange: OpenOrder) -> AsyncGenerator[Any, None]:
        """The replies never end by themselves. Closing the generator gives the request up."""
        if len(self._exchanges) >= self.capacity:
            raise QueueFull(f"Exceeds maximum queue size - {self._settings.max_queue_size} requests are waiting")
        self._exchanges.add(exchange)
        try:
            request = await offload_if_large(exchange.size, frame, exchange.request)
            reader, exchange.writer = await asyncio.open_unix_connection(self._address)
            exchange.writer.write(request)
            del request
            while True:
                if isinstance(reply := await read_frame(reader), CorkageError):
                    raise reply
                exchange.started_at = exchange.started_at or time.monotonic()
                yield reply
        except BlockingIOError:
            raise QueueFull("Exceeds maximum queue size - the model's process has no room for a connection") from None
        except (EOFError, OSError):
            raise InferenceFailed("Generation failed - the model's process has ended; see the server's log") from None
        finally:
            self._exchanges.discard(exchange)
            if exchange.writer:
                exchange.writer.transport.abort()
            if exchange.started_at:
                waited, took = exchange.started_at - exchange.queued_at, time.monotonic() - exchange.started_at
                self._counters.count_run([(waited, 1)], rows=1, took=took)

    async def _last_reply(self, exchange: OpenOrder, kind: type) -> Any:
        async with aclosing(self.replies(exchange)) as replies:
            while not isinstance(reply := await anext(replies), kind):
                pass
        return reply

    def gauges(self) -> dict[str, int]:
        running = sum(bool(each.started_at) for each in self._exchanges)
        return {"running": running, "waiting": len(self._exchanges) - running}

    def count_into(self, counters: Counters) -> None:
        self._counters = counters
        counters.sources.add(self)

    def describe(self) -> dict[str, Any]:
        return self._description | {"task": self.describe_task()}
