"""What watches a replica's answers without taking part in them."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from corkage.tensors.parameters import Parameters
from corkage.tensors.tensor import Tensor


class Question(NamedTuple):
    """What a request asks besides its tensors."""

    parameters: Parameters
    # On the OpenAI-style routes, this method of the task is called with these arguments instead.
    method: str = ""
    arguments: Sequence[object] = ()
    # This is about how many bytes those arguments have.
    size: int = 0


class Answered(NamedTuple):
    question: Question
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    seconds: float


class Observer(Protocol):
    def observe(self, answered: Answered) -> None:
        """This runs on the event loop before the reply is sent, so it may only keep the answer for later."""
