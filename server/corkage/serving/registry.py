"""The servables of one process, and leases on them. It is used only from the event loop."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator

from corkage.config.server_settings import ServerSettings
from corkage.errors import NotKnown, NotLoaded, QueueFull, QueueTimeout
from corkage.runtime.threads import run_blocking
from corkage.servables.descriptions import ServableInfo, describe_servable
from corkage.servables.graphs.description import ModelCall
from corkage.servables.python.protocol import AnswerHandler
from corkage.serving.load_spec import LoadSpec, Usage, build_servable, files_of
from corkage.serving.records import LoadedVersion, ModelRecord, Records
from corkage.serving.replica import Replica
from corkage.serving.resolution import resolve
from corkage.serving.sampler import PickedAnswer, Sampler
from corkage.serving.shadow import Shadow, ShadowPart
from corkage.telemetry.counters import NO_VERSION, Counters
from corkage.telemetry.shadow_tally import ShadowTally

# This holds the version that a stream has got, for each name and version as the client spelled them.
Choices = dict[tuple[str, str], int]


class ModelRegistry:
    """The placement within one process. It builds what it is told to, and finds the replica for each request."""

    # It takes a name and whether a graph or a handler calls, and returns once the records show how the load went.
    wake: Callable[[str, bool], Awaitable[None]]
    answer_handler: AnswerHandler

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self.records: dict[str, ModelRecord] = {}
        # These are by name and version, and so last across reloads.
        self.counters: defaultdict[tuple[str, int], Counters] = defaultdict(Counters)
        self._replicas: dict[int, Replica] = {}
        self._freeing: set[Replica] = set()
        self._shadows: dict[str, Shadow] = {}
        self._closing_shadows: set[asyncio.Task[None]] = set()
        # These have looked at an answer since their picks were last collected.
        self._busy_samplers: set[Sampler] = set()
        # This counts the callers that wait for each name to wake.
        self._waiting: Counter[str] = Counter()
        # Each is resolved when another of that name's versions is in memory.
        self._arrivals: dict[str, asyncio.Future[None]] = {}
        self._is_closing = False

    async def acquire(
        self, name: str, version: str = "", choices: Choices | None = None, timeout: int = 0, for_graph: bool = False
    ) -> Replica:
        """Leases a version, which is not unloaded until the lease ends.

        It waits for a model that sleeps, for at most `timeout` microseconds unless that is 0.
        """
        choices = {} if choices is None else choices
        loaded = self._look_up(name, version, choices, may_wake=True)
        if not (loaded and loaded.is_resident) or loaded.undescribed_models:
            started = time.monotonic()
            try:
                async with asyncio.timeout(timeout / 1e6 or None):
                    loaded = await self._wait_for(name, version, choices, for_graph)
            except TimeoutError:
                text = f"Request timeout expired - it waited {timeout} microseconds for {name!r} to load"
                raise QueueTimeout(text) from None
            finally:
                self.counters[name, NO_VERSION].awaited_load.add(time.monotonic() - started)
        return self._replicas[loaded.id].lease()

    def at_hand(self, name: str, version: str) -> Replica | None:
        """What `acquire` would give without waiting, and with no lease on it. Weights are drawn anew at each call."""
        loaded = self._look_up(name, version, {}, may_wake=True)
        return self.replica_of(loaded) if loaded and not loaded.undescribed_models else None

    def has_weights(self, name: str) -> bool:
        return name in self.records and bool(self.records[name].routes.weights)

    async def describe(self, name: str, version: str = "", for_graph: bool = False) -> LoadedVersion:
        """Looks a version up without keeping it from being unloaded. One that has never been loaded is loaded."""
        return await self._wait_for(name, version, None, for_graph)

    def replica_of(self, loaded: LoadedVersion) -> Replica | None:
        return self._replicas[loaded.id] if loaded.is_resident else None

    def _look_up(self, name: str, version: str, choices: Choices | None, *, may_wake: bool) -> LoadedVersion | None:
        """Only an inference has `choices`. This gives None if just a load can tell what the version is."""
        try:
            if choices and (chosen := choices.get((name, version))) and self._may_stay_on(name, chosen):
                number = resolve(self.records, name, str(chosen))
            else:
                number = resolve(self.records, name, version, by_weight=choices is not None)
        except NotLoaded:
            # When a sleeping model has failed to load, only a call has it tried again.
            if may_wake and self.records[name].is_asleep:
                return None
            raise
        if choices is not None:
            choices[name, version] = number
        return self.records[name].versions.get(number)

    def _may_stay_on(self, name: str, version: int) -> bool:
        """A version that has become the shadow answers only those who ask for it anew."""
        return version in self.records[name].offered and version != self.records[name].routes.shadow

    async def _wait_for(self, name: str, version: str, choices: Choices | None, for_graph: bool) -> LoadedVersion:
        """Returns once the version's ports are known, and for an inference, once it is in memory."""
        has_woken, described = False, set[tuple[str, str]]()
        while True:
            loaded = self._look_up(name, version, choices, may_wake=not has_woken)
            if loaded and (models := set(loaded.undescribed_models) - described):
                described.add(model := min(models))
                await self._describe_for(name, *model)
            elif loaded and (loaded.is_resident or choices is None):
                return loaded
            else:
                has_woken = await self._wait_for_wake(name, for_graph)

    async def _describe_for(self, graph: str, name: str, version: str) -> None:
        try:
            await self._wait_for(name, version, None, for_graph=True)
        except (NotKnown, NotLoaded) as error:
            raise NotLoaded(f"Pipeline is not loaded yet - {graph!r} has lost a model: {error}") from None

    async def _wait_for_wake(self, name: str, for_graph: bool) -> bool:
        """Gives False if it ends early because one version is there, so that a slow shadow or canary delays nobody."""
        if self._is_closing:
            raise NotLoaded(f"{name!r} is not in memory, and the server is stopping")
        if self._waiting[name] >= (most := max(1, self.records[name].most_waiting)):
            raise QueueFull(f"Exceeds maximum queue size - {most} requests wait for {name!r} to load (max_queue_size)")
        self._waiting[name] += 1
        arrival = self._arrivals.setdefault(name, asyncio.get_running_loop().create_future())
        waking = asyncio.ensure_future(self.wake(name, for_graph))
        try:
            await asyncio.wait([waking, arrival], return_when=asyncio.FIRST_COMPLETED)
            if waking.done():
                waking.result()
            return waking.done()
        finally:
            waking.cancel()
            self._waiting[name] -= 1

    async def load(self, load_id: int, spec: LoadSpec) -> ServableInfo:
        loaded_from = await run_blocking(lambda: files_of(spec))
        servable = await build_servable(spec, self._settings, self.answer_handler)
        self._replicas[load_id] = Replica(servable, spec, loaded_from)
        return await run_blocking(lambda: describe_servable(servable))

    def publish(self, changes: Records) -> None:
        # A load can finish while the models are being freed, and must not start a shadow or take requests then.
        if self._is_closing:
            return
        for name, record in changes.items():
            before = self.records.get(name, record).resident
            if len(record.resident) > len(before) and (arrival := self._arrivals.pop(name, None)):
                arrival.set_result(None)
            for loaded in before:
                if replica := self._replicas.get(loaded.id):
                    replica.is_published = False
            self.records[name] = record
            for loaded in record.resident:
                replica = self._replicas[loaded.id]
                if loaded.is_spot_checked and not hasattr(replica, "loaded"):
                    replica.observers.add(self._sampler_for(loaded))
                replica.loaded, replica.is_published = loaded, True
                replica.counters = self.counters[name, loaded.version]
                replica.counters.sources.add(replica)
                replica.servable.count_into(replica.counters)
            self._place_shadow(name, record)

    def _sampler_for(self, loaded: LoadedVersion) -> Sampler:
        is_new, has_rows = loaded.earlier_id is None, bool(loaded.info.batching)
        return Sampler(loaded.id, self._note_look, self._settings.workers, is_new=is_new, has_rows=has_rows)

    def _note_look(self, sampler: Sampler, is_last: bool) -> None:
        self._busy_samplers.add(sampler)
        if is_last and (replica := self._replicas.get(sampler.load_id)):
            replica.observers.discard(sampler)

    async def picked_answers(self) -> list[PickedAnswer]:
        samplers, self._busy_samplers = self._busy_samplers, set()
        for sampler in samplers:
            if replica := self._replicas.get(sampler.load_id):
                replica.observers.add(sampler)
        return [picked for sampler in samplers for picked in sampler.collect()]

    def _place_shadow(self, name: str, record: ModelRecord) -> None:
        wanted = record.versions.get(record.routes.shadow or NO_VERSION)
        if wanted and not (wanted.is_resident and wanted.can_be_shadow):
            wanted = None
        if name in self._shadows and not (wanted and wanted.id == self._shadows[name].load_id):
            self._closing_shadows.add(closing := asyncio.create_task(self._shadows.pop(name).close()))
            closing.add_done_callback(self._closing_shadows.discard)
        if wanted and name not in self._shadows:
            call = ModelCall(name, str(wanted.version))
            counters = self.counters[name, wanted.version]
            if not counters.shadow or counters.shadow.load_id != wanted.first_id:
                counters.shadow = ShadowTally(wanted.first_id)
            self._shadows[name] = Shadow(wanted, counters.shadow, lambda: list(self._parts_of(call)), self._settings)
        for loaded in record.resident:
            is_copied = name in self._shadows and loaded.version != record.routes.shadow and loaded.can_be_shadow
            observers = self._replicas[loaded.id].observers
            observers -= {each for each in observers if isinstance(each, Shadow)}
            observers |= {self._shadows[name]} if is_copied else set()

    def _parts_of(self, call: ModelCall) -> Iterator[ShadowPart]:
        """A version, and after it the models that it uses if it is a graph. Raises CorkageError."""
        number = resolve(self.records, *call)
        loaded = self.records[call.name].versions.get(number)
        if not loaded or not loaded.is_resident:
            raise NotLoaded(f"{call.name!r} is not in memory, and a copy loads no model")
        yield ShadowPart(call, loaded.id, self._replicas[loaded.id].spec, self._replicas[loaded.id].loaded_from)
        for node in loaded.info.graph.topology.nodes if loaded.info.graph else ():
            if isinstance(node.call, ModelCall):
                yield from self._parts_of(node.call)

    async def unload(self, load_id: int) -> None:
        if replica := self._replicas.pop(load_id, None):
            replica.is_published = False
            self._freeing.add(replica)
            await replica.free()
            self._freeing.discard(replica)

    async def usage(self) -> dict[str, Usage]:
        usage = {name: Usage(is_busy=True) for name, count in self._waiting.items() if count}
        for replica in (*self._replicas.values(), *self._freeing):
            name = replica.spec.settings.name
            usage[name] = Usage(bool(replica.leases), replica.last_used).merged(usage.get(name))
        return usage

    async def close(self) -> None:
        """Frees every servable and ends the processes of Python code, without waiting for leases."""
        self._is_closing = True
        replicas = {*self._replicas.values(), *(each for each in self._freeing if each.leases)}
        shadows = [*(shadow.close() for shadow in self._shadows.values()), *self._closing_shadows]
        await asyncio.gather(*(replica.servable.close() for replica in replicas), *shadows)
        while loaded_meanwhile := set(self._replicas.values()) - replicas:
            replicas |= loaded_meanwhile
            await asyncio.gather(*(replica.servable.close() for replica in loaded_meanwhile))
        # FastAPI caches its routes for good, and with them this registry, which must not keep the models.
        self._replicas, self._freeing, self._shadows = {}, set(), {}


class GraphLeases:
    """The models that one request to a graph has called. Each stays on its version until the request ends."""

    def __init__(self, registry: ModelRegistry, choices: Choices, timeout: int) -> None:
        self._registry, self._choices, self._timeout = registry, choices, timeout
        self._held: dict[tuple[str, str], Replica] | None = {}

    async def acquire(self, name: str, version: str) -> Replica:
        if self._held and (held := self._held.get((name, version))):
            return held.lease()
        replica = await self._registry.acquire(name, version, self._choices, self._timeout, for_graph=True)
        if self._held is None:
            return replica
        # Another step may have waited for the same load.
        if (name, version) in self._held:
            replica.release()
        return self._held.setdefault((name, version), replica).lease()

    def close(self) -> None:
        held, self._held = self._held, None
        for replica in held.values() if held else ():
            replica.release()
