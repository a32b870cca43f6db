"""Which models are in memory: it wakes those that are called, and puts idle and surplus ones to sleep."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress

from corkage.lifecycle.reconciler import ModelReconciler
from corkage.serving.load_spec import Placement, Usage

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
# Models wake one by one, so that each pushes out what is least used just then. A slow one holds the next up this long.
_LONGEST_TURN_SECONDS = 2
# If every loaded model is busy for this long, the limit gives way. Waiting on could starve a caller for good.
_ROOM_WAIT_SECONDS, _ROOM_CHECK_SECONDS = 10, 0.02
# A model beyond the limit stays for this long after a call, or its next caller would have to wait all over again.
_SURPLUS_SECONDS = 10


class Residency:
    def __init__(
        self,
        models: Mapping[str, ModelReconciler],
        placement: Placement,
        most_loaded: int | None,
        settle_seconds: float,
    ) -> None:
        self._models, self._placement, self._settle_seconds = models, placement, settle_seconds
        self._most_loaded = most_loaded
        self._waking: dict[str, asyncio.Task[None]] = {}
        # A running graph counts against the limit and cannot be freed, so its models must not wait for room.
        self._called_by_graphs: set[str] = set()
        self._turn = asyncio.Lock()
        self._usage: Mapping[str, Usage] = {}

    @property
    def has_on_demand_models(self) -> bool:
        return any(map(_is_on_demand, self._models.values()))

    async def wake(self, name: str, *, for_graph: bool = False) -> None:
        """Returns once the model has been tried. Callers share that attempt, and one who leaves abandons nothing."""
        if for_graph:
            self._called_by_graphs.add(name)
        if name not in self._waking:
            self._waking[name] = asyncio.create_task(self._wake(self._models[name]))
        await asyncio.shield(self._waking[name])

    async def free_unused_forever(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_SECONDS)
            if self._surplus() > 0 or any(map(self._has_been_idle, self._models.values())):
                for model in await self._unused():
                    if self._has_been_idle(model):
                        self._put_to_sleep(model, "idle")
                    elif (
                        self._surplus() > 0 and self._may_make_room(model) and self._idle_for(model) > _SURPLUS_SECONDS
                    ):
                        self._put_to_sleep(model, "limit")

    async def close(self) -> None:
        for task in (tasks := list(self._waking.values())):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _wake(self, model: ModelReconciler) -> None:
        try:
            if model.is_awake:
                model.wake(self._settle_seconds)
            elif model.table.served or model.table.due_for_retry():
                await self._wake_in_turn(model)
            await model.tried()
            if not model.table.served and model.table.settings and model.table.settings.may_sleep:
                model.sleep()
        finally:
            del self._waking[model.name]
            self._called_by_graphs.discard(model.name)

    async def _wake_in_turn(self, model: ModelReconciler) -> None:
        if not self._most_loaded or not _is_on_demand(model):
            return model.wake(self._settle_seconds)
        deadline = time.monotonic() + _ROOM_WAIT_SECONDS
        while True:
            async with self._turn:
                has_room = await self._make_room()
                if has_room or model.name in self._called_by_graphs or time.monotonic() > deadline:
                    if not has_room and model.name not in self._called_by_graphs:
                        log.warning("Loading %r beyond --max_loaded_models, since all the others are busy", model.name)
                    model.wake(self._settle_seconds)
                    with suppress(TimeoutError):
                        await asyncio.wait_for(model.tried(), _LONGEST_TURN_SECONDS)
                    return None
            await asyncio.sleep(_ROOM_CHECK_SECONDS)

    async def _make_room(self) -> bool:
        while self._surplus() >= 0:
            if not (model := next(filter(self._may_make_room, await self._unused()), None)):
                return self._surplus() < 0
            if self._surplus() >= 0:
                self._put_to_sleep(model, "limit")
                await model.finished()
        return True

    def _may_make_room(self, model: ModelReconciler) -> bool:
        """One that could not be loaded again goes only if all the others are like it."""
        if not _is_on_demand(model):
            return False
        return not model.is_irreplaceable or all(each.is_irreplaceable for each in self._counted())

    def _counted(self) -> list[ModelReconciler]:
        return [model for model in self._models.values() if model.is_awake and _is_on_demand(model)]

    def _surplus(self) -> int:
        """How many more on-demand models are in memory than may be."""
        return len(self._counted()) - self._most_loaded if self._most_loaded else -1

    async def _unused(self) -> list[ModelReconciler]:
        """The models that could sleep now, the least recently used first."""
        self._usage = usage = await self._placement.usage()
        unused = [
            model
            for name, model in self._models.items()
            if model.is_awake and not (model.is_changing or name in self._waking or usage.get(name, Usage()).is_busy)
        ]
        return sorted(unused, key=lambda model: usage.get(model.name, Usage()).last_used)

    def _has_been_idle(self, model: ModelReconciler) -> bool:
        table = model.table
        if not (table.settings and table.settings.idle_unload_seconds and table.is_resident) or model.is_irreplaceable:
            return False
        return self._idle_for(model) >= table.settings.idle_unload_seconds

    def _idle_for(self, model: ModelReconciler) -> float:
        """This overstates the time if the model has been called since its usage was last asked for."""
        return time.monotonic() - self._usage.get(model.name, Usage()).last_used

    def _put_to_sleep(self, model: ModelReconciler, reason: str) -> None:
        if model.table.is_resident:
            model.table.events[f"evictions_{reason}"] += 1
            log.info("Freeing %r, %s", model.name, "which is idle" if reason == "idle" else "to make room")
        model.sleep()


def _is_on_demand(model: ModelReconciler) -> bool:
    return bool(model.table.settings and model.table.settings.load == "on_demand")
