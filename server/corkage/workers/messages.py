"""What the supervisor and its workers tell each other."""

from typing import Any, NamedTuple

from corkage.errors import LoadError
from corkage.repository.plan import VersionSpec
from corkage.repository.registry import Status
from corkage.telemetry.counters import ServableKind
from corkage.tensors.ports import Ports
from corkage.verification.verdicts import Verification


class ServableInfo(NamedTuple):
    """Of a servable that a worker has built."""

    platform: str
    kind: ServableKind
    inputs: Ports
    is_streaming: bool
    warnings: list[str]
    description: dict[str, Any]


class Served(NamedTuple):
    # The supervisor gives each servable a number of its own.
    number: int
    spec: VersionSpec
    verification: Verification | None


class ListingState(NamedTuple):
    instances: dict[int, Served]
    statuses: dict[int, Status]
    kinds: dict[int, ServableKind]
    error: LoadError | None
    wanted: bool
