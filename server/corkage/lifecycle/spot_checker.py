"""Has picked live answers compared with the reference's, and moves a model that is found out to its next safe way."""

import asyncio
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from corkage.accuracy.spot_check import SpotCheck
from corkage.config.server_settings import ServerSettings
from corkage.errors import LoadError
from corkage.lifecycle.load_basis import LoadBasis
from corkage.lifecycle.loader import Loader
from corkage.lifecycle.reconciler import ModelReconciler
from corkage.lifecycle.reference_process import ReferenceProcess
from corkage.serving.load_spec import Placement
from corkage.serving.observers import Answered
from corkage.serving.records import LoadedVersion
from corkage.verification.agreement import Agreement, by_output
from corkage.verification.exactness import figure_of, in_words, shortfall
from corkage.verification.spot_tally import SpotTally
from corkage.verification.verdicts import BatchObjection, Verification

log = logging.getLogger(__name__)

_COLLECT_SECONDS = 0.25
# Starting the process and loading a reference costs far more than a check. So usual answers wait for company.
_URGENT_PAUSE_SECONDS, _USUAL_PAUSE_SECONDS, _LINGER_SECONDS = 5, 60, 1
_MOST_WAITING, _MOST_BYTES = 64, 2**26
# An accuracy's share of top classes is judged over this many of the latest answers.
_RECENT = 500


@dataclass
class _Watched:
    """One load of one version."""

    model: ModelReconciler
    basis: LoadBasis
    waiting: deque[Answered] = field(default_factory=deque)
    # These are by the hash of their request, the latest last.
    recent: dict[bytes, tuple[Agreement, ...]] = field(default_factory=dict)

    def note(self, found: SpotCheck) -> None:
        self.recent[found.request_hash] = self.recent.pop(found.request_hash, found.outputs)
        if len(self.recent) > _RECENT:
            del self.recent[next(iter(self.recent))]

    def recent_outputs(self) -> list[Agreement]:
        return by_output(each for outputs in self.recent.values() for each in outputs)


