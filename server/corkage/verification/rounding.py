"""Makes this thread's processor round every result up, or down. An answer that moves then depends on rounding."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# These are C's FE_UPWARD and FE_DOWNWARD, which each kind of processor numbers in its own way.
_BY_MACHINE = {"x86_64": (0x800, 0x400), "aarch64": (0x400000, 0x800000)}
DIRECTIONS = _BY_MACHINE.get(platform.machine(), ()) if sys.platform == "linux" else ()
_TO_NEAREST = 0


@contextmanager
def rounding(direction: int) -> Iterator[None]:
    """No thread may be started meanwhile, since it would keep the direction."""
    set_direction = ctypes.CDLL(None).fesetround
    set_direction(direction)
    try:
        yield
    finally:
        set_direction(_TO_NEAREST)
