"""Tries each placement alone, and then batches on the best few."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tqdm import tqdm

from corkage.cli.tuning.answers import true_answers, why_not_batch
from corkage.cli.tuning.candidates import Candidate, batchings, placements
from corkage.cli.tuning.trials import Bench, Trial
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.openvino.precision import is_left_open
from corkage.errors import CorkageError
from corkage.repository.engine_selector import EngineSelector
from corkage.request_files import Inputs, accepted_by, metadata_of
from corkage.runtime.threads import run_blocking
from corkage.servables.interface import Servable
from corkage.servables.loading import load_model
from corkage.verification.verdicts import Verification
from corkage_client import ModelMetadata

_MOST_BATCHED_PLACEMENTS = 4
# Added to settings whose default precision is too coarse for the tolerance.
_IN_FP32 = {"plugin_config": {"INFERENCE_PRECISION_HINT": "f32"}}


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
    """`entry` holds the user's own settings."""
    selector = EngineSelector(
        server, lambda load_spec: run_blocking(lambda: load_model(load_spec, server)), Servable.close
    )
    try:
        return await _search(path, entry, server, read, goal, selector)
    finally:
        await selector.probe.stop()


async def _search(
    path: Path,
    entry: Candidate,
    server: ServerSettings,
    read: Callable[[ModelMetadata], Sequence[Inputs]],
    goal: Goal,
    selector: EngineSelector[Servable],
) -> Findings:
    onnx_info = await selector.onnx_info(path, ModelSettings.model_validate(entry))

    async def load(candidate: Candidate) -> tuple[Servable, Verification]:
        return await selector.load(
            path, onnx_info, ModelSettings.model_validate(merged(entry, candidate)), {}, probe_first=False
        )

    async def attempt(candidate: Candidate) -> Trial:
        try:
            loaded = await load(candidate)
            trial = await bench.run(candidate, *loaded)
        except CorkageError as error:
            trial = Trial(candidate, objection=str(error))
        else:
            is_rounded = loaded[0].describe()["precision"] not in ("FP32", "FP64")
            if candidate and not trial.measured and is_rounded and is_left_open(given.plugin_config, "CPU"):
                del loaded
                if (exact := merged(candidate, _IN_FP32)) != candidate:
                    return await attempt(exact)
        progress.update()
        return trial

    given, as_given = ModelSettings.model_validate(entry), (await load({}))[0]
    # Images are decoded once, here.
    requests = read(metadata_of(given.name, as_given))
    samples = [await accepted_by(as_given, inputs, given, server.max_request_bytes) for inputs in requests]
    bench = Bench(samples, await true_answers(path, given, server, as_given, samples), *goal)

    has_fixed_batch = any(port.shape.sizes[:1] != [-1] for port in (*as_given.inputs, *as_given.outputs))
    rows = max(inputs[0].shape[0] if inputs and inputs[0].shape else 1 for inputs in samples)
    batches = list(batchings(max(rows, 1), has_fixed_batch=has_fixed_batch))
    try:
        is_kept = has_fixed_batch and (given.batch_size or given.shape)
        why_not = (
            "the batch is fixed by a flag"
            if is_kept
            else await why_not_batch((await load(batches[0]))[0], samples, goal.tolerance)
        )
    except (CorkageError, ValueError) as error:
        why_not = str(error)
    del as_given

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
