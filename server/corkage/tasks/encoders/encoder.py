"""Runs rows of tokens through a model, in batches of similar length that are shared among requests."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from corkage.config.kind_settings import DynamicBatching, Padding
from corkage.config.task_settings import EncoderSettings
from corkage.engines.interface import CompiledModel, Slot
from corkage.errors import CorkageError, InferenceFailed, LoadError
from corkage.runtime.byte_budget import ByteReservation
from corkage.runtime.turns import Interruptible
from corkage.scheduling.batching import BatchPolicy
from corkage.scheduling.threaded import ThreadScheduler
from corkage.tasks.tokenization import Row
from corkage.tensors.element_types import BY_DATATYPE
from corkage.tensors.parameters import Parameters
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import PartialShape
from corkage.tensors.tensor import Tensor, bytes_of
from corkage.verification.comparison import LOOSEST_FOR_BATCHES, TOLERANCES, difference
from corkage_client.wire.datatypes import NUMPY_TYPES, Array

# It gets one of the model's outputs and a mask of the tokens to pool, and gives a vector for each row or token.
Reduce = Callable[[Array, Array], Array]

# A batch waits in the queue as these three matrices. A token's role is one of the three below.
_QUEUED = ("ids", "types", "roles")
_PADDING, _UNPOOLED, _POOLED = range(3)
_FEEDS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "input_ids": lambda ids, types, roles: ids,
    "attention_mask": lambda ids, types, roles: roles != _PADDING,
    "token_type_ids": lambda ids, types, roles: types,
    "position_ids": lambda ids, types, roles: np.indices(ids.shape)[1],
    "beam_idx": lambda ids, types, roles: np.arange(len(ids)),
}
# A CPU is quickest on batches whose values stay in its caches. Other devices need large ones to be kept busy.
_CPU_BATCH_TOKENS, _DEVICE_BATCH_TOKENS = 288, 8192


class Batches(NamedTuple):
    """The rows of one request, sorted by length and padded."""

    parts: list[list[Tensor]]
    # This is each sorted row's position in the request.
    order: Array
    tokens: int


class Encoder:
    """A compiled model behind a scheduler, whose slots take tokens and give one vector for each row."""

    def __init__(
        self,
        model: CompiledModel,
        settings: EncoderSettings,
        batching: DynamicBatching | None,
        output: Port,
        reduce: Reduce,
        examples: list[Row],
        max_length: int,
    ) -> None:
        """Blocks while it runs the examples, which have to differ in length. Raises LoadError."""
        feeds = [(port, _feed_for(port)) for port in model.inputs]
        self.slots, self.warnings = settings.nireq or model.streams, []
        self._block, self._max_length = model.token_block, max_length
        slots = [partial(_run, model.new_slot(), feeds, output, reduce) for _ in range(self.slots)]
        try:
            alone = [slots[0](self._padded([row]))[0].array[0] for row in examples]
            together = [slot(self._padded(examples))[0].array for slot in slots[: model.streams]][-1]
        except CorkageError as error:
            raise LoadError(f"the model fails on an example text: {error}") from None
        self.width: int = together.shape[-1]
        self._is_for_tokens = together.ndim == 3
        self.examples, together = (_without_padding(each, examples) for each in (alone, together))

        on_cpu = model.describe()["execution_devices"] == ["CPU"]
        given = batching or DynamicBatching()
        chosen = {
            "padding": Padding(inputs=dict.fromkeys(_QUEUED, _PADDING), trim=("vectors",) * self._is_for_tokens),
            "max_batch_elements": given.max_batch_elements or (_CPU_BATCH_TOKENS if on_cpu else _DEVICE_BATCH_TOKENS),
        }
        moved = difference(Tensor("vectors", self.examples), Tensor("vectors", together))
        if model.scale_sharer or moved.share > min(TOLERANCES.get(model.precision, 1), LOOSEST_FOR_BATCHES):
            self.warnings.append("its answer to a text depends on the rest of the batch, so each text is run alone")
            chosen["max_batch_size"] = 1
        inputs = ports("INT32", **{name: [-1, -1] for name in _QUEUED})
        outputs = ports("FP32", vectors=[-1, *[-1] * self._is_for_tokens, self.width])
        self._policy = BatchPolicy(given.model_copy(update=chosen), inputs, outputs)
        self.scheduler = ThreadScheduler(slots, settings.max_queue_size, self._policy)
        self.batching = self._policy.settings.model_copy(update={"padding": None})

    def pack(self, rows: Sequence[Row], memory: ByteReservation) -> Interruptible[Batches]:
        """The batches and the answers to them are charged to `memory`."""
        lengths = np.array([len(row.ids) for row in rows], np.int64)
        order, start = np.argsort(-lengths, kind="stable"), 0
        batches = Batches([], order, int(lengths.sum()))
        memory.take(2 * (batches.tokens if self._is_for_tokens else len(rows)) * self.width * 4)
        for count in self._policy.pack(list(map(self._padded_length, lengths[order].tolist()))):
            batches.parts.append(part := self._padded([rows[index] for index in order[start : start + count]]))
            memory.take(sum(map(bytes_of, part)))
            start += count
            yield
        return batches

    async def run(self, batches: Batches, parameters: Parameters) -> Array:
        """A vector for each row, in the request's order."""
        vectors = np.empty((len(batches.order), self.width), np.float32)
        if batches.parts:
            answers = await self.scheduler.run_parts(batches.parts, parameters)
            vectors[batches.order] = np.concatenate([outputs[0].array for outputs in answers])
        return vectors

    async def run_for_tokens(self, batches: Batches, parameters: Parameters) -> list[Array]:
        """For each row, in the request's order, a vector for each of its tokens and then some for its padding."""
        answers = await self.scheduler.run_parts(batches.parts, parameters) if batches.parts else []
        by_length = [row for outputs in answers for row in outputs[0].array]
        return [by_length[place] for place in np.argsort(batches.order).tolist()]

    def _padded_length(self, tokens: int) -> int:
        return min(tokens + -tokens % self._block, self._max_length)

    def _padded(self, rows: Sequence[Row]) -> list[Tensor]:
        length = self._padded_length(max(len(row.ids) for row in rows))
        ids, types, roles = matrices = np.zeros((3, len(rows), length), np.int32)
        for index, row in enumerate(rows):
            end = len(row.ids)
            ids[index, :end], types[index, :end], roles[index, :end] = row.ids, row.types, _POOLED
            roles[index, : row.unpooled] = _UNPOOLED
        return [Tensor.wrap(name, "INT32", matrix) for name, matrix in zip(_QUEUED, matrices, strict=True)]


