"""Writes the JSON that many replies or rows share once, and fills in only what differs among them."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import orjson

# This marks a place to fill. No other zero byte can be in JSON text.
GAP = orjson.Fragment(b"\0")


def filled(document: Any, columns: Sequence[Sequence[bytes]], count: int) -> list[bytes]:
    """The document `count` times. Each of its gaps has a column, with the JSON for each time."""
    return _fill(orjson.dumps(document), columns, count)


def filled_with_ids(document: dict[str, Any], columns: Sequence[Sequence[bytes]], ids: Sequence[str]) -> list[bytes]:
    """The same for an object that is not empty, which gains each id that is not."""
    text = orjson.dumps(document)
    if not any(ids):
        return _fill(text, columns, len(ids))
    fields = [b'"id":%b,' % orjson.dumps(each) if each else b"" for each in ids]
    return _fill(b"{\0" + text[1:], [fields, *columns], len(ids))


def in_lists(items: Sequence[bytes], count: int) -> list[bytes]:
    """Shares JSON values out, in order, among this many lists of equal length."""
    length = len(items) // count if count else 0
    return [b"[%b]" % b",".join(items[index * length : (index + 1) * length]) for index in range(count)]


def _fill(text: bytes, columns: Sequence[Sequence[bytes]], count: int) -> list[bytes]:
    frame = text.replace(b"%", b"%%").replace(b"\0", b"%b")
    return list(map(frame.__mod__, zip(*columns, strict=True) if columns else repeat((), count)))
