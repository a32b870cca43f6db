"""The program of the spot checks' process, which runs live requests through the reference again."""

import gc
import hashlib
import logging
import math
from collections.abc import Sequence

import numpy as np

from corkage.accuracy.examiner import Examiner
from corkage.accuracy.spot_check import SpotCheck
from corkage.config.server_settings import ServerSettings
from corkage.engines.failures import as_load_error
from corkage.errors import CorkageError
from corkage.runtime.children.hosts import run_host
from corkage.runtime.process import tune_process
from corkage.servables.descriptions import ServableInfo
from corkage.servables.interface import InferRequest, Servable
from corkage.servables.loading import ModelLoadSpec, load_model
from corkage.serving.observers import Question
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage.verification.agreement import Agreement, agreement_of, worst_beyond
from corkage.verification.exactness import measured, shortfall
from corkage.verification.judge import Judge
from corkage.verification.samples import Sample
from corkage_client.wire.datatypes import FLOATS

# The square of a value beyond these overflows or vanishes in FP32, and engines may differ in where that happens.
_SMALLEST, _LARGEST = 1e-18, 1e18
_FEWEST_DIMENSIONS = 64


class SpotCheckHost:
    """It holds one model's reference at a time."""

    async def load(self, spec: ModelLoadSpec, info: ServableInfo, judged_in: str, server: ServerSettings) -> None:
        vars(self).clear()
        gc.collect()
        with as_load_error():
            # On one thread, all of the work follows the judge's direction of rounding.
            self._examiner = Examiner(spec, info, server, cores=1)
        self._spec, self._info, self._server = spec, info, server
        self._accuracy = spec.settings.accuracy if spec.selection.rung else None
        self._judge = Judge(judged_in, takes_pixels=bool(spec.settings.precision), is_live=True)
        self._judge.can_round_otherwise = self._examiner.reference.can_round_otherwise
        self._as_served: Servable | None = None

    async def check(self, question: Question, count: int, tensors: Sequence[Tensor] = ()) -> SpotCheck:
        """The tensors are that many inputs of a request, and then the outputs that were served."""
        inputs, served = list(tensors[:count]), self._examiner.comparable(tensors[count:])
        try:
            expected = await self._examiner.answer(question, inputs)
        except CorkageError:
            return SpotCheck("skipped", reason="the reference refused a request")
        outputs = self._measured(expected, served)
        if not self._fault(outputs):
            request = b"".join([repr(question.arguments).encode(errors="replace"), *map(bytes, inputs)])
            return SpotCheck("same", tuple(outputs), request_hash=hashlib.sha256(request).digest())
        if any(map(_is_extreme, inputs)) or any(map(_has_overflowed, expected)) or self._is_cut_short(served[0]):
            return SpotCheck("unsteady")
        sample = Sample("", self._examiner.decoded(inputs) or [], expected)
        if not (fault := self._steady_fault(sample, served)):
            return SpotCheck("unsteady")
        shapes = ", ".join(f"{tensor.name} {format_shape(tensor.shape)}" for tensor in sample.inputs)
        found = SpotCheck("different", tuple(outputs), f"on a live request{f' ({shapes})' * bool(shapes)}, {fault}")
        batching = self._spec.settings.dynamic_batching
        if batching and not self._accuracy and not self._steady_fault(sample, await self._alone(inputs)):
            return found._replace(blames="padding" if batching.padding else "dynamic_batching")
        if self._spec.selection.is_reference:
            return SpotCheck("skipped", reason="it differs only from its own engine without optimisations")
        return found

    def _is_cut_short(self, answer: Tensor) -> bool:
        """A client may ask for only a few of a vector's values, whose direction says little about the rest."""
        if not (self._accuracy and self._spec.recipe):
            return False
        return answer.shape[-1] < min(_FEWEST_DIMENSIONS, self._info.outputs[0].shape.sizes[-1])

    def _measured(self, expected: list[Tensor], served: list[Tensor]) -> list[Agreement]:
        if self._accuracy:
            return measured(self._accuracy, expected, served)
        return list(map(agreement_of, expected, served))

    def _fault(self, outputs: Sequence[Agreement]) -> str | None:
        """One request's top classes say little, so the server also adds those up."""
        if self._accuracy:
            return shortfall(self._accuracy, outputs, allows_for_chance=True)
        worst = worst_beyond(self._judge.tolerance, outputs)
        return worst and f"the output {worst.output!r} {worst.worst.without_values}"

    def _steady_fault(self, sample: Sample, served: list[Tensor]) -> str | None:
        """It leaves out the outputs that depend on rounding. Text cannot be nudged, and its answers do not jump."""
        outputs = self._measured(sample.expected, served)
        if sample.inputs:
            steady = {each.agreement.output for each in self._judge.findings(sample, served, self._examiner.run)}
            outputs = [each for each in outputs if each.output in steady]
        return self._fault(outputs)

    async def _alone(self, inputs: list[Tensor]) -> list[Tensor]:
        self._as_served = self._as_served or load_model(self._spec, self._server)
        return self._examiner.comparable(await self._as_served.infer(InferRequest("", inputs)))


def _is_extreme(tensor: Tensor) -> bool:
    if tensor.datatype not in FLOATS:
        return False
    largest = float(np.abs(tensor.array.astype(np.float64)).max(initial=0))
    return not (largest == 0 or _SMALLEST < largest < _LARGEST)


def _has_overflowed(tensor: Tensor) -> bool:
    return tensor.datatype in FLOATS and not math.isfinite(np.abs(tensor.array.astype(np.float64)).max(initial=0))


if __name__ == "__main__":
    tune_process()
    # Neither a log nor an error may quote a request.
    logging.disable()
    run_host(SpotCheckHost(), lambda error: type(error).__name__)
