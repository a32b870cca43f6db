"""Sends each request to both sides, and keeps how their answers differ and how long they took."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from corkage.errors import CorkageError
from corkage.tensors.tensor import Tensor
from corkage.tools.wording import one_line
from corkage.verification.agreement import Agreement, compare_answers
from corkage.verification.request_files import Inputs, print_note, read_requests
from corkage_client import Client, ConnectionFailed, Error, Outputs


class Side:
    """A model on some server. Raises CorkageError if that server does not have it."""

    def __init__(self, client: Client, url: str, model: str, version: str | None) -> None:
        self._client, self.url, self.model, self.version = client, url, model, version
        self.seconds: list[float] = []
        # A server that splits its traffic answers from several.
        self.answering_versions: set[str] = set()
        try:
            self.metadata = client.model_metadata(model, version=version)
        except Error as error:
            raise CorkageError(f"{url}: {one_line(error)}") from None

    def warm_up(self, inputs: Inputs) -> None:
        """The first call may connect, load or compile, and so is not timed."""
        with suppress(Error):
            self._client.infer(self.model, inputs, version=self.version)

    def ask(self, inputs: Inputs) -> Outputs | str:
        """Gives the answer, or the reason why there is none."""
        started = time.perf_counter()
        try:
            outputs = self._client.infer(self.model, inputs, version=self.version)
        except ConnectionFailed as error:
            raise CorkageError(one_line(error)) from None
        except Error as error:
            return one_line(error)
        self.seconds.append(time.perf_counter() - started)
        self.answering_versions.update(filter(None, [outputs.model_version]))
        return outputs


class Case(NamedTuple):
    """One request, as both sides answered it once."""

    label: str
    outputs: list[Agreement]
    failure: str | None = None


def ask_both(sides: tuple[Side, Side], files: Sequence[str], texts: Sequence[str], repeat: int) -> list[Case]:
    """Each side gets the files in the types of its own inputs. The worst round stands for a request."""
    # Some servers declare no inputs for a model.
    described = [side.metadata if side.metadata.inputs else other.metadata for side, other in (sides, sides[::-1])]
    note = cache(print_note)
    first = second = read_requests(files, texts, described[0], note)
    if described[1].inputs != described[0].inputs:
        second = read_requests(files, texts, described[1], note)
    for side, requests in zip(sides, (first, second), strict=True):
        side.warm_up(requests[0][1])
    cases = []
    for (label, ours), (_, theirs) in zip(first, second, strict=True):
        # The sides take turns, so that a busy moment slows both.
        rounds = [_case(label, sides[0].ask(ours), sides[1].ask(theirs)) for _ in range(repeat)]
        cases.append(max(rounds, key=lambda case: (bool(case.failure), largest_share(case))))
    return cases


def largest_share(case: Case) -> float:
    return max((output.worst.share for output in case.outputs), default=0)


def _case(label: str, first: Outputs | str, other: Outputs | str) -> Case:
    if isinstance(first, str) or isinstance(other, str):
        answers = {"the first": first, "the other": other}
        failures = [f"{side} failed: {answer}" for side, answer in answers.items() if isinstance(answer, str)]
        return Case(label, [], f"both failed: {first}" if len(failures) > 1 and first == other else "; ".join(failures))
    return Case(label, compare_answers(_tensors(first), _tensors(other)))


def _tensors(outputs: Outputs) -> list[Tensor]:
    return [
        Tensor.from_elements(name, array.flat, array.shape) if array.dtype == object else Tensor(name, array)
        for name, array in outputs.items()
    ]
