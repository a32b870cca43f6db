import asyncio
import os

import pytest

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.devices.targets import CPU
from corkage.engines.selection import Engine, EngineSelection
from corkage.errors import LoadError
from corkage.servables.loading import ModelLoadSpec
from corkage.verification.load_probe import LoadProbe
from harness import models
from harness.server import Server, wait_until


def test_a_reader_that_hangs_is_ended_and_the_next_trial_works(tmp_path):
    # Reading a pipe that nobody writes to never returns.
    os.mkfifo(tmp_path / "hangs.onnx")

    sound = ModelLoadSpec(
        ModelSettings(name="m"),
        models.adder(tmp_path / "m.onnx"),
        EngineSelection(Engine.OPENVINO, "", None, (), CPU),
        {},
    )

    async def try_both():
        probe = LoadProbe()
        await probe.try_model(sound, ServerSettings(), timeout=60)
        with pytest.raises(LoadError, match=r"did not answer within 1 s"):
            await probe.try_model(sound._replace(path=tmp_path / "hangs.onnx"), ServerSettings(), timeout=1)
        await probe.try_model(sound, ServerSettings(), timeout=60)
        await probe.stop()

    asyncio.run(try_both())


@pytest.mark.real_start
def test_the_trial_process_starts_on_demand_is_replaced_and_dies_with_the_server(tmp_path):
    with Server("--model_repository_path", tmp_path, "--file_system_poll_wait_seconds", 0) as server:
        assert not server.children()
        for name in ("first", "second"):
            models.adder(tmp_path / f"{name}.onnx")
            assert server.reload().status_code == 201
            (probe,) = server.children()
            (probe if name == "first" else server.process).kill()
            wait_until(lambda probe=probe: not probe.is_running() or probe.status() == "zombie")
