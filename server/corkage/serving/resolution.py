"""Finds the version that a client means, or the error that says why there is none."""

from corkage.errors import CorkageError, InvalidRequest, NotKnown, NotLoaded, short_repr, suggestion
from corkage.serving.records import ModelRecord, Records, State
from corkage.serving.routing import OptionalLabel, VersionLabel


def resolve(records: Records, name: str, version: str = "", *, by_weight: bool = False) -> int:
    """The number of the version that answers to a name and a version or label, as a client wrote them.

    An inference is routed `by_weight`, while every other call that names no version gets the default one.
    """
    record = records.get(name)
    if record is None or record.has_left_no_trace:
        desired = [known for known, other in records.items() if other.is_desired]
        raise NotKnown(f"Model with requested name is not found - {short_repr(name)}{suggestion(name, desired[:200])}")
    routes, named = record.routes, named_number(record, name, version) if version else 0
    number = named or (routes.draw() if by_weight and routes.weights else routes.default or 0)
    if loaded := record.versions.get(number):
        if loaded.error:
            raise NotLoaded(f"Pipeline is not loaded yet - {name!r} has lost a model: {loaded.error}")
    elif number not in record.undescribed:
        raise _unavailable(name, record, named)
    return number


def named_number(record: ModelRecord, name: str, version: str) -> int:
    """The version's number, whether or not it is served. It is 0 if the client has left the choice to the server."""
    labels, is_label = record.routes.labels, isinstance(version, VersionLabel)
    if version in labels:
        return labels[version]
    if not version or (isinstance(version, OptionalLabel) and not labels):
        return 0
    if not is_label and version.isascii() and version.isdigit() and len(version) < 20:
        return int(version)
    if not labels and not record.routes.default:
        raise _unavailable(name, record, 0)
    if not labels and not is_label:
        raise InvalidRequest(f"Invalid model version - Expected: a number; Actual: {short_repr(version)}")
    raise NotKnown(
        f"Model with requested version is not found - {name!r} has no label {short_repr(str(version))}"
        f"{suggestion(version, labels)}; it has {', '.join(sorted(labels)) or 'none'}"
    )


def split_label(records: Records, name: str, separator: str) -> tuple[str, str]:
    """Splits a name that has a label or a version after it. A model whose own name looks like that comes first."""
    model, _, label = name.rpartition(separator)
    return (model, label) if label and model in records and name not in records else (name, "")


def _unavailable(name: str, record: ModelRecord, number: int) -> CorkageError:
    statuses = [status for version, status in sorted(record.statuses.items()) if number in (0, version)]
    loading = [status for status in statuses if status.state is State.LOADING]
    if loading or (record.is_desired and not record.statuses and not record.error):
        reason = f"failed to load: {loading[-1].failure}" if loading and loading[-1].failure else "is loading"
        return NotLoaded(f"Model with requested version is not loaded yet - {name!r} {reason}")
    if record.offered and not number:
        reason = f"has no default version: {record.error}" if record.error else "is loading"
        return NotLoaded(f"Model with requested version is not loaded yet - {name!r} {reason}")
    problem = "is retired" if number and statuses else "is not found"
    serves = ", ".join(map(str, record.offered))
    detail = f"serves version {serves}" if serves else f"serves no version: {record.error or 'it was unloaded'}"
    return NotKnown(f"Model with requested version {problem} - {name!r} {detail}")
