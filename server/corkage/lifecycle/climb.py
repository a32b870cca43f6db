"""Tries one model on each rung, in a process of its own, since an engine may crash on a quantised model."""

from functools import partial
from typing import TYPE_CHECKING

from corkage.config.server_settings import ServerSettings
from corkage.engines.openvino.precision import rungs_of
from corkage.engines.rungs import Rung
from corkage.engines.selection import way_for_rungs
from corkage.errors import LoadError
from corkage.lifecycle.load_basis import LoadBasis
from corkage.lifecycle.quantized_copies import QuantizedCopies
from corkage.runtime.children.child import ChildFailed, told
from corkage.runtime.children.hosts import HostProcess
from corkage.runtime.children.supervised import Supervised
from corkage.runtime.threads import run_blocking
from corkage.verification.cache_files import ModelContents
from corkage.verification.ladders import LEAST_GAIN, Ladder, TriedRung, ladder_file

if TYPE_CHECKING:
    from corkage.accuracy.ladder_host import LadderHost

# Beside a busy server, the process gets only a small share of the time.
_STEP_SECONDS = 3600
# It holds the reference, the model in FP32 and one rung, and an engine may keep the weights twice.
_COPIES_IN_MEMORY = 6


class Climb:
    def __init__(self, basis: LoadBasis, server: ServerSettings, copies: QuantizedCopies) -> None:
        way = way_for_rungs(basis.spec.selection)
        assert way
        self._basis, self._server, self._copies, self._way = basis, server, copies, way
        self._process = Supervised("the ladder", self._start)
        self._samples, self._may_decode_less, self._is_lasting = 0, False, True

    async def run(self) -> tuple[Ladder, bool]:
        """Also says whether the ladder depends only on the model and the machine, and so holds for the next start."""
        safe, server = self._basis.spec, self._server
        try:
            rungs = await run_blocking(lambda: rungs_of(self._way.target.devices[0]))
            tried = [
                TriedRung(rung, lack) if lack else await self._try(TriedRung(rung)) for rung, lack in rungs.items()
            ]
            tried += await self._with_fast_decode(tried) if self._may_decode_less else []
            now = await run_blocking(lambda: ladder_file(safe, ModelContents(safe, server), server))
        except LoadError as error:
            return Ladder(problem=str(error)), False
        except (ChildFailed, OSError) as failure:
            return Ladder(problem=f"the process that tries other precisions {told(failure)}"), False
        finally:
            await self._process.stop()
        if not self._basis.ladder_file or now.name != self._basis.ladder_file.name:
            return Ladder(problem="its files or its samples changed while other precisions were tried"), False
        return Ladder(tuple(tried), self._samples), self._is_lasting

    async def _with_fast_decode(self, tried: list[TriedRung]) -> list[TriedRung]:
        """Once the model is quick, decoding may be half of the work. The quickest rung that bears this will do."""
        more: list[TriedRung] = []
        for plain in sorted((each for each in tried if not each.objection), key=lambda each: -(each.speed or 0)):
            more.append(found := await self._try(TriedRung(plain.rung, copy=plain.copy, fast_decode=True)))
            if not found.objection:
                if (found.speed or 0) < LEAST_GAIN * (plain.speed or 0):
                    more[-1] = found._replace(objection="it is hardly faster than with whole images")
                break
        return more

    async def _start(self) -> "HostProcess[LadderHost]":
        if obstacle := await run_blocking(lambda: self._basis.why_not_read_again(_COPIES_IN_MEMORY)):
            raise LoadError(f"no other precision could be tried, as {obstacle}")
        child: HostProcess[LadderHost] = HostProcess("corkage.accuracy.ladder_host")
        child.lower_priority()
        with child.killed_on_failure():
            self._samples = await child.host(_STEP_SECONDS).load(self._basis.spec, self._server)
            self._may_decode_less = await child.host(_STEP_SECONDS).may_decode_less()
        return child

    async def _try(self, step: TriedRung) -> TriedRung:
        """Fills the step in. It raises only if the process cannot start."""
        host = (await self._process.running()).host(_STEP_SECONDS)
        way = self._way._replace(rung=step.rung, fast_decode=step.fast_decode)
        try:
            if step.rung is not Rung.STATIC_INT8 or step.copy:
                copy = await run_blocking(partial(self._copies.find, step.copy)) if step.copy else None
                return (await host.try_rung(way._replace(quantized_copy=copy)))._replace(copy=step.copy)
            may_cache = self._basis.spec.settings.allow_cache is not False
            draft = await run_blocking(lambda: self._copies.new_draft(may_cache=may_cache))
            try:
                await host.quantize(draft)
                if (tried := await host.try_rung(way._replace(quantized_copy=draft))).objection:
                    return tried
                return tried._replace(copy=await run_blocking(lambda: self._copies.keep(draft)))
            finally:
                self._copies.drop(draft)
        except LoadError as error:
            return step._replace(objection=str(error))
        except (ChildFailed, OSError) as failure:
            self._is_lasting = False
            return step._replace(objection=f"the process that tried it {told(failure)}")
