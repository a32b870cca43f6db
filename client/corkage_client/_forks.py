"""A forked process must not use its parent's connections or shared memory, or the two get each other's answers."""

import os
from typing import Protocol
from weakref import WeakSet


class _Holder(Protocol):
    """An object that holds connections or shared memory, which it must drop in a forked child."""

    def forget_inherited(self) -> None: ...


RESET_AFTER_FORK: WeakSet[_Holder] = WeakSet()


def _reset() -> None:
    for holder in RESET_AFTER_FORK:
        holder.forget_inherited()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset)
