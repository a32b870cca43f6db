"""Has the quicker precisions of each model with an accuracy tried while it serves in FP32, and then changes over."""

from collections.abc import Mapping
from functools import partial

from corkage.config.server_settings import ServerSettings
from corkage.lifecycle.climb import Climb
from corkage.lifecycle.loader import Loader
from corkage.lifecycle.reconciler import ModelReconciler
from corkage.runtime.threads import run_blocking
from corkage.verification.ladders import Ladder


class Climber:
    """It takes one model at a time, since each is being timed."""

    def __init__(
        self, server: ServerSettings, loader: Loader, models: Mapping[str, ModelReconciler], settle_seconds: float
    ) -> None:
        self._server, self._loader, self._models, self._settle_seconds = server, loader, models, settle_seconds
        self._memory, self._copies = loader.selector.memory, loader.selector.copies

    async def climb_forever(self) -> None:
        while await self._loader.awaits_ladder.wait():
            await self.settle()

    async def settle(self) -> None:
        """Returns once every model that is in memory serves in the precision that its accuracy leads to."""
        self._loader.awaits_ladder.clear()
        for load_id, basis in list(self._loader.bases.items()):
            if basis.ladder_file and not basis.ladder and load_id in self._loader.bases:
                basis.ladder = await self._usable(await self._memory.read(basis.ladder_file))
                if not basis.ladder:
                    basis.ladder, may_be_cached = await Climb(basis, self._server, self._copies).run()
                    # A lack of memory or the like may have passed by the next load.
                    if not basis.ladder.problem:
                        await self._memory.keep(basis.ladder_file, basis.ladder, on_disk=may_be_cached)
                await self._apply(load_id, basis.spec.settings.name, basis.ladder)

    async def _usable(self, known: Ladder | None) -> Ladder | None:
        """Another load of the same model may have had its turn meanwhile. A copy may have been deleted."""
        copy = known and known.chosen and known.chosen.copy
        return None if copy and not await run_blocking(partial(self._copies.find, copy)) else known

    async def _apply(self, load_id: int, name: str, ladder: Ladder) -> None:
        await (model := self._models[name]).tried()
        if ladder.chosen:
            await model.supersede(load_id, "slow", self._settle_seconds)
        elif (served := model.table.serving(load_id)) and served.loaded:
            loaded = served.loaded._replace(ladder=ladder)
            model.table.put(loaded.version, served._replace(loaded=loaded))
            model.applier.changed()
            self._loader.log.stays_in_fp32(loaded)
