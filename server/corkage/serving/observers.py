"""What watches a replica's answers without taking part in them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from corkage.runtime.byte_budget import UNCOUNTED
from corkage.servables.interface import Servable
from corkage.tensors.parameters import Parameters
from corkage.tensors.tensor import Tensor, bytes_of


class Question(NamedTuple):
    """What a request asks besides its tensors."""

    parameters: Parameters
    # On the OpenAI-style routes, this method of the task is called with these arguments instead.
    method: str = ""
    arguments: Sequence[object] = ()
    # This is about how many bytes those arguments have.
    size: int = 0

    async def put_to(self, task: Servable) -> list[Tensor]:
        """For one that has a method."""
        return [(await getattr(task, self.method)(*self.arguments, UNCOUNTED, {})).tensor]


class Answered(NamedTuple):
    question: Question
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    # This is the time of its runs, without its waits.
    seconds: float

    @property
    def size(self) -> int:
        return self.question.size + sum(map(bytes_of, (*self.inputs, *self.outputs)))


class Observer(Protocol):
    def observe(self, answered: Answered) -> None:
        """This runs on the event loop before the reply is sent, so it may only keep the answer for later."""
