"""Whether settings give the same answers, and whether a model's rows are independent."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.onnx.model_info import read_onnx_info
from corkage.errors import CorkageError
from corkage.scheduling.rows import merge_rows, split_rows
from corkage.servables.interface import InferRequest, Servable
from corkage.servables.loading import engine_options
from corkage.servables.model import as_served
from corkage.tensors.tensor import Tensor
from corkage.verification import comparison
from corkage.verification.reference import Reference
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES

Tensors = list[Tensor]


async def answer(servable: Servable, inputs: Tensors) -> Tensors:
    return sorted(await servable.infer(InferRequest("", inputs)), key=lambda tensor: tensor.name)


async def true_answers(
    path: Path, settings: ModelSettings, server: ServerSettings, servable: Servable, samples: Sequence[Tensors]
) -> list[Tensors]:
    """The reference's answers. If it refuses the model or a sample, the servable's own answers are used instead."""
    try:
        onnx_info = read_onnx_info(path) if path.suffix.lower() == ".onnx" else None
        reference = Reference(path, onnx_info, settings, engine_options(server))
        answers = [reference.answer(inputs, servable.outputs) for inputs in samples]
    except CorkageError:
        return [await answer(servable, inputs) for inputs in samples]
    return [sorted(map(as_served, outputs, servable.outputs), key=lambda tensor: tensor.name) for outputs in answers]


def difference(expected: Tensors, actual: Tensors, tolerance: float) -> str | None:
    """Describes the first mismatch, or returns None.

    Floats may differ by the tolerance times the output's largest value. Everything else must be identical.
    """
    for ours, theirs in zip(expected, actual, strict=True):
        if (found := comparison.difference(ours, theirs)).share > tolerance:
            return f"{ours.name} {found.text}"
    return None


async def why_not_batch(servable: Servable, samples: Sequence[Tensors], tolerance: float) -> str | None:
    """The reason not to batch this model, or None if batching is safe.

    It is safe only if different requests got the same answers in a batch, in either order, as they did alone.
    """
    first = samples[0]
    alike = [each for each in samples[1:] if [t.shape[1:] for t in each] == [t.shape[1:] for t in first]]
    try:
        alone = [(first, await answer(servable, first))]
        for other in (*alike[:2], _varied(first)):
            try:
                alone.append((other, await answer(servable, other)))
            except CorkageError:
                # A made-up variation need not be valid.
                continue
        if not any(difference(alone[0][1], outputs, tolerance) for _, outputs in alone[1:]):
            return "all samples give the same answer, so they cannot show that rows are independent; give others"
        for order in (alone, alone[::-1]):
            rows = [inputs[0].shape[0] for inputs, _ in order]
            together = await answer(servable, merge_rows([inputs for inputs, _ in order], sum(rows)))
            for (_, expected), share in zip(order, split_rows(together, rows), strict=True):
                if problem := difference(expected, share, tolerance):
                    return f"its rows are not independent: in a batch, {problem}"
    except CorkageError as error:
        return str(error)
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
