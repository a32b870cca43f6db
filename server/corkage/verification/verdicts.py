"""What verification finds out about one way to run a model, and the file in which that is kept."""

import os
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from corkage.config.server_settings import ServerSettings
from corkage.servables.loading import ModelLoadSpec
from corkage.verification.cache_files import CacheFile, ModelContents

_FOLDER = "verdicts"


class Verification(NamedTuple):
    """How a model's answers compare with the reference's, as `.../runtime` shows it."""

    # Only a comparison with another engine can give "agrees".
    status: Literal["agrees", "differs", "unchecked"]
    reference: str | None = None
    # The difference is a fraction of an output's largest value.
    largest_difference: float | None = None
    reason: str | None = None

    @property
    def warning(self) -> str | None:
        return f"its answers may be wrong: {self.reason}" if self.status == "differs" else None

    def __str__(self) -> str:
        if self.status != "agrees":
            return f"{self.status}, since {self.reason}"
        return f"agrees with {self.reference} to within {self.largest_difference:g} of the largest output"


class BatchObjection(NamedTuple):
    """What speaks against merging a model's requests, or against padding them."""

    setting: Literal["dynamic_batching", "padding"]
    # If not, the check could not be made.
    is_proven: bool
    reason: str


class Verdict(NamedTuple):
    """All that the checks have found about one way to run a model."""

    verification: Verification
    objection: BatchObjection | None = None
    # This is why the way cannot be trusted, although no wrong answer was seen.
    declined: str | None = None
    # Live answers are held to the tolerance of this precision. It is None if they cannot be compared with any.
    judged_in: str | None = None


_STORED = TypeAdapter(Verdict)


def verdict_file(spec: ModelLoadSpec, contents: ModelContents, server: ServerSettings) -> CacheFile[Verdict]:
    settings = spec.settings
    facts = [
        *contents.facts,
        settings.plugin_config,
        settings.dynamic_batching and [settings.dynamic_batching.padding],
        spec.selection._replace(reason="", onnx_info=None),
        (server.fast_precision and not settings.accuracy, server.workers),
    ]
    return CacheFile(server.cache_folder / _FOLDER if settings.allow_cache is not False else None, facts, _STORED)


def has_verdicts(server: ServerSettings) -> bool:
    return os.path.isdir(server.cache_folder / _FOLDER)
