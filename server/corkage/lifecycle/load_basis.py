"""Why a loaded model file is trusted, and the memory of checks in which that can be taken back."""

from dataclasses import dataclass
from typing import Any, cast

from corkage.config.accuracy import Accuracy
from corkage.devices.memory_budget import usable_memory
from corkage.runtime.threads import run_blocking
from corkage.servables.loading import ModelLoadSpec
from corkage.storage.loaded_files import LoadedFiles
from corkage.verification.cache_files import CacheFile, Kept
from corkage.verification.ladders import Ladder
from corkage.verification.verdicts import Verdict
from corkage.verification.verifier import bytes_on_disk

_BYTES_OF_A_PROCESS = 2**28


@dataclass
class LoadBasis:
    spec: ModelLoadSpec
    files: LoadedFiles
    # A model that runs unbatched on its reference has no verdict.
    verdict: tuple[Verdict, CacheFile[Verdict]] | None
    # Only a model with an accuracy has the file, and it has no ladder until its rungs have been tried.
    ladder_file: CacheFile[Ladder] | None = None
    ladder: Ladder | None = None

    @property
    def judged_in(self) -> str | None:
        """The precision whose rounding spot checks allow for, or None if there are none."""
        if self.spec.settings.verify == "off":
            return None
        return "FP32" if self.spec.selection.rung else self.verdict[0].judged_in if self.verdict else None

    @property
    def accuracy_in_force(self) -> Accuracy | None:
        """A model that has stayed in FP32 is held to the usual tolerance."""
        return self.spec.settings.accuracy if self.spec.selection.rung else None

    def why_not_read_again(self, copies: int) -> str | None:
        """What keeps another process from holding that many copies of the model. Blocks."""
        if not self.files.are_unchanged():
            return "its files have changed since it was loaded"
        # In a container, running out of memory would end the server too.
        if usable_memory().available < (needed := _BYTES_OF_A_PROCESS + copies * bytes_on_disk(self.spec)):
            return f"that needs {needed / 1e6:.0f} MB of free memory"
        return None


class CheckMemory:
    """What is found while the server runs holds until it stops, even if the cache is off or cannot be written."""

    def __init__(self) -> None:
        self._held: dict[str, Any] = {}

    async def read(self, file: CacheFile[Kept]) -> Kept | None:
        return cast(Kept | None, self._held.get(file.name)) or await run_blocking(file.read)

    async def keep(self, file: CacheFile[Kept], kept: Kept, *, on_disk: bool = True) -> None:
        self._held[file.name] = kept
        if on_disk:
            await run_blocking(lambda: file.write(kept))
