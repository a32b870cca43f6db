"""Reads a text file that a person saved."""

import io
import json
from pathlib import Path

from corkage.errors import UnreadableModel


def decode_text(content: bytes) -> str:
    """Decodes UTF-8, or what a byte-order mark says, and turns all line ends into `\\n`."""
    return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise UnreadableModel(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UnreadableModel(f"{path.name}: byte {error.start} is not UTF-8; save the file as UTF-8") from None
