"""Verdicts and their cache on disk, so that only the first start with a model pays for verifying it."""

import hashlib
import logging
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from corkage.config.kind_settings import IMAGE_SETTINGS, RESHAPING_SETTINGS, TensorSettings, split_named_file
from corkage.config.server_settings import ServerSettings
from corkage.engines.files import every_file
from corkage.engines.inventory import describe_machine
from corkage.engines.selection import EngineSelection

log = logging.getLogger(__name__)

_FOLDER = "verdicts"
_SETTINGS_THAT_MATTER = ("plugin_config", "verify_inputs", *IMAGE_SETTINGS, *RESHAPING_SETTINGS)


class Verification(NamedTuple):
    """How a model's answers compare with the reference's, as `.../runtime` shows it."""

    # Only a comparison with another engine can give "agrees".
    status: Literal["agrees", "differs", "unchecked"]
    reference: str | None = None
    # The difference is a fraction of an output's largest value.
    largest_difference: float | None = None
    reason: str | None = None

    @property
    def warning(self) -> str | None:
        return f"its answers may be wrong: {self.reason}" if self.status == "differs" else None

    def __str__(self) -> str:
        if self.status != "agrees":
            return f"{self.status}, since {self.reason}"
        return f"agrees with {self.reference} to within {self.largest_difference:g} of the largest output"


class BatchObjection(NamedTuple):
    """What speaks against merging a model's requests, or against padding them."""

    setting: Literal["dynamic_batching", "padding"]
    # If not, the check could not be made.
    is_proven: bool
    reason: str


class Verdict(NamedTuple):
    """All that the checks have found about one way to run a model."""

    verification: Verification
    objection: BatchObjection | None = None
    # This is why the way cannot be trusted, although no wrong answer was seen.
    declined: str | None = None


_STORED = TypeAdapter(Verdict)


class VerdictFile:
    """The cache file of one verdict. Its name hashes all that the verdict depends on, so an existing one is valid."""

    def __init__(
        self, path: Path, settings: TensorSettings, selection: EngineSelection, server: ServerSettings
    ) -> None:
        """This reads every file of the model and blocks, so call it on a thread."""
        self._files = every_file(path, selection.onnx_info.external_files if selection.onnx_info else [])
        others = [server.cpu_extension, *(split_named_file(each)[1] for each in settings.verify_inputs)]
        self._files += [each for each in others if each and each.is_file()]
        self._fingerprints = self._take_fingerprints()
        facts = [
            [
                (file.name, selection.onnx_info.sha256 if selection.onnx_info and file == path else _digest(file))
                for file in self._files
            ],
            [getattr(settings, key) for key in _SETTINGS_THAT_MATTER],
            settings.dynamic_batching and [settings.dynamic_batching.padding],
            selection._replace(reason="", onnx_info=None),
            (server.fast_precision, server.workers),
            describe_machine(),
            _own_code(),
        ]
        self._name = hashlib.sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()[:32]
        folder = server.cache_folder / _FOLDER
        self._file = folder / f"{self._name}.json" if settings.allow_cache is not False else None

    def read(self) -> Verdict | None:
        """Gives None unless the file is just as `write` left it."""
        try:
            content = self._file.read_bytes() if self._file else b""
            verdict = _STORED.validate_json(content.partition(b"\n")[0])
        except (OSError, ValueError):
            return None
        return verdict if content == self._sealed(verdict) else None

    def write(self, verdict: Verdict) -> None:
        try:
            # If the files have changed since they were hashed, the verdict may not match its name, so it is not kept.
            if self._file and self._take_fingerprints() == self._fingerprints:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".draft-", dir=self._file.parent) as folder:
                    draft = Path(folder, "verdict")
                    draft.write_bytes(self._sealed(verdict))
                    draft.replace(self._file)
        except OSError as error:
            log.info("The next start will verify again, since %s cannot be written: %s", self._file, error.strerror)

    def _sealed(self, verdict: Verdict) -> bytes:
        """The verdict on one line, and on a second its checksum, which shows any damage or edit."""
        line = _STORED.dump_json(verdict)
        return b'%s\n"%s"\n' % (line, hashlib.sha256(self._name.encode() + line).hexdigest().encode())

    def _take_fingerprints(self) -> list[tuple[int, int, int]]:
        return [(each.st_ctime_ns, each.st_size, each.st_ino) for each in map(Path.stat, self._files)]


def has_verdicts(server: ServerSettings) -> bool:
    return os.path.isdir(server.cache_folder / _FOLDER)


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@cache
def _own_code() -> list[str]:
    """Hashes of the code that compiles and compares models. Changing it outdates verdicts, as a new engine does."""
    package = Path(__file__).parents[1]
    return [_digest(file) for part in ("engines", "verification") for file in sorted(package.glob(f"{part}/**/*.py"))]
