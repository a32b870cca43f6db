"""The precisions that are quicker than FP32, which a stated accuracy lets a model use."""

from enum import StrEnum


class Rung(StrEnum):
    BF16 = "BF16"
    FP16 = "FP16"
    # A request's values are rounded as they come, so this needs no samples.
    NARROW_WEIGHTS = "8-bit weights"
    # Samples fix the ranges of those values beforehand, in a copy of the model.
    STATIC_INT8 = "static INT8"

    @property
    def datatype(self) -> str:
        return self.value if self in (Rung.BF16, Rung.FP16) else "INT8"
