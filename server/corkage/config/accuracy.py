"""`accuracy`: how much of its exactness a model may give up for speed."""

from typing import Self

from pydantic import Field, model_validator

from corkage.config.fields import Number, Section


class Accuracy(Section):
    cosine: Number | None = Field(default=None, gt=0, le=1)
    """The lowest cosine that any vector may have with the reference's."""
    top_class: Number | None = Field(default=None, gt=0, le=1)
    """The share of rows that have to keep the reference's top class."""
    difference: Number | None = Field(default=None, gt=0, allow_inf_nan=False)
    """The most that any value may differ from the reference's."""

    @model_validator(mode="after")
    def _has_one_figure(self) -> Self:
        if len(self.stated) != 1:
            raise ValueError('expected exactly one of cosine, top_class and difference, as in {"cosine": 0.995}')
        return self

    @property
    def stated(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

    @property
    def measure(self) -> str:
        return min(self.stated)

    def __str__(self) -> str:
        return f"{self.measure} {self.stated[self.measure]:g}"
