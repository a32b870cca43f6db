"""Stands in the supervisor's catalog for a servable that each worker has a copy of."""

import fcntl
import os
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from typing import Any

from corkage.engines.files import own_files, private_copy
from corkage.errors import LoadError
from corkage.repository.load_spec import LoadSpec
from corkage.repository.registry import ModelRegistry
from corkage.runtime.threads import run_blocking
from corkage.servables.interface import InferRequest, Servable
from corkage.servables.loading import ModelLoadSpec
from corkage.telemetry.counters import Counters
from corkage.tensors.tensor import Tensor
from corkage.workers.messages import ListingState, ServableInfo, Served


class Replicas(Servable):
    # The workers report their own.
    slots = engine_streams = 0

    def __init__(self, number: int, load_spec: LoadSpec, free: Callable[[int], Awaitable[None]]) -> None:
        self.number, self.load_spec, self._free = number, load_spec, free
        # What the workers last said of a graph.
        self.reported_error: LoadError | None = None
        self._copies = ExitStack()

    def copy_files(self) -> None:
        """Blocks. Every worker, also one that starts next week, then loads the same bytes and may map them."""
        if isinstance(self.load_spec, ModelLoadSpec):
            path = self.load_spec.path
            copy = self._copies.enter_context(private_copy(path, own_files(path, self.load_spec.external_files)))
            # systemd-tmpfiles clears old temporary files, but not from a folder that is locked.
            self._copies.callback(os.close, folder := os.open(copy.parent, os.O_RDONLY))
            fcntl.flock(folder, fcntl.LOCK_SH)
            self.load_spec = self.load_spec._replace(path=copy, is_private=True)

    def take_on(self, traits: ServableInfo) -> None:
        self.platform, self.kind, self.inputs, self.is_streaming, self.warnings, self._description = traits

    async def infer(self, request: InferRequest) -> list[Tensor]:
        raise AssertionError("Requests reach only the workers")

    def count_into(self, counters: Counters) -> None:
        """The workers count."""

    def describe(self) -> dict[str, Any]:
        return self._description

    def follow_models(self) -> None:
        self.error = self.reported_error

    async def close(self) -> None:
        await self._free(self.number)
        await run_blocking(self._copies.close)


def listing_states(registry: ModelRegistry) -> dict[str, ListingState]:
    return {
        name: ListingState(
            {
                version: Served(instance.servable.number, instance.spec, instance.verification)
                for version, instance in record.instances.items()
                if isinstance(instance.servable, Replicas)
            },
            dict(record.statuses),
            dict(record.kinds),
            record.error,
            record.wanted,
        )
        for name, record in registry.records.items()
    }
