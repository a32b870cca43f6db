"""What a route's answer is given, and the three kinds of reply that it can make."""

from collections.abc import AsyncGenerator, Callable
from typing import Any, NamedTuple

import orjson

from corkage.config.server_settings import ServerSettings
from corkage.core.inference import Call
from corkage.tensors.decoding import DecodeBudget

Document = dict[str, Any]


class Context(NamedTuple):
    call: Call
    settings: ServerSettings
    budget: DecodeBudget


class JsonReply(NamedTuple):
    """A reply that has yet to be made, which may happen on a thread and after the call has ended."""

    document: Callable[[], Document]
    about_bytes: int


class FileReply(NamedTuple):
    media_type: str
    content: bytes


def event(document: Document, *, is_named: bool = False) -> bytes:
    name = f"event: {document['type']}\n".encode() if is_named else b""
    return b"%bdata: %b\n\n" % (name, orjson.dumps(document))


class EventStream(NamedTuple):
    """Server-sent events. Until the first, a failure has a status of its own, and after it a last event."""

    events: AsyncGenerator[bytes, None]
    # This is given OpenAI's error object. OpenAI's clients drop the text of an error in any other shape.
    failure: Callable[[Document], bytes] = lambda error: event({"error": error})


Reply = JsonReply | FileReply | EventStream
