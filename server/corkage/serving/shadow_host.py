"""The program of a shadow's process. It also compares the answers, so that the server spends no time on that."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

from corkage.config.server_settings import ServerSettings
from corkage.engines.failures import plain_message
from corkage.errors import InvalidRequest, NotAllowed, handlers_exception
from corkage.runtime.children.channel import Message
from corkage.runtime.children.hosts import run_host
from corkage.runtime.process import tune_process
from corkage.servables.graphs.description import ModelCall
from corkage.servables.interface import InferRequest, Servable
from corkage.servables.python import protocol
from corkage.serving.load_spec import build_servable
from corkage.serving.observers import Question
from corkage.serving.shadow import ShadowPart
from corkage.telemetry.run_timer import RunTimer
from corkage.telemetry.shadow_tally import ShadowTally
from corkage.tensors.tensor import Tensor
from corkage.verification.agreement import compare_answers, worst_beyond
from corkage.verification.comparison import TOLERANCES


class _Unleased(NamedTuple):
    """Nothing is ever unloaded here, so a graph's step needs no lease."""

    servable: Servable

    async def infer(self, request: InferRequest) -> list[Tensor]:
        return await self.servable.infer(request)

    def release(self) -> None: ...


async def _refuse_handler(caller: str, question: Message) -> Message:
    """A copy that waited in a real model's queue would delay replies."""
    return Message((protocol.REFUSED, 403, "A handler cannot call models while it is a shadow", NotAllowed.code))


class ShadowHost:
    async def load(self, parts: list[ShadowPart], server: ServerSettings) -> None:
        specs = {part.load_id: part.spec for part in parts}
        built = {load_id: await build_servable(spec, server, _refuse_handler) for load_id, spec in specs.items()}
        self._shadow, self._servables = parts[0], {part.call: built[part.load_id] for part in parts}

    async def acquire(self, name: str, version: str) -> _Unleased:
        return _Unleased(self._servables[ModelCall(name, version)])

    async def compare(
        self, question: Question, inputs: int, served_seconds: float, tensors: Sequence[Tensor] = ()
    ) -> ShadowTally:
        """The tensors are the request's inputs, and then the served version's outputs."""
        with RunTimer() as timer:
            outputs = await self._answer(question, list(tensors[:inputs]))
        tally = ShadowTally(self._shadow.load_id, seconds=[(served_seconds, timer.seconds)])
        compared = compare_answers(tensors[inputs:], outputs)
        if worst := worst_beyond(TOLERANCES["FP32"], compared):
            # Anyone who may call the model can read this, so it tells none of the answer's own values.
            tally.last_difference = f"{worst.output!r} {worst.worst.without_values}"
        tally.outcomes["different" if worst else "same"] = 1
        tally.largest_difference = max((each.largest_gap or 0 for each in compared), default=0)
        tally.rows = sum(each.rows for each in compared)
        tally.same_top_class = sum(each.top_class_kept for each in compared)
        return tally

    async def _answer(self, question: Question, inputs: list[Tensor]) -> list[Tensor]:
        servable = self._servables[self._shadow.call]
        if question.method:
            return await question.put_to(servable)
        return await servable.infer(InferRequest(self._shadow.call.name, inputs, (), question.parameters, models=self))


def _describe(error: Exception) -> str:
    """A refusal may quote the request, and so is kept from other callers as a handler's exception is."""
    return handlers_exception(error) if isinstance(error, InvalidRequest) else plain_message(error)


if __name__ == "__main__":
    tune_process()
    # The server reports the shadow's failures. Logged here too, each copy would add a traceback.
    logging.disable()
    run_host(ShadowHost(), _describe)
