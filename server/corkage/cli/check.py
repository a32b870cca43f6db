"""`corkage check`"""

import asyncio
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from corkage.cli.flags import Parser
from corkage.config.config_file import ConfigDocument
from corkage.config.flags import validated
from corkage.config.json_files import JsonFile
from corkage.config.server_settings import ServerSettings
from corkage.config.triton_config import TRITON_CONFIG
from corkage.errors import ConfigError, LoadError, printable
from corkage.formats.table import names_a_file
from corkage.lifecycle.load_log import engine_summary
from corkage.serving.records import Records, all_failures
from corkage.storage.interface import is_remote
from corkage.tools.checking.loading import interface_changes, load_each
from corkage.tools.checking.subject import CheckedModels, config_subject, folder_subject
from corkage.tools.checking.summary import summary

_SERVER_FLAGS = [
    "config_path",
    "model_repository_path",
    "load",
    "cache_dir",
    "cpu_extension",
    "fast_precision",
    "workers",
]


def run(arguments: Sequence[str]) -> int:
    parser = Parser(
        "corkage check",
        "Loads the models of a config or a repository without serving them. It says what will serve, what will not,\n"
        "and how they differ from OVMS or Triton. Exits with 1 if there is any problem.",
        usage="corkage check [PATH] [FLAG ...]",
    )
    parser.add_argument("path", metavar="PATH", nargs="?", help="A config, a folder or a bucket. Default: config.json.")
    parser.add_argument("--no_load", action="store_true", help="Check only the file, for a machine without the models.")
    parser.add_argument("--schema", action="store_true", help="Print the JSON Schema of config.json instead.")
    parser.add_settings("the server", ServerSettings, _SERVER_FLAGS)
    given = parser.read(arguments)
    if given["schema"]:
        print(json.dumps(ConfigDocument.model_json_schema(), indent=2))
        return 0

    server = validated(ServerSettings, given)
    try:
        subject = _subject(given, server)
    except (ConfigError, LoadError, OSError) as error:
        print(f"error: {error}")
        return 1
    config = subject.config
    # Repeats are dropped, since an error in an entry's structure is listed both for the file and for the entry.
    faults = (line for entry in config.entries.values() for line in (entry.error or "").splitlines())
    problems, warnings = list(dict.fromkeys([*config.problems, *faults])), list(config.warnings)
    records = {} if given["no_load"] else asyncio.run(load_each(server, subject))
    problems += [f"{subject.place(name)}: {error}" for name, error in all_failures(records)]
    for name, record in records.items():
        notes = dict.fromkeys(note for each in record.versions.values() for note in each.warnings)
        warnings += [f"{subject.place(name)}: {note}" for note in (*record.warnings, *notes)]
    warnings += [
        f"{subject.place(name)}: {text}" for name, text in asyncio.run(interface_changes(server, subject, records))
    ]

    lines = [*_engines(records), *(f"warning: {each}" for each in warnings), *(f"error: {each}" for each in problems)]
    lines += [] if given["no_load"] else summary(subject, records, server)
    names = config.entries.keys() | records
    lines += [f"{subject.location}: {_count(len(names), 'model')}, {_count(len(problems), 'problem')}"]
    print(printable("\n".join(lines).lstrip("\n")))
    return int(bool(problems))


def _subject(given: dict[str, Any], server: ServerSettings) -> CheckedModels:
    if not given["path"] and not server.config_path and server.model_repository_path:
        return folder_subject(server.model_repository_path, server.cache_dir, may_be_one_model=False)
    location = given["path"] or str(server.config_path or "config.json")
    if Path(location).name == TRITON_CONFIG:
        location = os.path.dirname(location) or "."
    # A transformer's folder has a config.json too.
    if (own := Path(location, "config.json")).is_file() and JsonFile(own).mentions("model_config"):
        return config_subject(own)
    if is_remote(location) or Path(location).is_dir() or names_a_file(location):
        return folder_subject(location, server.cache_dir, may_be_one_model=True)
    return config_subject(Path(location))


def _engines(records: Records) -> list[str]:
    return [
        f"{name}, version {version}: {engine_summary(loaded.info)}, because {loaded.info.description['backend_reason']}"
        f"\n  verification: {loaded.verification}"
        for name, record in records.items()
        for version, loaded in sorted(record.versions.items())
        if loaded.verification
    ]


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
