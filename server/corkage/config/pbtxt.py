"""Reads protobuf's text format against a message that has only the keys which Corkage uses, and finds the others."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf import text_format
from google.protobuf.message import Message

# The group matches strings and comments, which stay as they are.
_LIST_AFTER_KEY = re.compile(r"""("(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|#.*)|(?<=\w)(?=(?:\s|#.*+)*+\[)""")
_PUNCTUATION = (":", "[", ",", ";")


class UnknownKey(NamedTuple):
    # The keys of the blocks around it come first, as in `dynamic_batching.preserve_ordering`.
    path: str
    line: int
    known_beside_it: list[str]


def parse_pbtxt(text: str, message: Message) -> list[UnknownKey]:
    """Fills the message, and gives each key that it has no field for. Raises ParseError or RecursionError."""
    # Add a colon before each list. Triton's manual omits it, and without it the parser cannot skip an unknown key.
    text = _LIST_AFTER_KEY.sub(lambda found: found[1] or ":", text)
    pool: Any = message.DESCRIPTOR.file.pool
    text_format.Parse(text, message, allow_unknown_field=True, descriptor_pool=pool)
    return list(_unknown_keys(text_format.Tokenizer(text.split("\n")), message.DESCRIPTOR))


def _unknown_keys(tokens: Any, root: Any) -> Iterator[UnknownKey]:
    """Yields the keys that the parser skips silently. The parser must already have accepted the text."""
    # Each open block has its key and its message descriptor, which is None within an unknown key.
    blocks: list[tuple[str, Any]] = [("", root)]
    key, token, within = "", "", None
    while not tokens.AtEnd():
        previous, token, (_, message) = token, tokens.token, blocks[-1]
        tokens.NextToken()
        if token in ("{", "<"):
            blocks.append((key, within))
        elif token in ("}", ">"):
            key, within = blocks.pop()
        elif token == "[" and previous != ":":
            key = "".join(iter(lambda: _take(tokens), "]")).rpartition("/")[2]
            within = message and _named_type(message, key)
        elif token not in _PUNCTUATION and tokens.token in (":", "{", "<"):
            key, field = token, message and message.fields_by_name.get(token)
            within = field and field.message_type
            if message and not field:
                path = ".".join([*(name for name, _ in blocks[1:]), key])
                # The tokenizer tells its position only in an error.
                yield UnknownKey(path, tokens.ParseErrorPreviousToken("").GetLine(), list(message.fields_by_name))


def _take(tokens: Any) -> str:
    token: str = tokens.token
    tokens.NextToken()
    return token or "]"


def _named_type(around: Any, name: str) -> Any:
    """What `[name]` stands for: the type that an Any holds, or else an extension's."""
    pool = around.file.pool
    if around.full_name == "google.protobuf.Any":
        return pool.FindMessageTypeByName(name)
    return pool.FindExtensionByName(name).message_type
