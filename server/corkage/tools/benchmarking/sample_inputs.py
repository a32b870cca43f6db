"""Makes a request up from a model's metadata."""

import numpy as np

from corkage.config.grammars import parse_shape
from corkage.errors import CorkageError, UsageError
from corkage.tensors.shapes import PartialShape
from corkage.verification.request_files import Inputs
from corkage_client import ModelMetadata
from corkage_client.wire.datatypes import FLOATS, NUMPY_TYPES


def made_up_inputs(model: ModelMetadata, shapes: list[str], flag: str) -> Inputs:
    chosen = {}
    for name, _, text in (each.rpartition("=") for each in shapes):
        try:
            shape = parse_shape(text if text[:1] in "([" else f"({text})")
        except ValueError:
            shape = "auto"
        if not isinstance(shape, PartialShape) or not shape.is_static or name not in ("", *model.inputs):
            raise UsageError(
                f"{flag} takes fixed sizes such as (1,16), for all inputs or one of {', '.join(model.inputs)}"
            )
        chosen[name] = shape.sizes
    ports = model.inputs.values()
    if not ports or any(
        port.datatype not in (*NUMPY_TYPES, "BYTES") or port.holds not in ("", "text") for port in ports
    ):
        raise CorkageError(f"inputs cannot be made up from the metadata of {model.name!r}; give files")
    random, inputs = np.random.default_rng(0), {}
    for port in ports:
        sizes = chosen.get(port.name, chosen.get("", [1 if size < 0 else size for size in port.shape]))
        if port.datatype == "BYTES":
            inputs[port.name] = np.full(sizes, "A few words of text", object)
        else:
            # Ones are valid as token ids and as masks.
            values = random.random(sizes) if port.datatype in FLOATS else np.ones(sizes)
            inputs[port.name] = np.asarray(values).astype(NUMPY_TYPES[port.datatype])
    return inputs
