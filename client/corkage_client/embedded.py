"""Clients for a program that has a connection of its own in place of a URL, as a handler has to its server."""

from typing import Any

from corkage_client._async_client import AsyncClient
from corkage_client._calls import BaseClient
from corkage_client._client import Client
from corkage_client.transports import ClientCodec


class _Embedded(BaseClient):
    """A call has no time limit unless it is given one, and is never repeated."""

    def __init__(self, codec: ClientCodec, transport: Any) -> None:
        self._codec, self._transport, self._takes_binary, self._segments = codec, transport, True, None
        self._timeout, self._retries, self._metadata = None, 0, {}


class EmbeddedClient(_Embedded, Client): ...


class AsyncEmbeddedClient(_Embedded, AsyncClient): ...
