"""Reads a text file that a person saved."""

import codecs
import io
import json
from pathlib import Path

from corkage.errors import UnreadableModel

_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def decode_text(content: bytes, encoding: str = "utf-8") -> str:
    """Turns all line ends into `\\n`. A byte-order mark declares the encoding too, and overrules the one given."""
    declared = json.detect_encoding(content) if content.startswith(_BYTE_ORDER_MARKS) else encoding
    return io.TextIOWrapper(io.BytesIO(content), declared).read()


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise UnreadableModel(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UnreadableModel(f"{path.name}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
