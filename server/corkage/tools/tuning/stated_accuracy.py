"""Completes an entry for the server's own ladder: with its samples, and with the accuracy that `--quantize` means."""

from collections.abc import Sequence
from pathlib import Path

from corkage.config.kind_settings import split_named_file
from corkage.config.tasks import Task
from corkage.errors import UsageError
from corkage.serving.records import LoadedVersion
from corkage.tools.tuning.candidates import WITHOUT_ACCURACY
from corkage.tools.tuning.subject import Candidate, TunedModel
from corkage.verification.agreement import VECTOR_NAMES
from corkage.verification.exactness import CLASS_NAMES

# These are about what keeps an answer's meaning.
_OF_VECTORS, _OF_CLASSES, _OF_SCORES = {"cosine": 0.99}, {"top_class": 0.95}, {"difference": 0.05}


async def with_accuracy(subject: TunedModel, files: Sequence[str]) -> Candidate:
    """The files become `verify_inputs`, since the server needs them whenever it has to try the precisions anew."""
    async with subject.loaded(WITHOUT_ACCURACY) as (replica, _, file):
        loaded = replica.loaded
    if not (file or loaded.settings.task):
        raise UsageError("an accuracy takes a model file; tune the models that the code or the graph uses")
    # A task's ladder takes texts, and not whole requests.
    samples = [split_named_file(each, Path.cwd()) for each in files if file or not each.lower().endswith(".json")]
    given = {"verify_inputs": [f"{name}=" * bool(name) + str(path) for name, path in samples]} if samples else {}
    return subject.entry | given | {"accuracy": subject.entry.get("accuracy") or _usual_accuracy(loaded)}


def _usual_accuracy(loaded: LoadedVersion) -> dict[str, float]:
    names, task = loaded.info.outputs.names, loaded.settings.task
    if task is Task.RERANK:
        return _OF_SCORES
    if task and task.gives_labels:
        return _OF_CLASSES
    if task or any(map(VECTOR_NAMES.search, names)):
        return _OF_VECTORS
    if loaded.info.labels or any(map(CLASS_NAMES.search, names)):
        return _OF_CLASSES
    raise UsageError(
        "--quantize cannot tell what the outputs mean; say how exact they must be, "
        """as in --accuracy '{"difference": 0.01}'"""
    )
