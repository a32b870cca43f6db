"""Goes down a model's engines until one has loaded it and can be trusted with it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Generic, TypeVar

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.devices.targets import CPU
from corkage.engines.files import require_weights
from corkage.engines.inventory import find_target
from corkage.engines.onnx.model_info import OnnxModelInfo, read_onnx_info
from corkage.engines.selection import Engine, EngineSelection, rank_engines
from corkage.errors import Declined, LoadError, UnreadableModel
from corkage.repository.load_probe import LoadProbe, VerificationCutShort
from corkage.runtime.threads import run_blocking
from corkage.servables.loading import ModelLoadSpec, OutputLabels, TaskRecipe
from corkage.verification.reference import ONNX_RUNTIME, reference_name
from corkage.verification.verdicts import VerdictFile, Verification, has_verdicts

log = logging.getLogger(__name__)

# This is whatever the caller makes of a load spec: a servable, or a place in each worker.
Built = TypeVar("Built")

STRICT_REFUSAL = "verify is strict, and "
# Loading a model while it is being verified shortens a start by a fifth, and takes memory for a third copy.
_LOADED_MEANWHILE_BELOW_BYTES = 2**27


class EngineSelector(Generic[Built]):
    """The engine is selected here once, and every process that serves the model is told the result."""

    def __init__(
        self,
        server: ServerSettings,
        build: Callable[[ModelLoadSpec], Awaitable[Built]],
        discard: Callable[[Built], Awaitable[None]],
    ) -> None:
        self._server, self._build, self._discard = server, build, discard
        self.probe = LoadProbe()
        # Reading a file takes twice its size in memory for a moment.
        self._reading = asyncio.Semaphore(2)

    async def onnx_info(self, path: Path, settings: ModelSettings) -> OnnxModelInfo | None:
        """Only an ONNX file has one."""
        if path.suffix.lower() != ".onnx":
            return None
        # On a machine with no verdicts yet, the probe process can start while a large file is being read.
        if settings.verify != "off" and await run_blocking(lambda: _is_large(path) and not has_verdicts(self._server)):
            self.probe.start_early()
        async with self._reading:
            return await run_blocking(lambda: read_onnx_info(path))

    async def load(
        self,
        path: Path,
        onnx_info: OnnxModelInfo | None,
        labels: OutputLabels,
        recipe: TaskRecipe | None,
        settings: ModelSettings,
        *,
        probe_first: bool,
    ) -> tuple[Built, Verification]:
        """With `probe_first`, the model has to load in the probe process before any other loads it."""
        selections = await run_blocking(lambda: self._rank(path, onnx_info, settings))
        errors: list[LoadError] = []
        refusing: set[Engine] = set()
        for ranked in selections:
            if ranked.engine in refusing:
                continue
            selection = ranked._replace(reason=str(errors[-1])) if errors else ranked
            try:
                loaded = await self._load_on(ModelLoadSpec(settings, path, selection, labels, recipe), probe_first)
            except Declined as error:
                errors.append(error.detached())
            except LoadError as error:
                # This provider's fallbacks are there for models that it cannot be trusted with, not for wrong settings.
                if selection.engine is Engine.OPENVINO_PROVIDER:
                    raise
                errors.append(error.detached())
                refusing.add(selection.engine)
            else:
                if errors:
                    platform = "OpenVINO" if selection.engine is Engine.OPENVINO else "ONNX Runtime"
                    log.info("%r goes to %s, because %s", settings.name, platform, selection.reason)
                return loaded
        failures = [error for error in errors if not isinstance(error, Declined)]
        kind = UnreadableModel if all(isinstance(error, UnreadableModel) for error in failures) else LoadError
        raise kind("\n".join(dict.fromkeys(map(str, failures))))

    def _rank(self, path: Path, onnx_info: OnnxModelInfo | None, settings: ModelSettings) -> list[EngineSelection]:
        require_weights(path, onnx_info.external_files if onnx_info else [])
        return rank_engines(path, onnx_info, settings, self._server.cores_per_worker)

    async def _load_on(self, spec: ModelLoadSpec, probe_first: bool) -> tuple[Built, Verification]:
        settings, is_reference = spec.settings, spec.selection.engine is Engine.CPU_PROVIDER
        if settings.verify == "off" or (is_reference and not settings.dynamic_batching):
            if probe_first:
                await self.probe.try_model(spec, self._server)
            reason = "verify is off" if settings.verify == "off" else f"{ONNX_RUNTIME} is the reference itself"
            return await self._build(spec), Verification("unchecked", None, None, reason)

        kept = await run_blocking(lambda: VerdictFile(spec.path, settings, spec.selection, self._server))
        verdict = await run_blocking(kept.read)
        # A GPU takes so long to compile that the server should find the probe's work in the cache.
        may_overlap = not probe_first and find_target(settings.target_device) == CPU
        if verdict is None and may_overlap and kept.total_bytes < _LOADED_MEANWHILE_BELOW_BYTES:
            return await self._verify_and_build(spec, kept)
        verification = _accepted(verdict or await self._verify(spec, kept, self._server), settings)
        return await self._build(spec), verification

    async def _verify_and_build(self, spec: ModelLoadSpec, kept: VerdictFile) -> tuple[Built, Verification]:
        # OpenVINO does not keep two processes from writing one cache file.
        verifying = asyncio.create_task(self._verify(spec, kept, self._server.model_copy(update={"cache_dir": None})))
        try:
            built = await self._build(spec)
        except BaseException:
            verifying.cancel()
            await asyncio.gather(verifying, return_exceptions=True)
            raise
        try:
            return built, _accepted(await verifying, spec.settings)
        except BaseException:
            await self._discard(built)
            raise

    async def _verify(self, spec: ModelLoadSpec, kept: VerdictFile, server: ServerSettings) -> Verification | Declined:
        verdict: Verification | Declined
        try:
            verdict = await self.probe.verify(spec, server)
        except Declined as error:
            verdict = error.detached()
        except VerificationCutShort as error:
            return Verification("unchecked", reference_name(spec.selection.onnx_info), None, str(error))
        await run_blocking(lambda: kept.write(verdict))
        return verdict


def _is_large(path: Path) -> bool:
    return path.stat().st_size > 2**24


def _accepted(verdict: Verification | Declined, settings: ModelSettings) -> Verification:
    if isinstance(verdict, Declined):
        raise verdict
    if verdict.status == "differs" and settings.verify == "strict":
        raise LoadError(f"{STRICT_REFUSAL}{verdict.reason}")
    return verdict
