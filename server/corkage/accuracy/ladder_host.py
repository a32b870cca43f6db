"""The program of the process that tries a model in each quicker precision."""

import asyncio
import gc
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from corkage.accuracy import timing
from corkage.accuracy.examiner import Examiner
from corkage.accuracy.trial_requests import Request, in_bulk, trial_requests
from corkage.config.server_settings import ServerSettings
from corkage.engines.failures import as_load_error, plain_message
from corkage.engines.openvino.quantization import write_quantized
from corkage.engines.selection import EngineSelection
from corkage.errors import CorkageError, LoadError, TooLong
from corkage.runtime.children.hosts import run_host
from corkage.runtime.process import tune_process
from corkage.servables.descriptions import describe_servable, metadata
from corkage.servables.interface import InferRequest, Servable
from corkage.servables.loading import ModelLoadSpec, load_model
from corkage.serving.observers import Question
from corkage.tensors.tensor import Tensor
from corkage.verification.agreement import by_output, compare_answers, worst_beyond
from corkage.verification.comparison import TOLERANCES
from corkage.verification.exactness import figure_of, measured, shortfall
from corkage.verification.ladders import LEAST_GAIN, TriedRung

_AT_ONCE = 32


class LadderHost:
    async def load(self, safe: ModelLoadSpec, server: ServerSettings) -> int:
        """`safe` is how the model runs in FP32. This gives the number of samples that each rung is judged on."""
        self._safe, self._server = safe, server
        with as_load_error():
            self._in_fp32 = load_model(safe, server)
            self._examiner = Examiner(safe, describe_servable(self._in_fp32), server, server.cores_per_worker)
            self._calibration, held_out = trial_requests(safe.settings, self._in_fp32)
            self._known: list[tuple[Request, list[Tensor]]] = []
            for request in held_out:
                # The texts that come with a task are not cut to suit each model.
                with suppress(TooLong):
                    self._known.append((request, await self._examiner.answer(Question({}), request)))
        if not self._known:
            raise LoadError("every sample is too long for the model")
        return len(self._known)

    async def may_decode_less(self) -> bool:
        """Whether the samples hold JPEG files that are decoded in full."""
        takes_images = any(port.datatype != "BYTES" and port.shape.rank == 4 for port in self._in_fp32.inputs)
        encoded = (each for request, _ in self._known for each in request if each.datatype == "BYTES")
        has_jpegs = any(file.startswith(b"\xff\xd8") for each in encoded for file in each.elements())
        return takes_images and has_jpegs and not self._safe.settings.fast_decode

    async def quantize(self, copy: Path) -> None:
        safe, feeds = self._safe, []
        with as_load_error():
            for request in self._calibration:
                with suppress(TooLong):
                    feeds.append([each.array for each in await self._examiner.model_inputs(Question({}), request)])
            write_quantized(safe.path, safe.external_files, feeds, copy, is_adapted=safe.settings.adapts_inputs)

    async def try_rung(self, way: EngineSelection) -> TriedRung:
        """A rung that is not exact enough is timed too, to show what a looser accuracy would gain."""
        accuracy, requests = self._safe.settings.accuracy, [request for request, _ in self._known]
        assert accuracy and way.rung
        gc.collect()
        with as_load_error():
            servable = load_model(self._safe._replace(selection=way), self._server)
        if any(metadata(servable)[side] != metadata(self._in_fp32)[side] for side in ("inputs", "outputs")):
            raise LoadError("it would change the model's inputs or outputs")
        try:
            alone = [await _ask(servable, request) for request in requests]
            mixing = await _mixing(servable, requests, alone) if servable.batching else None
            timed = in_bulk(requests) if self._safe.recipe else requests
            speed = round(await timing.speed_ratio(_ask, self._in_fp32, servable, timed), 2)
        except CorkageError as error:
            raise LoadError(f"it fails on a sample: {error}") from None
        answers = zip(self._known, map(self._examiner.comparable, alone), strict=True)
        outputs = by_output(each for (_, expected), given in answers for each in measured(accuracy, expected, given))
        too_slow = f"it is only {speed:g} times as fast" if speed < LEAST_GAIN else None
        objection = shortfall(accuracy, outputs) or mixing or too_slow
        return TriedRung(way.rung, objection, speed, figure_of(accuracy, outputs), fast_decode=way.fast_decode)


async def _ask(servable: Servable, request: Request) -> list[Tensor]:
    return await servable.infer(InferRequest("", request))


async def _mixing(servable: Servable, requests: Sequence[Request], alone: Sequence[list[Tensor]]) -> str | None:
    """Whatever the precision, a batch may move an answer by no more than it does in FP32."""
    for start in range(0, len(requests), _AT_ONCE):
        together = await asyncio.gather(*(_ask(servable, each) for each in requests[start : start + _AT_ONCE]))
        moved = (each for pair in zip(alone[start:], together, strict=False) for each in compare_answers(*pair))
        numbers = (each for each in moved if each.output not in servable.outputs.holds)
        if worst := worst_beyond(TOLERANCES["FP32"], numbers):
            return f"an answer would depend on its neighbours in a batch: {worst.output!r} {worst.worst.without_values}"
    return None


if __name__ == "__main__":
    # NNCF draws progress bars, which have no place in the server's log or in a command's JSON.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    tune_process()
    logging.disable()
    run_host(LadderHost(), plain_message)
