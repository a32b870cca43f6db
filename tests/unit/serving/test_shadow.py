import asyncio
import threading
import time
from types import SimpleNamespace

from corkage.config.server_settings import ServerSettings
from corkage.engines.selection import EngineSelection
from corkage.errors import LoadError
from corkage.servables.loading import ModelLoadSpec
from corkage.serving import shadow
from corkage.serving.observers import Answered, Question
from corkage.telemetry.shadow_tally import ShadowTally


def test_copies_do_not_have_a_broken_shadow_started_every_second(monkeypatch):
    starts = []

    def refuse(_):
        starts.append(time.monotonic())
        raise LoadError("broken")

    async def scenario():
        loaded = SimpleNamespace(id=0, version=2, settings=SimpleNamespace(name="m"))
        observer = shadow.Shadow(loaded, ShadowTally(0), list, ServerSettings())
        while len(starts) < 2:
            observer.observe(Answered(Question({}), (), (), 0))
            await asyncio.sleep(0.05)
        await observer.close()

    began = time.monotonic()
    monkeypatch.setattr(shadow, "HostProcess", refuse)
    asyncio.run(scenario())
    assert starts[1] - began > 1.9


def test_a_shadow_that_is_closed_while_it_copies_files_leaves_no_copy():
    begun, release, closed = threading.Event(), threading.Event(), []

    def copy(_):
        begun.set()
        assert release.wait(30)
        return SimpleNamespace(place_of=lambda path: path, close=lambda: closed.append(True))

    async def scenario():
        loaded = SimpleNamespace(id=0, version=2, settings=SimpleNamespace(name="m"))
        part = shadow.ShadowPart(
            None,
            0,
            ModelLoadSpec(loaded.settings, "m.onnx", EngineSelection(None, "", None, (), None), {}),
            SimpleNamespace(copy=copy),
        )
        observer = shadow.Shadow(loaded, ShadowTally(0), lambda: [part], ServerSettings())
        await asyncio.to_thread(begun.wait, 30)
        closing = asyncio.create_task(observer.close())
        await asyncio.wait([closing], timeout=0.2)
        release.set()
        await closing

    asyncio.run(scenario())
    assert closed == [True]
