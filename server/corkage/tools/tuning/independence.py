"""Puts the server's own check of batches to tuning's samples. Unlike a load, tuning may run a user's handler."""

import asyncio
from collections.abc import Sequence
from typing import Any

from corkage.config.kind_settings import Padding
from corkage.errors import CorkageError
from corkage.runtime.threads import run_blocking
from corkage.scheduling.padding import Padder
from corkage.scheduling.rows import count_rows, split_rows
from corkage.servables.interface import Servable
from corkage.tensors.tensor import Tensor
from corkage.tools.tuning.samples import Tensors, answer
from corkage.verification.batches import BatchCheck
from corkage.verification.comparison import TOLERANCES
from corkage.verification.judge import Judge
from corkage.verification.samples import Sample


class Independence:
    def __init__(self, servable: Servable, requests: Sequence[Tensors], tolerance: float) -> None:
        self._servable, self._requests, self._loop = servable, requests, asyncio.get_running_loop()
        # A tolerance that is meant to let INT8 in must not hide that rows mix.
        self._judge = judge = Judge("FP32" if tolerance <= TOLERANCES["FP32"] else "FP16", takes_pixels=False)
        # Integers may be indices, so they stay between zero and the largest that was given.
        integers = [index for index, tensor in enumerate(requests[0]) if "INT" in tensor.datatype]
        bounds = {index: 1 + max(int(each[index].array.max(initial=1)) for each in requests) for index in integers}
        self._check, self._answers = BatchCheck(servable.inputs, self._run, judge, bounds), set[int]()

    async def why_not_batch(self) -> str | None:
        if objection := await run_blocking(lambda: self._check.objection(self._samples(), None)):
            return "its rows are not independent: " * objection.is_proven + objection.reason
        if len(self._answers) == 1:
            return "all samples give the same answer, so they cannot show that rows are independent; give others"
        return None

    async def zero_padding(self) -> dict[str, Any] | None:
        """The `padding` setting that lets the samples share a batch, or None if they have one length."""
        requests = self._requests
        uneven = [index for index in range(len(requests[0])) if len({each[index].shape[1:2] for each in requests}) > 1]
        if not uneven:
            return None
        by_length = sorted(requests, key=lambda inputs: inputs[uneven[0]].shape[1:2])
        answers = [await answer(self._servable, inputs) for inputs in (by_length[0], by_length[-1])]
        trim = [short.name for short, long in zip(*answers, strict=False) if short.shape[1:] != long.shape[1:]]
        inputs = {self._servable.inputs.names[index]: 0 for index in uneven}
        return {"inputs": inputs, "trim": trim} if trim else {"inputs": inputs}

    async def why_not_pad(self, padding: dict[str, Any]) -> str | None:
        try:
            padder = Padder(Padding.model_validate(padding), self._servable.inputs, self._servable.outputs)
            worst = self._judge.worst(await run_blocking(lambda: self._check.padded(self._samples(), padder)))
        except CorkageError as error:
            return str(error)
        return worst and f"padded with zeros, {worst.agreement}"

    def _samples(self) -> list[Sample]:
        return [Sample("a sample", inputs, self._run(inputs)) for inputs in self._requests[:8]]

    def _run(self, inputs: Sequence[Tensor]) -> Tensors:
        """Blocks, so it is called on a thread."""
        outputs = asyncio.run_coroutine_threadsafe(answer(self._servable, list(inputs)), self._loop).result()
        self._answers.update(hash(tuple(map(bytes, row))) for row in split_rows(outputs, [1] * count_rows(inputs)))
        return outputs
