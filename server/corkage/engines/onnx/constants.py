"""Reads the values of a small constant in an ONNX file."""

import numpy as np

from corkage.engines.onnx import messages

# The keys are ONNX's numbers for INT32 and INT64.
_INTEGER_TYPES = {6: "<i4", 7: "<i8"}


def integers_in(constant: messages.Constant) -> list[int] | None:
    """Gives None for a constant of any other type, and for one whose values lie in another file."""
    if constant.element_type not in _INTEGER_TYPES or constant.external_data:
        return None
    values = _values(constant)
    return [
        *values.small_integers,
        *values.integers,
        *np.frombuffer(values.raw, _INTEGER_TYPES[constant.element_type]).tolist(),
    ]


def texts_in(constant: messages.Constant) -> list[str]:
    return [text.decode(errors="replace") for text in _values(constant).strings]


def _values(constant: messages.Constant) -> messages.ConstantValues:
    return messages.ConstantValues.FromString(constant.SerializeToString())
