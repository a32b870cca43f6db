"""Whether a model streams its answers, and how its arrays go into a .npz file."""

import io
import zipfile

import numpy as np

from corkage.errors import CorkageError
from corkage_client import Client, InvalidRequest, NotFound
from corkage_client.wire.datatypes import NUMPY_TYPES, Array


def is_streaming(client: Client, model: str, version: str | None) -> bool:
    try:
        config = client.model_config(model, version=version)
    except (NotFound, InvalidRequest):
        # Not every KServe server has the model config call.
        return False
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def savable(name: str, array: Array) -> Array:
    """The array in a type that `np.load` reads without pickle or ml_dtypes."""
    if array.dtype != object:
        return array.astype(np.float32) if array.dtype == NUMPY_TYPES["BF16"] else array
    if any(item.endswith(b"\0") for item in array.flat):
        raise CorkageError(f"a .npz file would drop the zero bytes that end an element of {name!r}; use --json")
    return array.astype(bytes)


def as_npz(arrays: dict[str, Array]) -> bytes:
    """`np.savez` would take an output called `file` or `allow_pickle` for an argument of its own."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return content.getvalue()
