"""Runs the REST application on uvicorn, within the server's own event loop."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Iterator
from typing import Any, cast

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from corkage.api.credentials import ApiKey
from corkage.api.rest.app import RestApp
from corkage.api.rest.guards import guarded
from corkage.service import Service

# Longer than proxies keep an idle connection, so that they never reuse one that is just being closed.
_KEEP_ALIVE_SECONDS = 3700
# Such a reply always has its body at hand. No body ends like this: it is JSON, or passed on as a memoryview.
_INFERENCE_HEAD_END = b"content-type: application/json\r\n\r\n"


class _HoldingTransport:
    """Holds a reply's head until its body follows. A write is a system call and a packet, and uvicorn makes two."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        # Called for every request, so worth sparing the detour below.
        self.is_closing = transport.is_closing

    def write(self, data: bytes | memoryview) -> None:
        if self._head:
            head, self._head = self._head, b""
            self._transport.writelines((head, data))
        elif type(data) is bytes and data.startswith(b"HTTP/1.1 200 ") and data.endswith(_INFERENCE_HEAD_END):
            self._head = data
        else:
            self._transport.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class _OneWriteProtocol(HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(cast(asyncio.Transport, _HoldingTransport(transport)))


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The signals are the whole server's."""
        yield


class RestServer:
    def __init__(self, service: Service, sockets: list[socket.socket], key: ApiKey | None) -> None:
        settings = service.settings
        config = uvicorn.Config(
            guarded(RestApp(service), settings, key),
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            ssl_ca_certs=settings.tls_client_ca,
            ssl_cert_reqs=ssl.CERT_REQUIRED if settings.tls_client_ca else ssl.CERT_NONE,
            interface="asgi3",
            http=_OneWriteProtocol,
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
