"""The answers that a model gave in its own framework, which its conversion has kept beside it."""

import zipfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corkage.engines.files import SOURCE_ANSWERS
from corkage.errors import LoadError
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor
from corkage.verification.cache_files import digest
from corkage.verification.samples import Sample
from corkage_client.wire.datatypes import NUMPY_TYPES, Array


class SourceAnswers(NamedTuple):
    framework: str
    # Each has only those of the outputs that the framework has too, under the names of their ports.
    samples: list[Sample]


def source_answers(model_file: Path, inputs: Ports, outputs: Ports) -> SourceAnswers | None:
    """None unless they are those of this very model, and still fit its ports. Raises LoadError."""
    file, weights = model_file.with_name(SOURCE_ANSWERS), model_file.with_suffix(".bin")
    if not (file.is_file() and weights.is_file()):
        return None
    requests = defaultdict[str, dict[str, dict[str, Array]]](lambda: {"in": {}, "out": {}})
    try:
        with np.load(file) as kept:
            if kept["sha256"].tolist() != [digest(model_file), digest(weights)]:
                return None
            framework = str(kept["framework"])
            for number, side, name in (key.split("/", 2) for key in kept if "/" in key):
                requests[number][side][name] = kept[f"{number}/{side}/{name}"]
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise LoadError(f"{SOURCE_ANSWERS} is damaged ({error}); fetch the model again, or delete that file") from None
    tensors = [(_fitted(each["in"], inputs), _fitted(each["out"], outputs)) for each in requests.values()]
    label = "a request that was kept at its conversion"
    samples = [Sample(label, given, expected) for given, expected in tensors if len(given) == len(inputs) and expected]
    return SourceAnswers(framework, samples) if samples else None


def _fitted(arrays: dict[str, Array], ports: Ports) -> list[Tensor]:
    found = ((port, arrays[name]) for port in ports for name in sorted(port.names & arrays.keys())[:1])
    return [
        Tensor.wrap(port.name, port.datatype, array.astype(NUMPY_TYPES[port.datatype]))
        for port, array in found
        if port.shape.accepts(array.shape)
    ]
