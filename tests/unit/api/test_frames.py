"""gRPC's framing, as the h2 transport reads it."""

import asyncio
import gzip
import struct
import zlib

from hypothesis import given
from hypothesis import strategies as st

from corkage.api.transport.grpc.frames import MessageReader
from corkage.api.transport.messages import SizeLimit
from corkage.errors import InvalidRequest, TooLarge
from corkage.runtime.byte_budget import ByteBudget, ByteReservation


def read_all(body, cuts, coding=b"gzip"):
    ends = sorted({cut % (len(body) + 1) for cut in cuts} | {len(body)})
    events = [{"body": body[a:b], "more_body": b < len(body)} for a, b in zip([0, *ends], ends, strict=False)]

    async def read():
        async def receive():
            return events.pop(0)

        reader, messages = MessageReader(receive, coding, SizeLimit(1000, "")), []
        while (message := await reader.next(memory, lambda: None)) is not None:
            messages.append(bytes(message))
        return messages

    with ByteReservation(ByteBudget(2**20)) as memory:
        messages = asyncio.run(read())
        assert memory.size == sum(map(len, messages))
    return messages


@given(st.lists(st.tuples(st.binary(max_size=40), st.booleans())), st.lists(st.integers(0)), st.booleans())
def test_messages_survive_being_cut_anywhere(messages, cuts, is_gzip):
    squeeze, coding = (gzip.compress, b"gzip") if is_gzip else (zlib.compress, b"deflate")
    sent = [(squeeze(content) if flag else content, flag) for content, flag in messages]
    body = b"".join(struct.pack(">BI", flag, len(content)) + content for content, flag in sent)
    assert read_all(body, cuts, coding) == [content for content, _ in messages]


@given(st.lists(st.sampled_from([b"\0", b"\0\0\0", b"\1", b"\2"]) | st.binary(max_size=3)), st.lists(st.integers(0)))
def test_any_bytes_are_messages_or_a_clear_error(pieces, cuts):
    body = b"".join(pieces)
    try:
        messages = read_all(body, cuts)
    except (InvalidRequest, TooLarge):
        return
    assert b"".join(struct.pack(">BI", 0, len(each)) + each for each in messages) == body
