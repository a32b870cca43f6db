import asyncio
import json

from corkage.config.server_settings import ServerSettings
from corkage.lifecycle.loader import Loader
from corkage.lifecycle.repository import Repository
from corkage.workers.serving_process import ServingProcess
from harness import models


def test_a_graph_learns_that_its_model_is_unknown_while_another_model_is_still_being_fetched(tmp_path, monkeypatch):
    pipeline = {
        "name": "graph",
        "inputs": ["x"],
        "nodes": [
            {
                "name": "step",
                "model_name": "unknown",
                "type": "DL model",
                "inputs": [{"x": {"node_name": "request", "data_item": "x"}}],
                "outputs": [{"data_item": "y", "alias": "y"}],
            }
        ],
        "outputs": [{"y": {"node_name": "step", "data_item": "y"}}],
    }
    slow = {"config": {"name": "slow", "base_path": str(models.adder(tmp_path / "slow/1/model.onnx").parents[1])}}
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_config_list": [slow], "pipeline_config_list": [pipeline]}))
    read_graph, fetch = Loader.read_graph, Loader.fetch

    async def read_slow_last(loader, attempt):
        await asyncio.sleep(0.5 if attempt.spec.entry.settings.name == "slow" else 0)
        return await read_graph(loader, attempt)

    async def never_fetch_slow(loader, attempt):
        if attempt.spec.entry.settings.name == "slow":
            await asyncio.Event().wait()
        return await fetch(loader, attempt)

    async def scenario():
        settings = ServerSettings(config_path=config)
        repository = Repository(settings, None, ServingProcess(settings))
        starting = asyncio.create_task(repository.start())
        try:
            async with asyncio.timeout(10):
                while not (failures := repository.records["graph"].failures()):
                    await asyncio.sleep(0.01)
            assert "cannot use 'unknown'" in str(failures[0])
        finally:
            starting.cancel()
            await repository.close()

    monkeypatch.setattr(Loader, "read_graph", read_slow_last)
    monkeypatch.setattr(Loader, "fetch", never_fetch_slow)
    asyncio.run(scenario())
