"""What is wrong with the checked models, or doubtful. Each line begins with its place."""

from corkage.config.server_settings import ServerSettings
from corkage.serving.records import Records, all_failures
from corkage.tools.checking.loading import interface_changes
from corkage.tools.checking.subject import CheckedModels


def problems_of(subject: CheckedModels, records: Records) -> list[str]:
    # Repeats are dropped, since an error in an entry's structure is listed both for the file and for the entry.
    faults = (line for entry in subject.config.entries.values() for line in (entry.error or "").splitlines())
    problems = list(dict.fromkeys([*subject.config.problems, *faults]))
    return problems + [f"{subject.place(name)}: {error}" for name, error in all_failures(records)]


async def warnings_of(server: ServerSettings, subject: CheckedModels, records: Records) -> list[str]:
    warnings = list(subject.config.warnings)
    for name, record in records.items():
        notes = dict.fromkeys(note for each in record.versions.values() for note in each.warnings)
        warnings += [f"{subject.place(name)}: {note}" for note in (*record.warnings, *notes)]
    changes = await interface_changes(server, subject, records)
    return warnings + [f"{subject.place(name)}: {text}" for name, text in changes]
