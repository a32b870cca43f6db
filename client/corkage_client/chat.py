"""Streams chat completions for the commands. Programs have OpenAI's own client for that."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from corkage_client._async_client import AsyncClient
from corkage_client._errors import ServerFailure
from corkage_client._rest.codec import RestCodec


class ChatClient(AsyncClient):
    @property
    def can_chat(self) -> bool:
        return isinstance(self._codec, RestCodec)

    async def chunks(self, request: dict[str, Any], timeout: float) -> AsyncGenerator[dict[str, Any], None]:
        """The last chunk has the usage."""
        assert isinstance(self._codec, RestCodec)
        exchange = self._codec.chat(request | {"stream": True, "stream_options": {"include_usage": True}})
        async with aclosing(self._transport.stream(exchange.request, timeout)) as events:
            async for event in events:
                try:
                    chunk = exchange.read(event)
                except (ValueError, LookupError, TypeError):
                    raise ServerFailure("The answer is not a stream of chat completions") from None
                if chunk:
                    yield chunk


def delta_of(chunk: dict[str, Any]) -> dict[str, Any]:
    return next((choice.get("delta") or {} for choice in chunk.get("choices") or ()), {})
