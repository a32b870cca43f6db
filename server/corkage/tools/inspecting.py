"""Loads one model as a server would, to see what is in effect."""

from typing import Any

from corkage.app import without_ports
from corkage.config.config_file import ModelEntry
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.serving.records import all_failures


async def runtime_of(server: ServerSettings, model: ModelSettings) -> dict[str, Any]:
    async with without_ports(server, [ModelEntry(model)]) as service:
        for _, failure in all_failures(service.registry.records):
            raise failure
        await service.registry.describe(model.name)
        return await service.model_runtime(model.name, "")
