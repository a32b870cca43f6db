"""Turns a file that a person saved into text."""

import io
import json
from pathlib import Path

from corkage.errors import UnreadableModel


def encoding_of(content: bytes) -> str:
    """UTF-8 or, as Windows tools save, UTF-16. The first four bytes are enough."""
    return json.detect_encoding(content)


def decode_text(content: bytes, encoding: str) -> str:
    """Turns all line ends into `\\n`."""
    return io.TextIOWrapper(io.BytesIO(content), encoding).read()


def read_text(path: Path) -> str:
    try:
        return decode_text(content := path.read_bytes(), encoding_of(content))
    except OSError as error:
        raise UnreadableModel(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UnreadableModel(f"{path.name}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
