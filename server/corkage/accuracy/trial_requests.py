"""The requests that a ladder calibrates on, and the others that it judges by."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from corkage.config.kind_settings import with_folders_opened
from corkage.config.model_settings import ModelSettings
from corkage.config.text_files import read_text
from corkage.errors import CorkageError, LoadError
from corkage.scheduling.rows import count_rows, merge_rows, split_rows
from corkage.servables.interface import Servable
from corkage.tensors.tensor import Tensor
from corkage.verification.request_files import is_for_task, sent_requests

Request = list[Tensor]

# Each line has a question, its answer, and a text that is merely near it.
_SENTENCES = Path(__file__).with_name("sentences.txt")
_FEWEST, _MOST, _BULK_TEXTS = 4, 600, 24


class TrialRequests(NamedTuple):
    calibration: list[Request]
    held_out: list[Request]


def trial_requests(settings: ModelSettings, servable: Servable) -> TrialRequests:
    """Raises LoadError."""
    if settings.task and not settings.task.takes_images:
        return TrialRequests(*(_of_texts(settings, servable.inputs.names, half) for half in (0, 1)))
    requests = [inputs for _, inputs in sent_requests(settings, servable, _MOST)]
    if len(requests) < _FEWEST:
        requests = [row for inputs in requests for row in _rows_of(inputs, servable)]
    # Repeats are dropped, so that none is in both halves.
    distinct = list({tuple((each.shape, bytes(each)) for each in inputs): inputs for inputs in requests}.values())
    if len(distinct) < _FEWEST:
        raise LoadError(
            f"verify_inputs has {len(distinct)} different requests, and needs at least {_FEWEST}, half to calibrate on "
            "and half to judge by; a few hundred are better"
        )
    return TrialRequests(distinct[::2], distinct[1::2])


def _rows_of(inputs: Request, servable: Servable) -> list[Request]:
    """A table's samples often come as one file. Its rows are dealt out to several requests."""
    if all(port.shape.sizes[:1] == [-1] and port.shape.rank != 1 for port in servable.inputs):
        with suppress(CorkageError):
            rows = split_rows(inputs, [1] * count_rows(inputs))
            return [merge_rows(rows[start::_MOST]) for start in range(min(len(rows), _MOST))]
    return [inputs]


def in_bulk(requests: Sequence[Request]) -> list[Request]:
    """A task's requests with many texts in each, so that its model is timed and not the work around it."""
    groups = (requests[start : start + _BULK_TEXTS] for start in range(0, len(requests), _BULK_TEXTS))
    return [[*group[0][:-1], *merge_rows([each[-1:] for each in group])] for group in groups]


def own_texts(files: Iterable[str]) -> list[str]:
    """Each line is a text."""
    texts = list(dict.fromkeys(line for file in files for line in read_text(Path(file)).splitlines() if line.strip()))
    return texts[:: len(texts) // _MOST + 1]


def text_rows(inputs: int, texts: Sequence[str] = (), part: slice = slice(None)) -> list[list[str]]:
    """A text for each of a task's inputs, made of those texts, or else of that part of the server's own."""
    if texts:
        # The start of each text asks for itself and for the next one.
        queries = (" ".join(texts[index - index % 2].split()[:8]) for index in range(len(texts)))
        return [[query, text][-inputs:] for query, text in zip(queries, texts, strict=True)]
    lines = [line.split(" | ") for line in read_text(_SENTENCES).splitlines()][part]
    return list(_pairs(lines)) if inputs == 2 else [[text] for text in _texts(lines)]


def _of_texts(settings: ModelSettings, names: Sequence[str], half: int) -> list[Request]:
    try:
        own = own_texts(each for each in with_folders_opened(settings.verify_inputs) if is_for_task(each, settings))
    except (CorkageError, OSError) as error:
        raise LoadError(f"verify_inputs: {error}") from None
    rows = text_rows(len(names), part=slice(half, None, 2))
    rows += text_rows(len(names), own[half::2]) if own[half::2] else []
    return [[Tensor.from_elements(name, [text], [1]) for name, text in zip(names, row, strict=True)] for row in rows]


def _texts(lines: list[list[str]]) -> Iterator[str]:
    for index, line in enumerate(lines):
        yield from line
        yield " ".join(text for each in lines[index : index + 1 + index % 4] for text in each[1:])


def _pairs(lines: list[list[str]]) -> Iterator[list[str]]:
    """Half an answer among other sentences gets a middling score, which rounding moves most."""
    for index, (question, answer, near) in enumerate(lines):
        other = lines[index - 1][1]
        for document in (answer, near, f"{other} {answer}", f"{near} {other} {answer[: len(answer) // 2]}"):
            yield [question, document]
