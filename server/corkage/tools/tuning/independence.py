"""Whether requests get the same answers in a batch, and padded, as they do alone."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from corkage.config.model_settings import DynamicBatching
from corkage.errors import CorkageError
from corkage.scheduling.batching import BatchPolicy
from corkage.servables.interface import Servable
from corkage.tensors.tensor import Tensor
from corkage.tools.tuning.samples import Tensors, answer, difference
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES


async def why_not_batch(servable: Servable, samples: Sequence[Tensors], tolerance: float) -> str | None:
    """The reason not to batch this model, or None if batching is safe."""
    first = samples[0]
    alike = [each for each in samples[1:] if [t.shape[1:] for t in each] == [t.shape[1:] for t in first]]
    alone = [(first, await answer(servable, first))]
    for other in (*alike[:2], _varied(first)):
        # A made-up variation need not be valid.
        with suppress(CorkageError):
            alone.append((other, await answer(servable, other)))
    if not any(difference(alone[0][1], outputs, tolerance) for _, outputs in alone[1:]):
        return "all samples give the same answer, so they cannot show that rows are independent; give others"
    problem = await _difference_together(servable, {}, alone, tolerance)
    return problem and f"its rows are not independent: in a batch, {problem}"


async def find_padding(
    servable: Servable, samples: Sequence[Tensors], tolerance: float
) -> tuple[dict[str, Any] | None, str | None]:
    """A `padding` setting with zeros that leaves the answers alone, or else why it does not.

    Gives neither if the samples have one length.
    """
    uneven = [index for index in range(len(samples[0])) if len({each[index].shape[1:2] for each in samples}) > 1]
    if not uneven:
        return None, None
    by_length = sorted(samples, key=lambda inputs: inputs[uneven[0]].shape[1:2])
    alone = [(inputs, await answer(servable, inputs)) for inputs in (by_length[0], by_length[-1])]
    trim = [
        short.name for short, long in zip(alone[0][1], alone[1][1], strict=False) if short.shape[1:] != long.shape[1:]
    ]
    padding = {"inputs": {servable.inputs.names[index]: 0 for index in uneven}} | ({"trim": trim} if trim else {})
    try:
        problem = await _difference_together(servable, {"padding": padding}, alone, tolerance)
    except CorkageError as error:
        return None, str(error)
    return (None, f"padded with zeros, {problem}") if problem else (padding, None)


async def _difference_together(
    servable: Servable, batching: dict[str, Any], alone: list[tuple[Tensors, Tensors]], tolerance: float
) -> str | None:
    """`alone` holds requests with their answers. They are merged in that order, and in reverse."""
    policy = BatchPolicy(DynamicBatching.model_validate(batching), servable.inputs, servable.outputs)
    for order in (alone, alone[::-1]):
        sizes = [policy.measure(inputs) for inputs, _ in order]
        if len({size.key for size in sizes}) > 1:
            return "the samples still differ in shape"
        together = await answer(servable, policy.merge([inputs for inputs, _ in order], sizes))
        for (_, expected), share in zip(order, policy.split(together, sizes), strict=True):
            if problem := difference(expected, share, tolerance):
                return problem
    return None


def _varied(inputs: Tensors) -> Tensors:
    random, varied = np.random.default_rng(0), []
    for tensor in inputs:
        values = tensor.array
        if tensor.datatype in FLOATS:
            values = (values * random.uniform(-1, 3, values.shape) + random.random(values.shape)).astype(values.dtype)
        elif tensor.datatype in NUMPY_TYPES and values.size:
            # Integers may be indices, so they stay between zero and the largest that was given.
            values = random.integers(0, max(int(values.max()), 1), values.shape, np.uint64, True).astype(values.dtype)
        varied.append(Tensor.wrap(tensor.name, tensor.datatype, values, tensor.shape))
    return varied
