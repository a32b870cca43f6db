"""Tries each placement alone, and then batches on the best few."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from corkage.cli.input_files import Inputs
from corkage.cli.tuning.answers import Tensors, answer, why_not_batch
from corkage.cli.tuning.candidates import Candidate, batchings, placements
from corkage.cli.tuning.trials import Bench, Trial
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.errors import CorkageError, InvalidRequest
from corkage.servables import descriptions
from corkage.servables.intake import Intake
from corkage.servables.interface import Servable
from corkage.servables.loading import load_model
from corkage.servables.threads import off_loop
from corkage.tensors.tensor import Tensor
from corkage_client import ModelMetadata, TensorMetadata
from corkage_client.wire.datatypes import narrow

_MOST_BATCHED_PLACEMENTS = 4


class Goal(NamedTuple):
    tolerance: float
    seconds: float
    budget_ms: float | None


class Findings(NamedTuple):
    trials: list[Trial]
    why_not_batching: str | None


def merged(entry: Candidate, candidate: Candidate) -> Candidate:
    properties = entry.get("plugin_config", {}) | candidate.get("plugin_config", {})
    return entry | candidate | ({"plugin_config": properties} if properties else {})


async def search(
    path: Path, entry: Candidate, server: ServerSettings, read: Callable[[ModelMetadata], Sequence[Inputs]], goal: Goal
) -> Findings:
    """`entry` holds the user's own settings. The answers that they give are the ones that count as right."""

    async def load(candidate: Candidate) -> Servable:
        return await off_loop(lambda: load_model(path, ModelSettings.model_validate(merged(entry, candidate)), server))

    async def attempt(candidate: Candidate) -> Trial:
        try:
            return await bench.run(candidate, await load(candidate))
        except CorkageError as error:
            return Trial(candidate, objection=str(error))
        finally:
            progress.update()

    given, reference = ModelSettings.model_validate(entry), await load({})
    # Images are decoded once, here.
    intake = Intake(reference.inputs, given, server.max_request_bytes)
    samples = [await intake.accept(_tensors(inputs, reference)) for inputs in read(_metadata(given.name, reference))]
    bench = Bench(samples, [await answer(reference, inputs) for inputs in samples], *goal)

    has_fixed_batch = any(port.shape.sizes[:1] != [-1] for port in (*reference.inputs, *reference.outputs))
    rows = max(inputs[0].shape[0] if inputs and inputs[0].shape else 1 for inputs in samples)
    batches = list(batchings(max(rows, 1), has_fixed_batch=has_fixed_batch))
    try:
        is_kept = has_fixed_batch and (given.batch_size or given.shape)
        why_not = (
            "the batch is fixed by a flag"
            if is_kept
            else await why_not_batch(await load(batches[0]), samples, goal.tolerance)
        )
    except (CorkageError, ValueError) as error:
        why_not = str(error)
    del reference

    alone = [{}, *placements(path, given)]
    later = 0 if why_not else min(len(alone) - 1, _MOST_BATCHED_PLACEMENTS) * len(batches)
    with tqdm(total=len(alone) + later, desc="Trying settings", leave=False, disable=None) as progress:
        trials = [await attempt(candidate) for candidate in alone]
        # Only OpenVINO can open a fixed batch.
        usable = [t for t in trials[1:] if t.measured and (not has_fixed_batch or t.settings["backend"] == "openvino")]
        usable.sort(key=lambda trial: -(trial.measured or {})["requests_per_second"])
        for trial in [] if why_not else usable[:_MOST_BATCHED_PLACEMENTS]:
            for batching in batches:
                trials.append(await attempt(trial.settings | batching))
                if not _gains(trials[-1], trials[-2] if batching is not batches[0] else trial):
                    break
    return Findings(trials, why_not)


def _gains(larger: Trial, smaller: Trial) -> bool:
    """Where a batch has stopped helping, a larger one would only take long to try."""
    rates = [(trial.measured or {}).get("requests_per_second", 0) for trial in (larger, smaller)]
    return bool(rates[0] > 1.1 * rates[1]) and not larger.objection


def _metadata(name: str, servable: Servable) -> ModelMetadata:
    described = descriptions.metadata(servable)
    inputs, outputs = (
        {port["name"]: TensorMetadata(port["name"], port["datatype"], tuple(port["shape"])) for port in described[side]}
        for side in ("inputs", "outputs")
    )
    return ModelMetadata(name, ("1",), servable.platform, inputs, outputs)


def _tensors(inputs: Inputs, servable: Servable) -> Tensors:
    def tensor(name: str, value: Any) -> Tensor:
        port, objects = servable.inputs[name], np.array(value, object, ndmin=1)
        try:
            if isinstance(next(iter(objects.flat), None), str | bytes):
                rank = port.shape.rank if port.datatype == "BYTES" and isinstance(value, str) else None
                return Tensor.from_elements(name, objects.flat, objects.shape if rank is None else [1] * rank)
            return Tensor(name, narrow(np.asarray(value), port.datatype))
        except (ValueError, TypeError, KeyError) as error:
            raise InvalidRequest(f"the sample for {name!r} is not {port.datatype}: {error}") from None

    return [tensor(name, value) for name, value in inputs.items()]
