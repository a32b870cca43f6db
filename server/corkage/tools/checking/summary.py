"""The end of `corkage check`: what will serve, what will not and why, and what a migrating user will find changed."""

import textwrap
from collections.abc import Iterator, Sequence

from corkage.config.config_file import ModelEntry
from corkage.config.server_settings import ServerSettings
from corkage.formats.discovery import ModelScan
from corkage.lifecycle.scanner import Scanner
from corkage.serving.records import ModelRecord, Records
from corkage.tools.checking.differences import FROM_OVMS, FROM_TRITON, ServedModel
from corkage.tools.checking.subject import CheckedModels

_WIDTH, _LONGEST_REASON, _MOST_NAMES = 120, 300, 12
_MIGRATION_PAGE = "docs/reference/ovms-and-triton.md explains each difference, and has those that apply to every model."


def summary(subject: CheckedModels, records: Records, server: ServerSettings) -> list[str]:
    entries = subject.config.entries
    serving = {name: each for name, each in records.items() if each.default and not each.default.error}
    failures = {name: entry.error for name, entry in entries.items() if entry.error}
    failures |= {label: reason for name, record in records.items() for label, reason in _failures(name, record)}

    lines = [""]
    if subject.config.problems:
        lines += ["The server will not start until the errors in the file's keys and values are mended. Then:"]
    names = [_with_versions(name, record) for name, record in serving.items()]
    lines += [f"Will serve: {len(names) or 'nothing'}", *_indented(", ".join(names))]
    if failures:
        lines += [f"Will not serve: {len(failures)}"]
        for label, reason in failures.items():
            lines += _indented(f"{label}: {textwrap.shorten(reason, _LONGEST_REASON, placeholder=' ...')}")
    return [*lines, *_differences(subject, serving, server), ""]


def _failures(name: str, record: ModelRecord) -> Iterator[tuple[str, str]]:
    if record.error:
        yield name, str(record.error)
    for version, status in sorted(record.statuses.items()):
        if status.failure:
            yield f"{name}, version {version}" if len(record.statuses) > 1 else name, str(status.failure)


def _with_versions(name: str, record: ModelRecord) -> str:
    versions = sorted(record.versions)
    if versions == [1] and len(record.statuses) == 1:
        return name
    return f"{name} (version{'s' * (len(versions) > 1)} {', '.join(map(str, versions))})"


def _differences(subject: CheckedModels, serving: Records, server: ServerSettings) -> list[str]:
    models: dict[str, list[ServedModel]] = {}
    is_tritons = False
    for name in subject.config.entries | dict.fromkeys(serving):
        versions = serving[name].versions if name in serving else {}
        entry = subject.config.entries.get(name) or ModelEntry(next(iter(versions.values())).settings)
        scan = Scanner(server.cache_dir).scan(entry)
        if isinstance(scan, ModelScan) and scan.entry:
            # Triton has no config.json, and OVMS no config.pbtxt.
            is_tritons |= scan.entry.triton.exists and not subject.file
            main_files = {version: each.main for version, each in scan.sources.items()}
            models[name] = [
                ServedModel(loaded, main, entry.settings.base_path.endswith(main), scan.entry.triton)
                for version, loaded in versions.items()
                if (main := main_files.get(version)) is not None
            ]

    origin, differences = ("Triton", FROM_TRITON) if is_tritons else ("OVMS", FROM_OVMS)
    lines: list[str] = []
    for difference in differences:
        if names := [name for name, versions in models.items() if any(map(difference.applies_to, versions))]:
            lines += _indented(f"{_some_of(names)}: {difference.text}")
    heading = f"Differs from {origin} for these models:{'' if lines else ' nothing'}"
    return [heading, *lines, _MIGRATION_PAGE] if serving else []


def _some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


def _indented(text: str) -> list[str]:
    return textwrap.wrap(
        text, _WIDTH, initial_indent="  ", subsequent_indent="    ", break_long_words=False, break_on_hyphens=False
    )
