"""Writes symbols in xgrammar's EBNF.

The library prints a grammar and reads it again before it compiles it, and some spellings do not survive that. A code
up to 255 is printed as `\\xNN`, which takes in any hex digit after it, and a `^` at the start of a class negates it.
"""

import re
from collections.abc import Sequence

from corkage.tasks.language.constraints.ebnf.characters import Characters

# A number stands for a rule, and a string for itself.
Symbol = int | str | Characters

_PRINTED_PLAINLY = Characters(((0x20, 0x7E),))
_CARET = Characters.of("^")
_PIECE = re.compile(r"\x00|[^\x00-\x1f\x7f-\xff]*[\x01-\x1f\x7f-\xff]|[^\x00-\x1f\x7f-\xff]+")
# A null character is lost from a string, and a class of one character becomes a string.
_NULL = r"[\u0000\u0000]"


def written(body: Sequence[Symbol]) -> str:
    return " ".join(filter(None, map(_symbol, body))) or '""'


def _symbol(symbol: Symbol) -> str:
    if isinstance(symbol, int):
        return f"r{symbol}"
    if isinstance(symbol, str):
        pieces = _PIECE.findall(symbol)
        return " ".join(_NULL if piece == "\0" else f'"{"".join(map(_escaped, piece))}"' for piece in pieces)
    if only := symbol.only:
        return _symbol(only)
    others = symbol - _PRINTED_PLAINLY
    # The library loses characters from a range that is not such a block.
    ranges = [*(symbol - others - _CARET).ranges, *others.blocks(), *_CARET.ranges * ("^" in symbol)]
    return "[" + "".join(f"{_escaped(chr(first))}-{_escaped(chr(last))}" for first, last in ranges) + "]"


def _escaped(character: str) -> str:
    """Nothing that a client wrote can be taken for the notation."""
    if character.isascii() and character.isalnum():
        return character
    return f"\\u{ord(character):04x}" if character <= "\uffff" else f"\\U{ord(character):08x}"
