"""`corkage check`"""

import asyncio
import json
from collections.abc import Sequence

from corkage.cli.flags import Parser
from corkage.config.config_file import ConfigDocument
from corkage.config.flags import validated
from corkage.config.server_settings import ServerSettings
from corkage.errors import ConfigError, LoadError, printable
from corkage.lifecycle.load_log import engine_summary
from corkage.runtime.process import keep_scratch_files_in
from corkage.serving.records import Records
from corkage.tools.checking.findings import problems_of, warnings_of
from corkage.tools.checking.loading import load_each
from corkage.tools.checking.subject import find_subject
from corkage.tools.checking.summary import summary
from corkage.tools.wording import counted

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
        subject = find_subject(given["path"], server)
    except (ConfigError, LoadError, OSError) as error:
        print(f"error: {error}")
        return 1
    keep_scratch_files_in(server.cache_folder)
    records = {} if given["no_load"] else asyncio.run(load_each(server, subject))
    problems, warnings = problems_of(subject, records), asyncio.run(warnings_of(server, subject, records))

    lines = [*_engines(records), *(f"warning: {each}" for each in warnings), *(f"error: {each}" for each in problems)]
    lines += [] if given["no_load"] else summary(subject, records, server)
    names = subject.config.entries.keys() | records
    lines += [f"{subject.location}: {counted(len(names), 'model')}, {counted(len(problems), 'problem')}"]
    print(printable("\n".join(lines).lstrip("\n")))
    return int(bool(problems))


def _engines(records: Records) -> list[str]:
    return [
        f"{name}, version {version}: {engine_summary(loaded.info)}, because {loaded.info.description['backend_reason']}"
        f"\n  verification: {loaded.verification}"
        + (f"\n  accuracy: {loaded.accuracy['summary']}" if loaded.accuracy else "")
        for name, record in records.items()
        for version, loaded in sorted(record.versions.items())
        if loaded.verification
    ]
