"""The process in which a trial's server runs."""

import asyncio
import os
from contextlib import ExitStack
from typing import Any

from corkage.runtime.children.hosts import run_host
from corkage.runtime.process import freeze_heap, tune_process
from corkage.server import Server
from corkage_client import Client


class ServerHost:
    def __init__(self) -> None:
        self._running = ExitStack()

    async def start(self, keywords: dict[str, Any], name: str) -> str:
        """Gives the address for gRPC, once the model serves in the precision that it will stay in."""
        server = self._running.enter_context(Server(**keywords))
        with Client(server.grpc_url) as client:
            while "accuracy" in keywords and not client.runtime(name)["accuracy"]["is_settled"]:
                await asyncio.sleep(0.5)
        freeze_heap()
        return server.grpc_url.removeprefix("grpc://")

    async def stop(self) -> None:
        self._running.close()


if __name__ == "__main__":
    # The command reports for itself, and what a server prints would break up its progress.
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    tune_process()
    run_host(ServerHost())
