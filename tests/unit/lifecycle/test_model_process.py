import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

from corkage.lifecycle import model_process
from corkage.runtime.children.child import Child
from corkage.runtime.process import Program
from corkage.storage.loaded_files import LoadedFiles


def test_no_process_is_left_if_a_load_is_stopped_while_its_prepared_files_are_removed(tmp_path, monkeypatch):
    children, removing = [], asyncio.Event()

    class LoadsAtOnce(Child):
        def __init__(self, *_):
            super().__init__(Program(["-c", "import signal; signal.pause()"]))
            children.append(self)

        def host(self):
            return SimpleNamespace(load=lambda _: asyncio.sleep(0))

    @asynccontextmanager
    async def slow_to_remove(launch):
        yield launch
        removing.set()
        await asyncio.Event().wait()

    async def scenario():
        process = model_process.ModelProcess("m", LoadedFiles([], is_download=False))
        starting = asyncio.create_task(process.start(SimpleNamespace(path=tmp_path), tmp_path, slow_to_remove))
        await removing.wait()
        starting.cancel()
        await asyncio.wait([starting])
        await process.close()
        try:
            assert not children[0].is_alive
        finally:
            children[0].kill("is left over")
            await children[0].ended

    monkeypatch.setattr(model_process, "HostProcess", LoadsAtOnce)
    asyncio.run(scenario())


def test_closing_twice_does_no_harm():
    async def scenario():
        process = model_process.ModelProcess("m", LoadedFiles([], is_download=False))
        await process.close()
        await process.close()
        assert not process.folder.exists()

    asyncio.run(scenario())
