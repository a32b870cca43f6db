"""Loads and verifies a model in another process, since a damaged file or a made-up input can crash an engine."""

import asyncio
import pickle
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from corkage.config.server_settings import ServerSettings
from corkage.engines.files import every_file
from corkage.errors import LoadError, UnreadableModel
from corkage.runtime.children.channel import Message
from corkage.runtime.children.child import Child, ChildEnded
from corkage.runtime.threads import run_blocking
from corkage.tasks.loading import ModelLoadSpec
from corkage.verification.batches import rows_in_doubt
from corkage.verification.verdicts import CheckFailed, Verdict, Verification


class LoadProbe:
    """A child process that tries models before the server loads them.

    It is started on first use, kept for later models, and replaced after a crash.
    """

    def __init__(self) -> None:
        self._child: Child | None = None
        self._one_at_a_time = asyncio.Lock()
        self._has_low_priority = False

    def start_early(self) -> None:
        if not self._child:
            self._start()

    def _start(self) -> None:
        self._child = Child("corkage.verification.load_probe_host")
        if self._has_low_priority:
            self._child.lower_priority()

    async def try_model(self, spec: ModelLoadSpec, server: ServerSettings, timeout: float | None = None) -> None:
        """Raises LoadError unless the model loads and warms up."""
        async with self._loaded(spec, server, timeout or await run_blocking(lambda: _timeout(spec))):
            pass

    async def verify(self, spec: ModelLoadSpec, server: ServerSettings) -> tuple[Verdict, bool]:
        """Loads the model as `try_model` does, and then checks it. Each step gets the whole timeout.

        Also says whether every step came to its end. If not, the machine may be to blame, so the verdict is not kept.
        """
        timeout = await run_blocking(lambda: _timeout(spec))
        async with self._loaded(spec, server, timeout):
            try:
                verdict: Verdict | None = await self._call(timeout, "ask_reference")
            except (ChildEnded, CheckFailed) as failure:
                reason = _told(failure, "the reference")
                return Verdict(
                    _unchecked(reason), rows_in_doubt(reason) if spec.settings.dynamic_batching else None
                ), False
            try:
                verdict = verdict or await self._call(timeout, "compare")
            except (ChildEnded, CheckFailed) as failure:
                reason = _told(failure, "the model on made-up inputs")
                return Verdict(_unchecked(reason), declined=reason), False
            assert verdict
            if not spec.settings.dynamic_batching or verdict.declined:
                return verdict, True
            try:
                return verdict._replace(objection=await self._call(timeout, "check_batches")), True
            except (ChildEnded, CheckFailed) as failure:
                return verdict._replace(objection=rows_in_doubt(_told(failure, "made-up batches"))), False

    async def end_start(self) -> None:
        """Stops the process after start-up, to free its memory. Later ones run at a lower priority than serving."""
        async with self._one_at_a_time:
            await self.stop()
        self._has_low_priority = True

    async def stop(self) -> None:
        if self._child:
            self._child.kill("was stopped")
            await self._child.ended

    @asynccontextmanager
    async def _loaded(self, spec: ModelLoadSpec, server: ServerSettings, timeout: float) -> AsyncIterator[None]:
        async with self._one_at_a_time:
            # Check the process first, so that a model is not blamed for one that was killed while idle.
            if not await self._free():
                self._start()
            try:
                try:
                    await self._call(timeout, "load", spec, server)
                except ChildEnded as ending:
                    name = spec.path.name
                    raise UnreadableModel(f"{name} is probably damaged: a process that tried it {ending}") from None
                yield
            finally:
                await self._free()

    async def _free(self) -> bool:
        """Tells the process to free its last model. Returns False if no process is alive."""
        try:
            return self._child is not None and await self._call(60, "free") is None
        except ChildEnded:
            return False

    async def _call(self, timeout: float, step: str, *arguments: object) -> Any:
        assert self._child
        reply = await self._child.call(Message(pickle.dumps((step, arguments))), timeout)
        if isinstance(outcome := pickle.loads(reply.content), LoadError):
            raise outcome
        return outcome


def _told(failure: ChildEnded | CheckFailed, what: str) -> str:
    return f"the process that ran {what} {failure if isinstance(failure, ChildEnded) else f'failed: {failure}'}"


def _unchecked(reason: str) -> Verification:
    return Verification("unchecked", None, None, reason)


def _timeout(spec: ModelLoadSpec) -> float:
    """The timeout in seconds: a minute, plus a second for each megabyte of the model's files."""
    return 60 + sum(file.stat().st_size for file in every_file(spec.path, spec.external_files)) // 10**6
