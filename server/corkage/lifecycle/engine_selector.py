"""Goes down the ways to run a model, until one has loaded it and can be trusted with it."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.files import require_weights
from corkage.engines.onnx.model_info import OnnxModelInfo, read_onnx_info
from corkage.engines.openvino.precision import is_left_open
from corkage.engines.selection import Engine, EngineSelection, rank_engines, way_for_rungs
from corkage.errors import Declined, LoadError, UnreadableModel
from corkage.lifecycle.load_basis import CheckMemory, LoadBasis
from corkage.lifecycle.quantized_copies import QuantizedCopies
from corkage.runtime.threads import run_blocking
from corkage.servables.descriptions import ServableInfo
from corkage.servables.loading import ModelLoadSpec, OutputLabels
from corkage.serving.load_spec import files_of
from corkage.verification.cache_files import CacheFile, ModelContents
from corkage.verification.ladders import Ladder, ladder_file
from corkage.verification.load_probe import LoadProbe
from corkage.verification.verdicts import BatchObjection, Verdict, Verification, has_verdicts, verdict_file
from corkage.verification.verifier import is_the_reference

log = logging.getLogger(__name__)

_LAST_RESORTS = (Engine.LITERT, Engine.TENSORFLOW)


class Placed(NamedTuple):
    """A servable that the placement has built."""

    id: int
    info: ServableInfo
    verification: Verification | None = None
    basis: LoadBasis | None = None


class _WrongAnswers(Declined):
    """The answers differ from the reference's."""


class EngineSelector:
    """The engine is selected here once, and every process that serves the model is told the result."""

    def __init__(self, server: ServerSettings, place: Callable[[ModelLoadSpec], Awaitable[Placed]]) -> None:
        self._server, self._place = server, place
        self.probe, self.memory, self.copies = LoadProbe(), CheckMemory(), QuantizedCopies(server.cache_folder)
        # Reading a file takes twice its size in memory for a moment.
        self._reading = asyncio.Semaphore(2)

    async def onnx_info(self, path: Path, settings: ModelSettings) -> OnnxModelInfo | None:
        """Only an ONNX file has one."""
        if path.suffix.lower() != ".onnx":
            return None
        # On a machine with no verdicts yet, the probe process can start while a large file is being read.
        if settings.verify != "off" and await run_blocking(lambda: _is_large(path) and not has_verdicts(self._server)):
            await self.probe.start_early()
        async with self._reading:
            return await run_blocking(lambda: read_onnx_info(path))

    async def load(
        self,
        path: Path,
        onnx_info: OnnxModelInfo | None,
        labels: OutputLabels,
        recipe: object,
        settings: ModelSettings,
        *,
        probe_first: bool,
    ) -> Placed:
        """With `probe_first`, the model has to load in the probe process before any other loads it."""
        _require_measurable(settings)
        waiting = deque(await run_blocking(lambda: self._rank(path, onnx_info, settings)))
        tried: list[tuple[EngineSelection, LoadError]] = []
        while waiting:
            if not _is_worth_trying(way := waiting.popleft(), tried):
                continue
            way = way._replace(reason=str(tried[-1][1])) if tried else way
            try:
                placed = await self._load_safely(ModelLoadSpec(settings, path, way, labels, recipe), probe_first)
            except LoadError as error:
                # This provider's fallbacks are there for models that it cannot be trusted with, not for wrong settings.
                if way.engine is Engine.OPENVINO_PROVIDER and not isinstance(error, Declined):
                    raise
                tried.append((way, error.detached()))
                if isinstance(error, _WrongAnswers) and self._may_round_less(way, settings):
                    waiting.appendleft(way._replace(in_fp32=True))
            else:
                if tried:
                    log.info("%r goes to %s, because %s", settings.name, way, way.reason)
                return placed
        wrong = [way for way, error in tried if isinstance(error, _WrongAnswers)]
        if wrong and settings.verify == "warn":
            # The last is the one that rounds least.
            spec = ModelLoadSpec(settings, path, wrong[-1], labels, recipe)
            return await self._load_safely(spec, probe_first, may_differ=True)
        raise _failure([error for _, error in tried])

    def _rank(self, path: Path, onnx_info: OnnxModelInfo | None, settings: ModelSettings) -> list[EngineSelection]:
        require_weights(path, onnx_info.external_files if onnx_info else [])
        return rank_engines(path, onnx_info, settings)

    def _may_round_less(self, way: EngineSelection, settings: ModelSettings) -> bool:
        is_open = any(is_left_open(settings.plugin_config, device) for device in way.target.devices)
        return self._server.fast_precision and is_open and not (way.in_fp32 or settings.accuracy)

    async def _load_safely(self, spec: ModelLoadSpec, probe_first: bool, *, may_differ: bool = False) -> Placed:
        """Loads it in one way, and gives up the padding or the batches if they are not safe there."""
        warnings: list[str] = []
        files = await run_blocking(lambda: files_of(spec))
        verification, objection, verdict = await self._check(spec, probe_first, may_differ)
        while objection:
            warnings.append(f"it runs without {objection.setting}, because {objection.reason}")
            spec = spec._replace(settings=spec.settings.without(objection.setting))
            verification, objection, verdict = await self._check(spec, probe_first, may_differ)
        assert files
        basis = LoadBasis(spec, files, verdict)
        placed = (await self._on_a_rung(basis) if spec.settings.accuracy else None) or await self._place(spec)
        placed.info.warnings.extend(warnings)
        return placed._replace(verification=verification, basis=basis)

    async def _on_a_rung(self, basis: LoadBasis) -> Placed | None:
        """Places the model in the quickest precision that is known to keep its accuracy, if there is one."""
        safe, server = basis.spec, self._server
        basis.ladder_file = file = await run_blocking(lambda: ladder_file(safe, ModelContents(safe, server), server))
        basis.ladder, way = await self.memory.read(file), way_for_rungs(safe.selection)
        if not way:
            basis.ladder = Ladder(problem=f"{safe.selection} has no quicker precision")
        while way and basis.ladder and (chosen := basis.ladder.chosen):
            copy = await run_blocking(partial(self.copies.find, chosen.copy)) if chosen.copy else None
            if chosen.copy and not copy:
                # Its copy has been deleted from the cache, so the rungs are tried again.
                basis.ladder = None
                break
            spec = safe._replace(
                selection=way._replace(rung=chosen.rung, quantized_copy=copy, fast_decode=chosen.fast_decode)
            )
            try:
                placed = await self._place(spec)
            except LoadError as error:
                basis.ladder = basis.ladder.without_chosen(str(error))
            else:
                basis.spec = spec
                return placed
        return None

    async def _check(
        self, spec: ModelLoadSpec, probe_first: bool, may_differ: bool
    ) -> tuple[Verification, BatchObjection | None, tuple[Verdict, CacheFile[Verdict]] | None]:
        """Gives an objection only if it has to be heeded. Raises LoadError if this way must not be taken."""
        settings, way = spec.settings, spec.selection
        if settings.verify == "off" or (way.is_reference and not settings.dynamic_batching):
            # A model comes to a last resort only after trouble, so its file may well be damaged.
            if probe_first or way.engine in _LAST_RESORTS:
                await self.probe.try_model(spec, self._server)
            is_off = Verification("unchecked", reason="verify is off")
            return is_off if settings.verify == "off" else is_the_reference(way), None, None

        contents = await run_blocking(lambda: ModelContents(spec, self._server))
        kept = verdict_file(spec, contents, self._server)
        verdict = await self.memory.read(kept) or await self._verify(spec, contents, kept)
        verification, objection, declined, _ = verdict
        if declined:
            raise Declined(declined)
        if verification.status == "differs" and not may_differ:
            raise _WrongAnswers(str(verification.reason))
        is_heeded = objection and (objection.is_proven or settings.verify == "strict")
        return verification, objection if is_heeded else None, (verdict, kept)

    async def _verify(self, spec: ModelLoadSpec, contents: ModelContents, kept: CacheFile[Verdict]) -> Verdict:
        try:
            verdict, is_complete = await self.probe.verify(spec, self._server)
        except Declined as error:
            verdict, is_complete = Verdict(Verification("unchecked"), declined=str(error)), True
        # If the files have changed since they were hashed, the verdict may not match its name.
        if is_complete and await run_blocking(contents.are_unchanged):
            await run_blocking(lambda: kept.write(verdict))
        return verdict


