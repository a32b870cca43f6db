"""Keeps what the checks have found on disk, so that only the first start with a model pays for them."""

import hashlib
import logging
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Generic, TypeVar

from pydantic import TypeAdapter

from corkage.config.kind_settings import IMAGE_SETTINGS, RESHAPING_SETTINGS, split_named_file, with_folders_opened
from corkage.config.server_settings import ServerSettings
from corkage.engines.inventory import describe_machine
from corkage.errors import LoadError
from corkage.servables.loading import ModelLoadSpec

log = logging.getLogger(__name__)

Kept = TypeVar("Kept")

_SETTINGS_THAT_MATTER = (*IMAGE_SETTINGS, *RESHAPING_SETTINGS)


class ModelContents:
    """Hashes of all that a model's answers depend on, whichever way it is run. Its methods block."""

    def __init__(self, spec: ModelLoadSpec, server: ServerSettings) -> None:
        settings, onnx_info = spec.settings, spec.selection.onnx_info
        try:
            others = [
                server.cpu_extension,
                *(split_named_file(each)[1] for each in with_folders_opened(settings.verify_inputs)),
            ]
        except OSError as error:
            raise LoadError(f"verify_inputs: {error}") from None
        self._files = spec.files() + [each for each in others if each and each.is_file()]
        self._fingerprints = self._take_fingerprints()
        self.facts = [
            [
                (file.name, onnx_info.sha256 if onnx_info and file == spec.path else digest(file))
                for file in self._files
            ],
            [split_named_file(each)[0] for each in settings.verify_inputs],
            [getattr(settings, key) for key in _SETTINGS_THAT_MATTER],
            describe_machine(),
            _own_code(),
        ]

    def are_unchanged(self) -> bool:
        try:
            return self._take_fingerprints() == self._fingerprints
        except OSError:
            return False

    def _take_fingerprints(self) -> list[tuple[int, int, int]]:
        return [(each.st_ctime_ns, each.st_size, each.st_ino) for each in map(Path.stat, self._files)]


class CacheFile(Generic[Kept]):
    """Its name hashes all that its content depends on, so an existing one is valid. Its methods block."""

    def __init__(self, folder: Path | None, facts: Iterable[object], form: TypeAdapter[Kept]) -> None:
        """With no folder, nothing is kept."""
        self.name = hashlib.sha256(repr(list(facts)).encode(errors="backslashreplace")).hexdigest()[:32]
        self._file, self._form = folder / f"{self.name}.json" if folder else None, form

    def read(self) -> Kept | None:
        """Gives None unless the file is just as `write` left it."""
        try:
            content = self._file.read_bytes() if self._file else b""
            kept = self._form.validate_json(content.partition(b"\n")[0])
        except (OSError, ValueError):
            return None
        return kept if content == self._sealed(kept) else None

    def write(self, kept: Kept) -> None:
        try:
            if self._file:
                self._file.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(prefix=".draft-", dir=self._file.parent) as folder:
                    draft = Path(folder, "verdict")
                    draft.write_bytes(self._sealed(kept))
                    draft.replace(self._file)
        except OSError as error:
            log.info("The next start will verify again, since %s cannot be written: %s", self._file, error.strerror)

    def _sealed(self, kept: Kept) -> bytes:
        """The content on one line, and on a second its checksum, which shows any damage or edit."""
        line = self._form.dump_json(kept)
        return b'%s\n"%s"\n' % (line, hashlib.sha256(self.name.encode() + line).hexdigest().encode())


def digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


@cache
def _own_code() -> list[str]:
    """Hashes of the code that compiles and compares models. Changing it outdates findings, as a new engine does."""
    package, parts = Path(__file__).parents[1], ("accuracy", "engines", "verification")
    return [digest(file) for part in parts for file in sorted(package.glob(f"{part}/**/*.py"))]
