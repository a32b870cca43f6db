"""Which of a model's versions are served."""

from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field, model_validator

from corkage.config.fields import Integer, Section


class Latest(Section):
    num_versions: Integer = Field(default=1, ge=1)
    """How many of the highest versions are served."""


class Specific(Section):
    versions: tuple[Annotated[Integer, Field(ge=1)], ...]
    """The numbers of the versions."""


class All(Section):
    pass


class VersionPolicy(Section):
    latest: Latest | None = None
    """Serves the highest versions."""
    specific: Specific | None = None
    """Serves the versions that are listed."""
    all: All | None = None
    """Serves every version. Its value is {}."""

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError('expected exactly one of "latest", "specific" and "all"')
        return self

    def select(self, versions: Iterable[int]) -> list[int]:
        """The versions to serve, highest first."""
        descending = sorted(versions, reverse=True)
        if self.specific:
            return [version for version in descending if version in self.specific.versions]
        return descending[: self.latest.num_versions] if self.latest else descending
