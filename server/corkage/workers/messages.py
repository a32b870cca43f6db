"""What the supervisor and its workers tell each other."""

from typing import Any, NamedTuple

from corkage.errors import LoadError
from corkage.repository.plan import Recipe
from corkage.repository.registry import Status
from corkage.telemetry.counters import Kind
from corkage.tensors.ports import Ports
from corkage.verification.verdicts import Verification


class Traits(NamedTuple):
    """Of a servable that a worker has built."""

    platform: str
    kind: Kind
    inputs: Ports
    streams: bool
    warnings: list[str]
    description: dict[str, Any]


class Served(NamedTuple):
    # The supervisor gives each servable a number of its own.
    number: int
    recipe: Recipe
    verification: Verification | None


class ListingState(NamedTuple):
    instances: dict[int, Served]
    statuses: dict[int, Status]
    kinds: dict[int, Kind]
    fault: LoadError | None
    wanted: bool
