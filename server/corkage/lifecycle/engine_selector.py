"""Goes down the ways to run a model, until one has loaded it and can be trusted with it."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.files import require_weights
from corkage.engines.onnx.model_info import OnnxModelInfo, read_onnx_info
from corkage.engines.openvino.precision import is_left_open
from corkage.engines.selection import Engine, EngineSelection, rank_engines
from corkage.errors import Declined, LoadError, UnreadableModel
from corkage.runtime.threads import run_blocking
from corkage.servables.descriptions import ServableInfo
from corkage.servables.loading import ModelLoadSpec, OutputLabels
from corkage.verification.load_probe import LoadProbe
from corkage.verification.verdicts import BatchObjection, Verdict, VerdictFile, Verification, has_verdicts
from corkage.verification.verifier import is_the_reference

log = logging.getLogger(__name__)

_LAST_RESORTS = (Engine.LITERT, Engine.TENSORFLOW)


class Placed(NamedTuple):
    """A servable that the placement has built."""

    id: int
    info: ServableInfo
    verification: Verification | None = None


class _WrongAnswers(Declined):
    """The answers differ from the reference's."""


class EngineSelector:
    """The engine is selected here once, and every process that serves the model is told the result."""

    def __init__(self, server: ServerSettings, place: Callable[[ModelLoadSpec], Awaitable[Placed]]) -> None:
        self._server, self._place = server, place
        self.probe = LoadProbe()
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
        return self._server.fast_precision and is_open and not way.in_fp32

    async def _load_safely(self, spec: ModelLoadSpec, probe_first: bool, *, may_differ: bool = False) -> Placed:
        """Loads it in one way, and gives up the padding or the batches if they are not safe there."""
        warnings: list[str] = []
        verification, objection = await self._check(spec, probe_first, may_differ)
        while objection:
            warnings.append(f"it runs without {objection.setting}, because {objection.reason}")
            spec = spec._replace(settings=spec.settings.without(objection.setting))
            verification, objection = await self._check(spec, probe_first, may_differ)
        placed = await self._place(spec)
        placed.info.warnings.extend(warnings)
        return placed._replace(verification=verification)

    async def _check(
        self, spec: ModelLoadSpec, probe_first: bool, may_differ: bool
    ) -> tuple[Verification, BatchObjection | None]:
        """Gives an objection only if it has to be heeded. Raises LoadError if this way must not be taken."""
        settings, way = spec.settings, spec.selection
        if settings.verify == "off" or (way.is_reference and not settings.dynamic_batching):
            # A model comes to a last resort only after trouble, so its file may well be damaged.
            if probe_first or way.engine in _LAST_RESORTS:
                await self.probe.try_model(spec, self._server)
            is_off = Verification("unchecked", reason="verify is off")
            return is_off if settings.verify == "off" else is_the_reference(way), None

        kept = await run_blocking(lambda: VerdictFile(spec.path, settings, way, self._server))
        verdict = await run_blocking(kept.read) or await self._verify(spec, kept)
        verification, objection, declined = verdict
        if declined:
            raise Declined(declined)
        if verification.status == "differs" and not may_differ:
            raise _WrongAnswers(str(verification.reason))
        is_heeded = objection and (objection.is_proven or settings.verify == "strict")
        return verification, objection if is_heeded else None

    async def _verify(self, spec: ModelLoadSpec, kept: VerdictFile) -> Verdict:
        try:
            verdict, is_complete = await self.probe.verify(spec, self._server)
        except Declined as error:
            verdict, is_complete = Verdict(Verification("unchecked"), declined=str(error)), True
        if is_complete:
            await run_blocking(lambda: kept.write(verdict))
        return verdict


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
