"""A compiled model behind its scheduler."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from corkage.config.kind_settings import TensorSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.interface import CompiledModel, Slot
from corkage.errors import CorkageError
from corkage.scheduling.batching import BatchPolicy
from corkage.scheduling.inline_policy import InlinePolicy
from corkage.scheduling.members import share_of
from corkage.scheduling.threaded import ThreadScheduler
from corkage.servables.inputs import InputPreparer, in_port_order
from corkage.servables.interface import InferRequest, Servable
from corkage.telemetry.counters import Counters
from corkage.tensors.decoding import raw_size, tensor_from_raw
from corkage.tensors.ports import Port
from corkage.tensors.strings import unpad_strings
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES

# Beyond this, a made-up input would only waste memory.
_MOST_WARM_UP_BYTES = 2**28
# Each slot in use takes a thread, and no device gains from more.
_MOST_SLOTS = 1024


class ModelServable(Servable):
    """Checks each request against the model's ports, and queues it for the model's slots."""

    def __init__(self, model: CompiledModel, reason: str, settings: TensorSettings, server: ServerSettings) -> None:
        self._model, self._reason = model, reason
        self.platform, self.rt_info = model.platform, model.rt_info
        self.inputs, self.signature = model.inputs, model.signature
        self.warnings = [*settings.plugin_config.warnings, *model.warnings]
        if settings.shape and settings.batch_size:
            self.warnings.append("batch_size is ignored, since shape is set")
        if others := model.signature.others:
            self.warnings.append(f"a request cannot choose among its signatures, and may not name {', '.join(others)}")
        self._policy = policy = batch_policy(model, settings)
        if policy:
            self.batching = policy.settings
            self.warnings += policy.warnings
        self.slots, self.engine_streams = min(settings.nireq or model.streams, _MOST_SLOTS), model.streams

        self.accepted = policy.accepted if policy else self.inputs
        self._preparer = InputPreparer(self.accepted, settings, server.max_request_bytes)
        self.outputs = self._preparer.with_letterboxes(model.outputs)
        has_strings = any(port.datatype == "BYTES" for port in (*self.inputs, *self.outputs))
        self._inline = InlinePolicy(
            cost_follows_shape=model.cost_follows_shape and not has_strings,
            cores=server.cores_per_worker,
            slots=self.slots,
        )
        string_outputs = [port.index for port in self.outputs if _holds_padded_strings(port)]
        self._gives_rows = not string_outputs and all(p.datatype in NUMPY_TYPES and p.shape.rank for p in self.outputs)
        slots = [_timed(model.new_slot(), string_outputs, self._inline) for _ in range(self.slots)]
        self._warm_up(slots[: model.streams])
        self._scheduler = ThreadScheduler(slots, settings.max_queue_size, policy, self._inline)

    async def infer(self, request: InferRequest) -> list[Tensor]:
        members = request.members
        first = request.inputs if members == 1 else share_of(request.inputs, members)
        inputs, letterboxes = await self._preparer.accept(first, request.memory)
        runs_inline = self._inline.runs_in_a_turn(inputs) > 0
        if members > 1:
            inputs = in_port_order(request.inputs, self.inputs)
        outputs: list[Tensor] = await self._scheduler.run(inputs, request.parameters, None, runs_inline, members)
        return outputs + letterboxes

    def most_members(self, inputs: Sequence[Tensor]) -> int:
        if not self._preparer.takes_groups_of(inputs):
            return 1
        inputs = in_port_order(inputs, self.inputs)
        if self._policy:
            return self._policy.most_members(inputs)
        # They run one after the other and are answered together, so only quick runs may wait for each other.
        return max(1, self._inline.runs_in_a_turn(inputs)) if self._gives_rows else 1

    def count_into(self, counters: Counters) -> None:
        self._scheduler.count_into(counters)

    def describe(self) -> dict[str, Any]:
        return self._model.describe() | {"backend_reason": self._reason}

    def _warm_up(self, slots: Sequence[Slot]) -> None:
        try:
            inputs = [_made_up(port) for port in self.inputs]
            started = time.perf_counter()
            for slot in slots:
                slot(inputs)
            # The first runs are the slowest, so a model that may turn out quick gets a few more.
            for _ in range(4 if time.perf_counter() - started < 0.02 else 0):
                slots[0](inputs)
        except CorkageError as error:
            self.warnings.append(f"warm-up with made-up inputs failed, so the first request may be slow: {error}")


def batch_policy(model: CompiledModel, settings: TensorSettings) -> BatchPolicy | None:
    if not settings.dynamic_batching:
        return None
    advice = "export the model with an open first axis"
    # Only OpenVINO can open a fixed axis. Its advice includes that of the other engines, since a failure may list both.
    if model.platform == "OpenVINO" and settings.backend != "onnxruntime":
        advice += ", or give it -1 in shape" if settings.shape else ', or try "batch_size": -1'
    streams = model.streams if model.prefers_streams else 1
    return BatchPolicy(settings.dynamic_batching, model.inputs, model.outputs, advice, streams)


def _timed(slot: Slot, string_outputs: list[int], inline: InlinePolicy) -> Slot:
    """This is not a method, since a cycle through the servable would keep its weights until the next collection."""

    def run(inputs: Sequence[Tensor]) -> list[Tensor]:
        started = time.perf_counter()
        outputs = slot(inputs)
        for index in string_outputs:
            outputs[index] = unpad_strings(outputs[index])
        inline.note_run(inputs, time.perf_counter() - started)
        return outputs

    return run


def as_served(output: Tensor, port: Port) -> Tensor:
    return unpad_strings(output) if _holds_padded_strings(port) else output


def _holds_padded_strings(port: Port) -> bool:
    return port.name.endswith("_string") and port.datatype == "UINT8" and port.shape.rank == 2


def _made_up(port: Port) -> Tensor:
    shape = tuple(dimension.nearest(1) for dimension in port.shape.dimensions or ())
    size = raw_size("UINT32" if port.datatype == "BYTES" else port.datatype, shape)
    if size is None or size > _MOST_WARM_UP_BYTES:
        raise CorkageError(f"no input can be made up for {port.name!r}, which is {port.datatype} {port.shape}")
    tensor = tensor_from_raw(port.name, port.datatype, shape, np.zeros(size, np.uint8).data)
    # Zero could be a divisor, and an integer division by zero ends the process.
    if "INT" in port.datatype:
        tensor.array.fill(1)
    return tensor