def _without_padding(vectors: Iterable[Array], rows: Sequence[Row]) -> Array:
    """The vectors of the rows, or else those of all their own tokens."""
    return np.vstack([own if own.ndim == 1 else own[: len(row.ids)] for own, row in zip(vectors, rows, strict=True)])


def _feed_for(port: Port) -> Callable[[Array, Array, Array], Array]:
    if not (names := port.names & _FEEDS.keys()):
        raise LoadError(f"a task cannot fill the model's input {port.name!r}, only {', '.join(_FEEDS)}")
    if any(dimension.fixed for dimension in port.shape.dimensions or ()):
        raise LoadError(
            f"a task needs inputs of any batch size and length, but {port.name!r} is {port.shape}; "
            'export the model with open axes, or try "shape": "(-1,-1)"'
        )
    return _FEEDS[min(names)]


def _run(
    slot: Slot,
    feeds: list[tuple[Port, Callable[[Array, Array, Array], Array]]],
    output: Port,
    reduce: Reduce,
    queued: Sequence[Tensor],
) -> list[Tensor]:
    ids, types, roles = (tensor.array for tensor in queued)
    inputs = [
        Tensor.wrap(port.name, port.datatype, feed(ids, types, roles).astype(NUMPY_TYPES[port.datatype]))
        for port, feed in feeds
    ]
    values = slot(inputs)[output.index].array.astype(np.float32, copy=False)
    if values.shape[:-1] not in (ids.shape, ids.shape[:1]):
        raise InferenceFailed(f"Inference failed - tokens of shape {ids.shape} gave {output.name!r} {values.shape}")
    vectors = reduce(values, roles == _POOLED)
    if not np.isfinite(vectors).all():
        raise InferenceFailed(f"Inference failed - the model gave NaN or an infinity in {output.name!r}")
    return [Tensor.wrap("vectors", "FP32", vectors)]


def ports(datatype: str, **shapes: list[int]) -> Ports:
    return Ports(
        Port(index, name, BY_DATATYPE[datatype], PartialShape.of(sizes))
        for index, (name, sizes) in enumerate(shapes.items())
    )
