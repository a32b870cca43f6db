"""Stands in the supervisor's catalog for a servable that each worker has a copy of."""

import fcntl
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from corkage.engines.files import own_files, private_copy
from corkage.errors import LoadError
from corkage.repository.load_spec import Blueprint
from corkage.repository.registry import Catalog
from corkage.runtime.threads import off_loop
from corkage.servables.interface import InferRequest, Servable
from corkage.servables.loading import ModelBlueprint
from corkage.telemetry.counters import Counters
from corkage.tensors.tensor import Tensor
from corkage.workers.messages import ListingState, Served, Traits


class Replicas(Servable):
    # The workers report their own.
    slots = engine_streams = 0

    def __init__(self, number: int, blueprint: Blueprint, free: Callable[[int], Awaitable[None]]) -> None:
        self.number, self.blueprint, self._free = number, blueprint, free
        # What the workers last said of a graph.
        self.reported_fault: LoadError | None = None
        self._copies = ExitStack()

    def copy_files(self) -> None:
        """Blocks. Every worker, also one that starts next week, then loads the same bytes and may map them."""
        if isinstance(self.blueprint, ModelBlueprint):
            path = self.blueprint.path
            copy = self._copies.enter_context(private_copy(path, own_files(path, self.blueprint.external_files)))
            # systemd-tmpfiles clears old temporary files, but not from a folder that is locked.
            self._copies.callback(os.close, folder := os.open(copy.parent, os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_SH)
            self.blueprint = self.blueprint._replace(path=copy, is_private=True)

    def take_on(self, traits: Traits) -> None:
        self.platform, self.kind, self.inputs, self.streams, self.warnings, self._description = traits

    async def infer(self, request: InferRequest) -> list[Tensor]:
        raise AssertionError("Requests reach only the workers")

    def count_into(self, counters: Counters) -> None:
        """The workers count."""

    def describe(self) -> dict[str, Any]:
        return self._description

    def follow_models(self) -> None:
        self.fault = self.reported_fault

    async def close(self) -> None:
        await self._free(self.number)
        await off_loop(self._copies.close)


def listing_states(catalog: Catalog) -> dict[str, ListingState]:
    return {
        name: ListingState(
            {
                version: Served(instance.servable.number, instance.recipe, instance.verification)
                for version, instance in listing.instances.items()
                if isinstance(instance.servable, Replicas)
            },
            dict(listing.statuses),
            dict(listing.kinds),
            listing.fault,
            listing.wanted,
        )
        for name, listing in catalog.listings.items()
    }
