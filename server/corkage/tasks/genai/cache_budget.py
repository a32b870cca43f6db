"""How much a KV cache may hold, and when it grows.

The library must never run out of blocks, since it then mixes up those that answers share.
"""

from corkage.devices.memory_budget import usable_memory
from corkage.tasks.genai.messages import CacheUse, TextOrder

# This is the size of a block on a CPU.
BLOCK_TOKENS = 32
# The library copies the whole cache whenever it grows, and by itself would grow it every 256 tokens.
_GROWTH = 1.25
# This much lets a few short prompts stay cached. The system lends memory only once it is written to.
_LEAST_TOKENS = 4096


class CacheBudget:
    """The cache gets at most half of the memory that the process may use, and leaves others a tenth of it."""

    def __init__(self, block_bytes: int | None) -> None:
        """Without the size of a block, the library reserves room for each prompt twice over, and grows by itself."""
        memory, self._block_bytes = usable_memory(), block_bytes or 0
        self._spared = min(memory.limit // 10, memory.available // 2)
        self._reserved_for_used = 1 if block_bytes else 2
        self._use, self._most_used = CacheUse(), 0

    def note(self, use: CacheUse) -> None:
        self._use, self._most_used = use, max(self._most_used, use.used_bytes)

    def reserved_for(self, request: TextOrder) -> int:
        return request.reserved_tokens

    def has_room(self, tokens: int, share: float = 1) -> bool:
        """Whether that many more would fit into that share of the largest cache that there could be."""
        needed = self._needed(tokens) / share
        return needed <= self._use.total_bytes or needed <= self._ceiling()

    def could_hold(self, tokens: int) -> bool:
        """Whether that many would fit if nothing else were running."""
        return (needed := self._bytes(tokens)) <= self._use.total_bytes or needed <= self._ceiling()

    def holds_lone_sequence(self, tokens: int) -> bool:
        """It shares no block, and so needs no spare one to copy into."""
        return bool(self._block_bytes) and self.could_hold(tokens)

    def blocks_to_grow_to(self, tokens: int) -> int | None:
        """None if that many more fit as it is, or if it may not grow."""
        if not self._block_bytes or (needed := self._needed(tokens)) <= self._use.total_bytes:
            return None
        size = min(max(int(needed * _GROWTH), self._bytes(_LEAST_TOKENS)), self._ceiling())
        return size // self._block_bytes if size >= needed else None

    def _needed(self, tokens: int) -> int:
        return self._use.used_bytes * self._reserved_for_used + self._bytes(tokens)

    def _bytes(self, tokens: int) -> int:
        return -(-tokens // BLOCK_TOKENS) * self._block_bytes

    def _ceiling(self) -> int:
        """Other models and requests take memory too, so it depends on what is left now."""
        memory = usable_memory()
        return min(memory.limit // 2, self._most_used + memory.available - self._spared)


class FixedBudget(CacheBudget):
    """The cache has the size that was set, and the library reserves nothing in it."""

    def reserved_for(self, request: TextOrder) -> int:
        return 0

    def _ceiling(self) -> int:
        return 0
