"""Runs an ASGI application on uvicorn, within the server's own event loop."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from corkage.api.transport.http.protocol import Connection
from corkage.api.transport.slow_clients import SlowClients
from corkage.api.transport.sockets import BACKLOG, GRACE_SECONDS
from corkage.config.server_settings import ServerSettings

# Longer than proxies keep an idle connection, so that they never reuse one that is just being closed.
_KEEP_ALIVE_SECONDS = 3700


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The signals are the whole server's."""
        yield


class RestServer:
    def __init__(
        self,
        app: ASGIApp,
        sockets: list[socket.socket],
        settings: ServerSettings,
        *,
        plain: bool = False,
        connection: Callable[..., Connection] = Connection,
    ) -> None:
        tls: dict[str, Any] = {
            "ssl_certfile": settings.tls_cert,
            "ssl_keyfile": settings.tls_key,
            "ssl_ca_certs": settings.tls_client_ca,
            "ssl_cert_reqs": ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
        }
        config = uvicorn.Config(
            app,
            **({} if plain else tls),
            interface="asgi3",
            http=cast(type[Connection], partial(connection, SlowClients(settings.client_timeout_seconds))),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        self._server, self._sockets = _Uvicorn(config), sockets

    async def start(self) -> None:
        for listener in self._sockets:
            listener.listen(BACKLOG)
        self._serving = asyncio.create_task(self._server.serve(self._sockets))

    def drain(self) -> None:
        """Each connection's next reply closes it, so that a busy client moves on before it can lose a request."""
        state = self._server.server_state
        state.lame_duck = True
        for connection in state.connections:
            connection.retire(0)

    async def stop(self) -> None:
        self._server.should_exit = True
        await self._serving
