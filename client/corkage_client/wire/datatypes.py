"""KServe's datatypes, and how NumPy and the gRPC messages hold each."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

try:
    from ml_dtypes import bfloat16
except ImportError:
    # A handler's own environment needs only NumPy. There BF16 is two bytes that can be passed on, and no number.
    bfloat16 = np.dtype("V2")

Array = NDArray[Any]

NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "UINT16": np.dtype(np.uint16),
    "UINT32": np.dtype(np.uint32),
    "UINT64": np.dtype(np.uint64),
    "INT8": np.dtype(np.int8),
    "INT16": np.dtype(np.int16),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "FP16": np.dtype(np.float16),
    "BF16": np.dtype(bfloat16),
    "FP32": np.dtype(np.float32),
    "FP64": np.dtype(np.float64),
}
DATATYPES = {dtype: datatype for datatype, dtype in NUMPY_TYPES.items()}
FLOATS = frozenset({"FP16", "BF16", "FP32", "FP64"})

# Datatypes that are missing here travel only as raw bytes.
CONTENTS_FIELDS = {
    "BOOL": "bool_contents",
    "UINT8": "uint_contents",
    "UINT16": "uint_contents",
    "UINT32": "uint_contents",
    "UINT64": "uint64_contents",
    "INT8": "int_contents",
    "INT16": "int_contents",
    "INT32": "int_contents",
    "INT64": "int64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}


def narrow(values: Array, datatype: str) -> Array:
    """Converts numbers to a datatype. Floats round to the nearest; a value that does not fit raises ValueError."""
    dtype = NUMPY_TYPES[datatype]
    if values.dtype == dtype:
        return values
    # NumPy would turn None into NaN, and parse strings.
    if values.dtype.kind in "OSUc":
        raise ValueError(f"expected only numbers for {datatype}")
    with np.errstate(all="ignore"):
        narrowed = values.astype(dtype)
    if datatype in FLOATS:
        overflowed = np.isinf(narrowed)
        if not np.count_nonzero(overflowed):
            return narrowed
        misfits = overflowed & np.isfinite(values)
    else:
        misfits = narrowed != values
    if misfits.any():
        raise ValueError(f"{values[misfits].flat[0]} does not fit {datatype}")
    return narrowed
