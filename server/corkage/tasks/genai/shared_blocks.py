"""Keeps two prompts from writing into the same block of the prefix cache.

Where a prompt goes on from the end of an earlier sequence, the library hands it that sequence's last block and lets it
fill the rest in place. Two such prompts would overwrite each other's tokens. Only an answer that has begun gets a copy.
"""

from collections.abc import Iterable
from os.path import commonprefix
from pathlib import Path

import numpy as np

from corkage.config.task_settings import LanguageSettings
from corkage.devices.targets import CPU, Target
from corkage.engines.files import VISION_MODEL
from corkage_client.wire.datatypes import Array

Prompt = Array | str
# A block has this many tokens on a GPU, and twice as many on a CPU.
_SMALLEST_BLOCK = 16


def can_share_blocks(folder: Path, settings: LanguageSettings, target: Target) -> bool:
    """Whether a model gives right answers with a prefix cache."""
    # In this mode the library gives a prompt a copy of a shared block, but forgets to fill the copy.
    if settings.dynamic_split_fuse is False:
        return False
    # It also mixes up blocks once it has none left. To prevent that takes the cache's limit and each prompt's size.
    return not (folder / VISION_MODEL).exists() if settings.cache_size else target == CPU


class SharedBlocks:
    def __init__(self) -> None:
        # For each first token, this is the length of the shortest prompt so far. No sequence has ended any sooner.
        self._shortest: dict[object, int] = {}

    def note(self, prompt: Prompt) -> None:
        self._shortest[prompt[0]] = min(len(prompt), self._shortest.get(prompt[0], len(prompt)))

    def may_collide(self, prompt: Prompt, others: Iterable[Prompt]) -> bool:
        """`others` are the prompts that are being computed, all of which have been noted."""
        return any(other[0] == prompt[0] and _parting(prompt, other) >= self._shortest[prompt[0]] for other in others)


def steps_until_listed(prompt: Prompt) -> int:
    """For how many steps a prompt's blocks are open to harm, from the one that gives its first token.

    An answer gets no copy of a block that its prompt has filled to the end. That block is listed under the earlier
    sequence until the next step, and another prompt could still be given it.
    """
    return 2 if isinstance(prompt, str) or len(prompt) % _SMALLEST_BLOCK == 0 else 1


def _parting(one: Prompt, other: Prompt) -> int:
    """The latest place where an earlier sequence may have ended, for the two to harm each other."""
    if isinstance(one, str) and isinstance(other, str):
        # Even the same text may come with other images.
        return len(commonprefix([one, other]))  # noqa: RUF071
    differences = np.flatnonzero(one[: len(other)] != other[: len(one)])
    # Even equal tokens do harm, since a prompt that has got less far spoils the rest of its block.
    return int(differences[0]) if len(differences) else min(len(one), len(other)) - (len(one) == len(other))
