"""`--pull` and `--configure`, which prepare a model's folder and exit."""

import asyncio
import signal
from pathlib import Path
from typing import Any

from corkage.config.flags import flag_for, only, source_model_settings, validated
from corkage.config.hub_settings import PULL_SETTINGS
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.errors import UsageError
from corkage.lifecycle.pulling import configuring
from corkage.lifecycle.pulling import pull as pulling
from corkage.runtime.process import keep_scratch_files_in
from corkage.tasks.graph_file import GRAPH_FILE, GRAPH_SETTINGS
from corkage.telemetry.logs import configure_logging


def pull(given: dict[str, Any]) -> None:
    server = validated(ServerSettings, given)
    if not given.get("source_model"):
        raise UsageError("--pull needs --source_model")
    settings = source_model_settings(server, given)
    _refuse_what_is_not_kept(given)
    configure_logging(server.log_level, server.log_path, server.log_format)
    keep_scratch_files_in(server.cache_folder)

    async def until_stopped() -> None:
        task = asyncio.create_task(pulling.pull(server, settings, to_serve=False))
        # Being stopped then removes what is unfinished, as Ctrl-C does.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        await task

    try:
        asyncio.run(until_stopped())
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None
    print(settings.base_path)


def configure(given: dict[str, Any]) -> None:
    if "base_path" not in given or not (folder := Path(given["base_path"])).is_dir():
        raise UsageError("--configure needs a model's folder on this machine as --model_path")
    _refuse_what_is_not_kept(given)
    task = configuring.configure(folder, validated(ModelSettings, {"name": "model"} | given))
    print(f"Wrote {folder / GRAPH_FILE} for {task}")


def _refuse_what_is_not_kept(given: dict[str, Any]) -> None:
    if lost := only(ModelSettings, given).keys() - {
        *GRAPH_SETTINGS,
        *PULL_SETTINGS,
        "name",
        "base_path",
        "trust_remote_code",
    }:
        raise UsageError(f"{GRAPH_FILE} has no place for {flag_for(min(lost))}; give it when you serve the model")
