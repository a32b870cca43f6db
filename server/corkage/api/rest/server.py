"""Runs the REST application on uvicorn, within the server's own event loop."""

import asyncio
import contextlib
import socket
from collections.abc import Iterator

import uvicorn

from corkage.api.rest.app import RestApp
from corkage.service import Service

# Longer than proxies keep an idle connection, so that they never reuse one that is just being closed.
_KEEP_ALIVE_SECONDS = 3700


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The signals are the whole server's."""
        yield


class RestServer:
    def __init__(self, service: Service, sockets: list[socket.socket]) -> None:
        config = uvicorn.Config(
            RestApp(service),
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._server, self._sockets = _Uvicorn(config), sockets

    async def start(self) -> None:
        self._serving = asyncio.create_task(self._server.serve(self._sockets))

    async def stop(self, grace_seconds: int) -> None:
        self._server.config.timeout_graceful_shutdown = grace_seconds
        self._server.should_exit = True
        await self._serving
