"""Loads and verifies a model in another process, since a damaged file or a made-up input can crash an engine."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING

from corkage.config.server_settings import ServerSettings
from corkage.errors import UnreadableModel
from corkage.runtime.children.child import ChildEnded, ChildFailed
from corkage.runtime.children.hosts import HostProcess
from corkage.runtime.children.supervised import Supervised
from corkage.runtime.threads import run_blocking
from corkage.servables.loading import ModelLoadSpec
from corkage.verification.batches import rows_in_doubt
from corkage.verification.verdicts import Verdict, Verification
from corkage.verification.verifier import bytes_on_disk

if TYPE_CHECKING:
    from corkage.verification.load_probe_host import LoadProbeHost


class LoadProbe:
    """A child process that tries models before the server loads them.

    It is started on first use, kept for later models, and replaced after a crash.
    """

    def __init__(self) -> None:
        self._process = Supervised("the load probe", self._start)
        self._one_at_a_time = asyncio.Lock()
        self._has_low_priority = False

    async def start_early(self) -> None:
        await self._process.running()

    async def _start(self) -> "HostProcess[LoadProbeHost]":
        child: HostProcess[LoadProbeHost] = HostProcess("corkage.verification.load_probe_host")
        if self._has_low_priority:
            child.lower_priority()
        return child

    async def try_model(self, spec: ModelLoadSpec, server: ServerSettings, timeout: float | None = None) -> None:
        """Raises LoadError unless the model loads and warms up."""
        async with self._loaded(spec, server, timeout):
            pass

    async def verify(self, spec: ModelLoadSpec, server: ServerSettings) -> tuple[Verdict, bool]:
        """Loads the model as `try_model` does, and then checks it. Each step gets the whole timeout.

        Also says whether every step came to its end. If not, the machine may be to blame, so the verdict is not kept.
        """
        has_batches = bool(spec.settings.dynamic_batching)
        async with self._loaded(spec, server) as host:
            try:
                verdict = await host.ask_reference()
            except ChildFailed as failure:
                reason = f"the process that ran the reference {failure}"
                doubt = rows_in_doubt(reason) if has_batches else None
                return Verdict(Verification("unchecked", reason=reason), doubt), False
            try:
                verdict = (verdict or await host.compare())._replace(judged_in=await host.judged_in())
            except ChildFailed as failure:
                reason = f"the process that ran the model on made-up inputs {failure}"
                return Verdict(Verification("unchecked", reason=reason), declined=reason), False
            if not has_batches or verdict.declined:
                return verdict, True
            try:
                return verdict._replace(objection=await host.check_batches()), True
            except ChildFailed as failure:
                doubt = rows_in_doubt(f"the process that ran made-up batches {failure}")
                return verdict._replace(objection=doubt), False

    async def end_start(self) -> None:
        """Stops the process after start-up, to free its memory. Later ones run at a lower priority than serving."""
        async with self._one_at_a_time:
            await self.stop()
        self._has_low_priority = True

    async def stop(self) -> None:
        await self._process.stop()

    @asynccontextmanager
    async def _loaded(
        self, spec: ModelLoadSpec, server: ServerSettings, timeout: float | None = None
    ) -> AsyncIterator["LoadProbeHost"]:
        # By default each step gets a minute, plus a second for each megabyte of the model's files.
        timeout = timeout or 60 + await run_blocking(lambda: bytes_on_disk(spec)) // 10**6
        async with self._one_at_a_time:
            # This shows whether the process is there, so that a model is not blamed for one that was killed while idle.
            await self._free()
            host = (await self._process.running()).host(timeout)
            try:
                try:
                    await host.load(spec, server)
                except ChildEnded as ending:
                    name = spec.path.name
                    raise UnreadableModel(f"{name} is probably damaged: a process that tried it {ending}") from None
                yield host
            finally:
                await self._free()

    async def _free(self) -> None:
        if child := self._process.alive:
            with suppress(ChildEnded):
                await child.host(60).free()
