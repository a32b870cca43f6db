"""What callers are told. Texts are whole within the server, and each passes through here as it leaves."""

import logging
import os
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, TypeVar, cast

from corkage import errors

log = logging.getLogger(__name__)

Document = TypeVar("Document")

# These speak only of the request, and quote it, so whatever looks like a path in them is the caller's own.
_ABOUT_THE_REQUEST = (errors.InvalidRequest, errors.TooLarge, errors.NotAllowed)
_LOGGED_WHERE_THEY_ARISE = (errors.InferenceFailed, errors.NotLoaded)
# What a document has under these keys are a model's own words, and exporters write names such as /layer1/Conv.
_MODELS_OWN = {"name", "inputs", "outputs", "graph_inputs", "graph_outputs", "labels", "version_labels", "prompts"}

_PATH_START = re.compile(r"(?:(?<![\w./:>)\]}])/+|(?<=:)/|(?<=file://)/)(?=[^\s/'\"`,;:)])")
_UNAMBIGUOUS = re.compile(r"[^\s'\"`,;:()\[\]]*")
# A folder's name may hold a space or a mark that otherwise ends a path.
_REST_OF_FOLDER = re.compile(r"[^/\n]{1,255}(?=/)")
_APOSTROPHE_IN_A_COMMAND = "'\"'\"'"
_ROUTE = re.compile(r"/v[123](/(models|config|health|repository|devices|chat|completions|embeddings)\b.*)?\.?")


class Disclosure:
    """A server that is open to all keeps its absolute paths, and the text of handlers' exceptions, to its log."""

    def __init__(self, *, is_open: bool) -> None:
        self._is_open = is_open
        # Clients poll and retry, so each text is logged only when it is new.
        self._log_once = lru_cache(maxsize=256)(_log_in_full)

    def error(self, raised: Exception) -> errors.CorkageError:
        error = errors.public_error(raised)
        if isinstance(error, _ABOUT_THE_REQUEST) or error.code == errors.UnknownMethod.code:
            return error
        if isinstance(error, errors.NotKnown):
            # It quotes the name that was asked for, which may look like a path. Only the cause is the server's.
            asked, colon, cause = str(error).partition(": ")
            return error.reworded(asked + colon + self.document(cause))
        tell = self.document if isinstance(error, _LOGGED_WHERE_THEY_ARISE) else self.unlogged
        return error.reworded(tell(str(error)))

    def unlogged(self, text: str) -> str:
        """For a text that the log may not have yet. It gets there if the caller is not told all of it."""
        if (told := self.document(text)) != text and self._is_open:
            self._log_once(text)
        return told

    def document(self, document: Document) -> Document:
        told: Any = document
        if isinstance(document, str):
            told = self._text(document)
        elif isinstance(document, dict):
            told = {key: each if key in _MODELS_OWN else self.document(each) for key, each in document.items()}
        elif isinstance(document, list | tuple):
            told = list(map(self.document, document))
        return cast(Document, told)

    def _text(self, text: str) -> str:
        if not self._is_open:
            return errors.HANDLERS_EXCEPTION.sub(r"\g<type>\g<text>", text)
        return "".join(_with_short_paths(errors.HANDLERS_EXCEPTION.sub(r"\g<type> (see the server's log)", text)))


def _log_in_full(text: str) -> None:
    log.warning("A caller without a key was told only part of this: %s", " ".join(text.split()))


def _with_short_paths(text: str) -> Iterator[str]:
    """The text in pieces, with only the last part of each absolute path, as in `.../model.onnx`."""
    done = 0
    while start := _PATH_START.search(text, done):
        end = _end_of_path(text, start.start())
        path = text[start.start() : end]
        yield text[done : start.start()]
        yield path if _ROUTE.fullmatch(path) else f".../{os.path.basename(path.rstrip('/'))}"
        done = end
    yield text[done:]


def _end_of_path(text: str, start: int) -> int:
    end = start
    while plain := _UNAMBIGUOUS.match(text, end):
        end = plain.end()
        rest = _REST_OF_FOLDER.match(text, end)
        if not (rest and os.path.isdir(text[start : rest.end()].replace(_APOSTROPHE_IN_A_COMMAND, "'"))):
            break
        end = rest.end()
    return end
