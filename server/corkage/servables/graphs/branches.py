"""Demultiply and gather. A demultiplexed value is a list with one value for each branch."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

from corkage.errors import InvalidRequest, NoBranches, TooLarge
from corkage.runtime.threads import offload_if_large
from corkage.scheduling.rows import merge_rows, split_rows
from corkage.servables.graphs.description import DYNAMIC
from corkage.servables.interface import InferRequest
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES

# A value is a tensor, or a list of values.
Value = Any

MAX_BRANCHES = 10_000
# This is enough to fill a model's batches, and few enough that one request does not fill its queue.
_BRANCHES_AT_ONCE = 64
# Even an empty branch is an object of about this size.
_BRANCH_BYTES = 512


async def demultiply(
    tensors: Sequence[Tensor], count: int, request: InferRequest, demultiplexer: Hashable
) -> list[list[Tensor]]:
    """Each tensor's rows, without their first axis."""
    for tensor in tensors:
        expected = count if count != DYNAMIC else next(iter(tensors[0].shape), None)
        if tensor.shape[:1] != (expected,) or (tensor.datatype not in NUMPY_TYPES and tensor.datatype != "BYTES"):
            raise InvalidRequest(
                f"Invalid shape to demultiply - Expected: {expected or 'some'} rows of a standard datatype; "
                f"Actual: {tensor.name} is {tensor.datatype} {format_shape(tensor.shape)}"
            )
    rows = tensors[0].shape[0] if tensors else 1
    if not rows:
        raise NoBranches("Pipeline execution aborted due to no content from custom node")
    assert request.branches is not None
    # One that lies within another's branches runs once for each of those, so its branches are added up.
    request.branches[demultiplexer] += rows
    if (total := request.branches[demultiplexer]) > MAX_BRANCHES:
        raise TooLarge(f"Too many branches - Expected: at most {MAX_BRANCHES}; Actual: {total}")
    return await offload_if_large(_work(list(tensors)) + rows * _BRANCH_BYTES, _rows_of, tensors, rows)


def _work(value: Value) -> int:
    return sum(map(_work, value)) if isinstance(value, list) else int(value.nbytes) + _BRANCH_BYTES


def _rows_of(tensors: Sequence[Tensor], rows: int) -> list[list[Tensor]]:
    try:
        return [[_without_first_axis(row) for (row,) in split_rows([tensor], [1] * rows)] for tensor in tensors]
    except ValueError as error:
        raise InvalidRequest(f"Invalid BYTES framing - {error}") from None


def _without_first_axis(row: Tensor) -> Tensor:
    if row.datatype == "BYTES":
        # A list of encoded images splits into batches of one, which is what a model takes.
        return Tensor.wrap(row.name, row.datatype, row.array, row.shape[1:] or (1,))
    return Tensor.wrap(row.name, row.datatype, row.array[0, ...])


async def gather(value: Value, keep_levels: int = 0) -> Value:
    """Stacks the branches on new first axes, apart from the outermost `keep_levels`."""
    return await offload_if_large(_work(value), _gather, value, keep_levels) if isinstance(value, list) else value


def _gather(value: Value, keep_levels: int) -> Value:
    if not isinstance(value, list):
        return value
    parts = [_gather(each, max(0, keep_levels - 1)) for each in value]
    if keep_levels:
        return parts
    first = parts[0]
    if other := next((part for part in parts if (part.datatype, part.shape) != (first.datatype, first.shape)), None):
        raise InvalidRequest(f"Invalid shape to gather - one branch gave {first} and another {other}")
    rows = [
        [Tensor.wrap(p.name, p.datatype, p.array[None] if p.datatype in NUMPY_TYPES else p.array, (1, *p.shape))]
        for p in parts
    ]
    return merge_rows(rows)[0]


async def over_branches(
    values: list[Value], levels: int, run: Callable[[list[Tensor]], Awaitable[list[Value]]]
) -> list[Value]:
    """Runs once for each branch, and gives each of the results as a value with the same branches."""
    if not levels:
        return await run(values)
    count = next(len(value) for value in values if isinstance(value, list))
    results: list[Any] = [None] * count
    remaining = iter(range(count))

    async def work() -> None:
        for branch in remaining:
            own = [value[branch] if isinstance(value, list) else value for value in values]
            results[branch] = await over_branches(own, levels - 1, run)

    # Only the innermost level runs side by side, which keeps the bound whatever the nesting.
    workers = [asyncio.create_task(work()) for _ in range(min(count, _BRANCHES_AT_ONCE) if levels == 1 else 1)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [list(branches) for branches in zip(*results, strict=True)]
