"""Tries placements and batches in this process, and then the best of them in real servers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import uvloop

from corkage.config.model_settings import ModelSettings
from corkage.devices.cpu_budget import usable_cores
from corkage.engines.openvino.precision import is_left_open
from corkage.errors import CorkageError
from corkage.servables.loading import ModelLoadSpec
from corkage.serving.replica import Replica
from corkage.telemetry.counters import ServableKind
from corkage.tools.tuning import candidates
from corkage.tools.tuning.independence import Independence
from corkage.tools.tuning.offers import Offers, best_of
from corkage.tools.tuning.samples import KnownAnswer, prepare_samples
from corkage.tools.tuning.subject import Candidate, TunedModel, merged
from corkage.tools.tuning.targets import InProcess, served
from corkage.tools.tuning.trials import Bench, Goal, Trial
from corkage.verification.request_files import Inputs, metadata_of
from corkage_client import ModelMetadata

ReadRequests = Callable[[ModelMetadata, ModelSettings], Sequence[tuple[str, Inputs]]]

_MOST_BATCHED_PLACEMENTS = 4
# A transport needs this many clients to show what it can do, however few the model needs.
_FEWEST_SERVED_CLIENTS = 16


@dataclass
class Findings:
    trials: list[Trial] = field(default_factory=list)
    offers: Offers | None = None
    why_not_batching: str | None = None
    why_not_padding: str | None = None
    notes: list[str] = field(default_factory=list)


class Search:
    """`report` hears of each trial as it ends, and of each longer step as it begins."""

    # These are known once the model has been loaded as given.
    _bench: Bench
    _file: ModelLoadSpec | None

    def __init__(self, subject: TunedModel, goal: Goal, report: Callable[[Trial | str], None]) -> None:
        self._subject, self._goal, self._report, self._found = subject, goal, report, Findings()
        self._may_set_precision = is_left_open(subject.settings.plugin_config, "CPU") and not subject.settings.accuracy

    def run(self, read: ReadRequests) -> Findings:
        return uvloop.run(self._search(read))

    async def _search(self, read: ReadRequests) -> Findings:
        subject, found = self._subject, self._found
        self._report(f"Loading {subject.settings.name}")
        async with subject.loaded(candidates.WITHOUT_ACCURACY) as as_given:
            info, self._file = as_given.replica.loaded.info, as_given.file
            if info.kind is ServableKind.TASK and not info.inputs:
                raise CorkageError("a generative model cannot be tuned; corkage bench measures a language model")
            requests = read(metadata_of(subject.settings.name, info), as_given.replica.loaded.settings)
            samples = await prepare_samples(subject, as_given, requests, self._goal.tolerance)
        del as_given
        if any(sample.expected is None for sample in samples):
            found.notes.append("Its answers change from call to call, so they were not checked.")
        self._bench = Bench(samples, self._goal)
        if accuracy := subject.settings.accuracy:
            self._report(f"Trying the precisions that may keep {accuracy}")
            # If the accuracy cannot be measured, that is the error to give, and not that no trial has worked.
            async with subject.loaded({}):
                pass

        await self._in_process({})
        for placement in candidates.placements(subject, self._file, info.kind):
            await self._in_process(placement)
        if subject.server.config_path:
            found.why_not_batching = "the config file's settings stay as they are"
        elif info.kind is ServableKind.TASK:
            found.why_not_batching = "a task forms its own batches"
        elif subject.settings.dynamic_batching:
            found.notes.append("Its dynamic_batching was given, and stays as it is.")
        elif info.kind is not ServableKind.MODEL:
            found.why_not_batching = "a graph's models and handlers have settings of their own; tune each of them"
        else:
            has_fixed_batch = bool(self._file) and any(port.shape.sizes[:1] != [-1] for port in info.inputs)
            await self._try_batches(samples, {"batch_size": -1} if has_fixed_batch else {})

        found.offers = best_of(found.trials, self._goal.budget_ms)
        if info.is_streaming:
            found.notes.append("It streams its answers, so workers and transports were not tried.")
        elif found.offers and candidates.needs_servers(subject.server):
            await self._try_servers(found.offers)
        return found

    async def _try_batches(self, samples: list[KnownAnswer], opening: Candidate) -> None:
        """`opening` holds the settings that open a fixed batch, which only OpenVINO can do."""
        found, decoded = self._found, [sample.decoded for sample in samples]
        padding = await self._check_independence(samples, opening)
        if found.why_not_batching:
            return
        # A model file's settings as given come again among its placements.
        usable = [trial for trial in found.trials[bool(self._file) :] if trial.rate]
        usable = [trial for trial in usable if not opening or trial.settings["backend"] == "openvino"]
        for smaller in sorted(usable, key=lambda trial: -trial.rate)[:_MOST_BATCHED_PLACEMENTS]:
            placement = smaller.settings | opening
            last = await self._grow_batches(smaller, placement, candidates.batchings(decoded, padding))
            if padding and not last.is_right:
                padding, found.why_not_padding = None, last.objection
                await self._grow_batches(smaller, placement, candidates.batchings(decoded, None))

    async def _grow_batches(self, smaller: Trial, placement: Candidate, batchings: Iterable[Candidate]) -> Trial:
        """Stops where a batch no longer helps, since a larger one would only take long to try. Gives the last trial."""
        for batching in batchings:
            larger = await self._in_process(placement | batching)
            if larger.rate <= 1.1 * smaller.rate:
                break
            smaller = larger
        return larger

    async def _check_independence(self, samples: list[KnownAnswer], opening: Candidate) -> dict[str, Any] | None:
        """Notes why not to batch or pad, and gives the padding that works."""
        found, given = self._found, self._subject.settings
        decoded, padding = [sample.decoded for sample in samples], None
        try:
            if opening and (given.batch_size or given.shape):
                raise CorkageError("the batch is fixed by a flag")
            if any(sample.expected is None for sample in samples):
                raise CorkageError("answers that change from call to call cannot show that rows are independent")
            batching = next(candidates.batchings(decoded, None))
            async with self._subject.loaded(opening | batching | candidates.WITHOUT_ACCURACY) as loaded:
                check = Independence(loaded.replica.servable, decoded, self._goal.tolerance)
                if reason := await check.why_not_batch():
                    raise CorkageError(reason)
                padding = await check.zero_padding()
                # A model file's padding is checked as each trial loads it.
                if padding and not (self._file and given.verify != "off"):
                    found.why_not_padding = await check.why_not_pad(padding)
        except (CorkageError, ValueError) as error:
            found.why_not_batching = str(error)
        return None if found.why_not_padding else padding

    async def _try_servers(self, offers: Offers) -> None:
        finalists = [trial for trial in self._found.trials if any(each and each.trial is trial for each in offers)]
        tried = len(self._found.trials)
        for finalist in finalists:
            clients = max(_FEWEST_SERVED_CLIENTS, finalist.loads[-1]["concurrency"])
            for flags in candidates.server_flags(self._subject.server):
                trial = Trial(candidates.for_each_worker(finalist.settings, flags["workers"]), flags=flags)
                trial.accuracy = finalist.accuracy
                if any((each.settings, each.flags) == (trial.settings, flags) for each in self._found.trials):
                    continue
                try:
                    async with served(self._subject, trial.settings, flags) as target:
                        await self._bench.run(trial, target, clients)
                except CorkageError as error:
                    trial.objection = str(error)
                self._record(trial)
        self._found.offers = best_of(self._found.trials[tried:], self._goal.budget_ms)

    async def _in_process(self, candidate: Candidate) -> Trial:
        trial, is_rounded = Trial(candidate), False
        try:
            async with self._subject.loaded(candidate) as (replica, models, _):
                verification, description = replica.loaded.verification, replica.loaded.info.description
                trial.accuracy = replica.loaded.accuracy
                is_rounded = description.get("precision", "FP32") not in ("FP32", "FP64")
                await self._bench.run(trial, InProcess(replica.servable, models), self._saturating_clients(replica))
                if verification and verification.status == "differs":
                    trial.objection = trial.objection or f"other answers: {verification.reason}"
                # The server gives up batches or padding that it finds unsafe, and says why in its last warning.
                asked, served = replica.loaded.settings.dynamic_batching, replica.servable.batching
                if "dynamic_batching" in candidate and asked and (not served or served.padding != asked.padding):
                    trial.objection = trial.objection or replica.loaded.warnings[-1]
        except CorkageError as error:
            trial.objection = str(error)
        # A device's default precision may be too coarse for the tolerance, where its FP32 is not.
        exact = merged(candidate, candidates.IN_FP32)
        if is_rounded and self._may_set_precision and candidate not in ({}, exact) and not trial.measured:
            return await self._in_process(exact)
        self._record(trial)
        return trial

    def _saturating_clients(self, replica: Replica) -> int:
        """Enough for each slot to have a full batch running and another waiting."""
        servable, requests = replica.servable, 1
        if batching := servable.batching:
            rows = max(1, *(sample.decoded[0].shape[0] for sample in self._bench.samples))
            requests = max(1, batching.max_batch_size // rows // (2 if batching.padding else 1))
        return 2 * max(servable.slots * requests, usable_cores())

    def _record(self, trial: Trial) -> None:
        self._found.trials.append(trial)
        self._report(trial)