class SpotChecker:
    def __init__(
        self,
        server: ServerSettings,
        loader: Loader,
        models: Mapping[str, ModelReconciler],
        placement: Placement,
        settle_seconds: float,
    ) -> None:
        self._loader, self._models, self._placement = loader, models, placement
        self._process, self._settle_seconds = ReferenceProcess(server), settle_seconds
        # These are by the id of their load, in the order of their turns.
        self._watched: dict[int, _Watched] = {}
        self._due_at, self._idle_since = math.inf, -math.inf

    async def collect_forever(self) -> None:
        while True:
            await asyncio.sleep(_COLLECT_SECONDS)
            picks = await self._placement.picked_answers() if self._loader.bases else []
            self._watched = {key: each for key, each in self._watched.items() if key in self._loader.bases}
            held = sum(answered.size for each in self._watched.values() for answered in each.waiting) if picks else 0
            for load_id, answered, is_urgent in picks:
                if not (basis := self._loader.bases.get(load_id)):
                    continue
                watched = self._watched.setdefault(load_id, _Watched(self._models[basis.spec.settings.name], basis))
                if len(watched.waiting) < _MOST_WAITING and (held := held + answered.size) <= _MOST_BYTES:
                    watched.waiting.append(answered)
                    is_soon = is_urgent or held > _MOST_BYTES / 4
                    pause = _URGENT_PAUSE_SECONDS if is_soon else _USUAL_PAUSE_SECONDS
                    self._due_at = min(self._due_at, self._idle_since + pause)
            del picks

    async def check_forever(self) -> None:
        while True:
            await asyncio.sleep(_COLLECT_SECONDS)
            if time.monotonic() < self._due_at:
                continue
            try:
                while await self._next_turn():
                    pass
            finally:
                self._due_at, self._idle_since = math.inf, time.monotonic()
                await self._process.end()

    async def _next_turn(self) -> bool:
        """Checks what one model has waiting. Gives False if no answer waits, or comes within a moment."""
        deadline = time.monotonic() + _LINGER_SECONDS
        while (load_id := next((key for key, each in self._watched.items() if each.waiting), None)) is None:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(_COLLECT_SECONDS)
        await self._check_waiting(load_id)
        return True

    async def _check_waiting(self, load_id: int) -> None:
        watched = self._watched[load_id] = self._watched.pop(load_id)
        for _ in range(len(watched.waiting)):
            if not (served := watched.model.table.serving(load_id)) or not served.loaded or served.superseded_as:
                return watched.waiting.clear()
            try:
                found = await self._process.check(served.loaded, watched.basis, watched.waiting.popleft())
            except LoadError as error:
                self._count(watched, served.loaded, SpotCheck("skipped", reason=str(error)), 1 + len(watched.waiting))
                return watched.waiting.clear()
            found = self._with_recent(watched, found)
            self._count(watched, served.loaded, found)
            if found.outcome == "different":
                await self._step_back(watched, served.loaded, found)
        return None

    def _with_recent(self, watched: _Watched, found: SpotCheck) -> SpotCheck:
        """Answers that each pass may together still miss a share of top classes."""
        if found.outcome != "same":
            return found
        watched.note(found)
        accuracy = watched.basis.accuracy_in_force
        if accuracy and (missed := shortfall(accuracy, watched.recent_outputs(), allows_for_chance=True)):
            return SpotCheck("different", found.outputs, f"on {len(watched.recent)} live requests, {missed}")
        return found

    def _count(self, watched: _Watched, loaded: LoadedVersion, found: SpotCheck, times: int = 1) -> None:
        table, spec = watched.model.table, watched.basis.spec
        if not table.serving(loaded.id):
            return
        tally = table.spot_checks.get(loaded.version, SpotTally())
        if found.outcome == "skipped":
            if found.reason != tally.last_skipped_because:
                log.info("A spot check of %r was skipped: %s", spec.settings.name, found.reason)
            tally = replace(tally, last_skipped_because=found.reason)
        elif found.outcome == "different":
            way = (loaded.ladder and loaded.ladder.chosen) or found.blames or spec.selection
            finding = f"with {way} its answers differed from the reference's: {found.reason}"
            tally = replace(tally, largest_difference=None, exactness=None, last_finding=finding)
        elif recent := watched.recent_outputs():
            largest = max(each.worst.share for each in recent)
            accuracy = watched.basis.accuracy_in_force
            figure = figure_of(accuracy, recent) if accuracy else None
            tally = replace(
                tally,
                largest_difference=float(f"{largest:.2g}") if math.isfinite(largest) else None,
                exactness=in_words(accuracy, figure) if accuracy and figure is not None else None,
            )
        table.spot_checks[loaded.version] = replace(tally, outcomes=tally.outcomes + Counter({found.outcome: times}))
        watched.model.applier.changed()

    async def _step_back(self, watched: _Watched, loaded: LoadedVersion, found: SpotCheck) -> None:
        """It changes what is on record, so that this load and every later one pass the way over."""
        basis, memory, way = watched.basis, self._loader.selector.memory, watched.basis.spec.selection
        if way.rung and basis.ladder and basis.ladder_file:
            await memory.keep(basis.ladder_file, basis.ladder.without_chosen(found.reason))
        elif basis.verdict:
            verdict, file = basis.verdict
            if verdict.verification.status == "differs":
                # Its owner has chosen to serve it all the same.
                return
            if found.blames:
                objection = BatchObjection(found.blames, True, f"an answer was right only alone: {found.reason}")
                verdict = verdict._replace(objection=objection)
            else:
                reference = verdict.verification.reference
                reason = f"{loaded.info.platform} and {reference} disagree: {found.reason}"
                verdict = verdict._replace(verification=Verification("differs", reference, None, reason))
            await memory.keep(file, verdict)
        log.warning("A spot check of %r version %d has failed: %s", loaded.settings.name, loaded.version, found.reason)
        await watched.model.supersede(loaded.id, "wrong", self._settle_seconds)
