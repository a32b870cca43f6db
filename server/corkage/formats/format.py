"""What a format is, and what it finds."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from corkage.config.config_file import ModelEntry
from corkage.config.kind_settings import HandlerSettings
from corkage.config.model_settings import ModelSettings
from corkage.storage.interface import Folder, Storage
from corkage.tasks.graph_file import TaskGraph

# This maps each main file that has been read to the weight files that it names.
NamedFiles = Mapping[str, Collection[str]]
# These are by the path below the storage's root. A file that does not exist has None, or is left out.
Fingerprints = dict[str, Hashable | None]


class TaskSource(NamedTuple):
    """What is known of a task before its model's files are fetched."""

    # If so, the tokenizer lies one folder above the model's file.
    is_in_subfolder: bool = False
    graph: TaskGraph | None = None
    # Nobody has asked for a task, so the model serves its tensors unless its files tell of one.
    is_implied: bool = False


class VersionFiles(NamedTuple):
    """The files of one version, by their paths below the storage's root. Equality changes when any file does."""

    main: str
    fingerprints: tuple[tuple[str, Hashable], ...]
    # The error is set, in place of any files, if the version's folder holds nothing that can be loaded.
    error: str | None = None
    # These data files have changed since the code that serves this version read them.
    changed_data: tuple[tuple[str, Hashable], ...] = ()
    task: TaskSource | None = None
    # Discovery fills this in, from the row of the table that has found the files.
    format: "Format | None" = None

    @classmethod
    def of(cls, main: str, fingerprints: Mapping[str, Hashable | None]) -> "VersionFiles":
        return cls(
            main,
            tuple(sorted((path, fingerprint) for path, fingerprint in fingerprints.items() if fingerprint is not None)),
        )

    @property
    def runs_code(self) -> bool:
        """Whether users' own code or graph serves them, which may read and write further files as it starts."""
        return bool(self.format and self.format.runs_code and not self.format.handler)

    @property
    def runs_in_python(self) -> bool:
        return bool(self.format and (self.format.runs_code or self.format.handler))

    def with_files(self, more: Mapping[str, Hashable | None]) -> "VersionFiles":
        return self._replace(fingerprints=self.of(self.main, {**dict(self.fingerprints), **more}).fingerprints)

    def has_files_of(self, other: "VersionFiles | None") -> bool:
        return other is not None and (self.main, self.fingerprints) == (other.main, other.fingerprints)


class Place(NamedTuple):
    """A folder in which to look for the files of one version."""

    folder: Folder
    # This is the folder's path below the storage's root.
    prefix: str = ""
    named: NamedFiles = MappingProxyType({})
    # A pull looks for files before there is an entry, and so goes by the default settings.
    entry: ModelEntry = ModelEntry(ModelSettings(name="unnamed"))
    # Only a remote folder needs this, to read a file.
    storage: Storage | None = None

    def child(self, name: str) -> "Place":
        return self._replace(folder=self.folder.child(name), prefix=f"{self.prefix}{name}/")

    def fingerprints(self, names: Iterable[str]) -> Fingerprints:
        """Those of the files that exist."""
        found = {self.prefix + name: self.folder.fingerprint(name) for name in names}
        return {path: fingerprint for path, fingerprint in found.items() if fingerprint is not None}

    def version(self, main: str, *others: str) -> VersionFiles:
        """The version that is made of these files of the folder."""
        return VersionFiles.of(self.prefix + main, self.fingerprints([main, *others]))


@dataclass(frozen=True, eq=False)
class Format:
    """Both searches give None for what is not theirs, and raise LoadError for what is theirs but cannot be served."""

    # A path that ends in one of these names a file, which `from_file` is then asked about.
    suffixes: tuple[str, ...]
    from_file: Callable[[Place, str], VersionFiles | None]
    in_folder: Callable[[Place], VersionFiles | None]
    # A file for which this holds makes its folder a model's.
    marks_folder: Callable[[str], bool]
    # Messages list this among what they expected.
    described_as: str = ""
    # Such files need `trust_remote_code` if they come from a bucket or the hub.
    runs_code: bool = False
    # This handler serves the files, and gets the main one as `model_file`. Without one, code is its own handler.
    handler: Path | None = None
    # These are the settings that apply where a handler serves the files.
    settings: type[HandlerSettings] = HandlerSettings
