"""The values in a JSON document, for comparing what a model that copies its input was sent with what it gave."""

import base64

import numpy as np


def values_in(document):
    """In the order that they stand in. Text is given as bytes, since JSON has two ways to write those."""
    if isinstance(document, dict) and list(document) == ["b64"] and isinstance(document["b64"], str):
        return [base64.b64decode(document["b64"])]
    if isinstance(document, dict | list):
        parts = document.values() if isinstance(document, dict) else document
        return [value for part in parts for value in values_in(part)]
    return [document.encode() if isinstance(document, str) else document]


def assert_same_values(answered, sent):
    """Numbers may have been rounded to FP32."""
    np.testing.assert_equal(*([_rounded(value) for value in values_in(each)] for each in (answered, sent)))


def _rounded(value):
    return float(np.float32(value)) if type(value) in (int, float) else repr(value)