def _require_measurable(settings: ModelSettings) -> None:
    if not (accuracy := settings.accuracy):
        return
    if (task := settings.task) and accuracy.measure not in (measures := task.kind.encoder.measures):
        if not measures:
            raise LoadError(f"accuracy does not apply to the task {task}, since no measure covers all of its answer")
        raise LoadError(f"accuracy: the task {task} takes {' or '.join(measures)}, and not {accuracy.measure}")
    if not settings.verify_inputs and (not task or task.takes_images):
        raise LoadError(
            "accuracy needs verify_inputs, since made-up inputs cannot show how exact real answers are. Give it "
            "files of real requests, or a folder of them"
        )


def _is_large(path: Path) -> bool:
    return path.stat().st_size > 2**24


def _is_worth_trying(way: EngineSelection, tried: list[tuple[EngineSelection, LoadError]]) -> bool:
    if way.engine is Engine.EVALUATOR:
        # It is so slow that it serves only a model which another engine could run, but not rightly.
        return any(_is_final(earlier, error) and isinstance(error, Declined) for earlier, error in tried)
    return way.in_fp32 or not any(
        (earlier.engine, earlier.target) == (way.engine, way.target) and _is_final(earlier, error)
        for earlier, error in tried
    )


def _is_final(way: EngineSelection, error: LoadError) -> bool:
    """An engine that only stepped back for a better one gets a second turn, if that one fails."""
    return not (way.may_decline and type(error) is Declined)


def _failure(errors: list[LoadError]) -> LoadError:
    reasons = list(dict.fromkeys(map(str, errors)))
    if any(isinstance(error, _WrongAnswers) for error in errors):
        advice = "No way that the settings allow gives the reference's answers. Leave out backend, target_device, "
        return LoadError("\n".join([*reasons, f"{advice}shapes or properties if you can, or else set verify to warn"]))
    is_unreadable = all(isinstance(error, UnreadableModel) for error in errors)
    return (UnreadableModel if is_unreadable else LoadError)("\n".join(reasons))
