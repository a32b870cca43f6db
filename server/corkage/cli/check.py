"""`corkage check CONFIG`"""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path

from corkage.app import without_ports
from corkage.cli.flags import Parser
from corkage.config.config_file import Config, ConfigDocument, read_config
from corkage.config.flags import validated
from corkage.config.json_files import JsonFile
from corkage.config.server_settings import ServerSettings
from corkage.errors import ConfigError
from corkage.repository.load_log import engine_summary
from corkage.repository.records import all_failures


def run(arguments: Sequence[str]) -> int:
    parser = Parser(
        "corkage check",
        "Validates a config and loads its models without serving them. Exits with 1 if there is any problem.",
        usage="corkage check [CONFIG] [FLAG ...]",
    )
    parser.add_argument("config", metavar="CONFIG", nargs="?", help="The same as --config_path. Default: config.json.")
    parser.add_argument("--no_load", action="store_true", help="Check only the file, for a machine without the models.")
    parser.add_argument("--schema", action="store_true", help="Print the JSON Schema of config.json instead.")
    parser.add_settings(
        "the server", ServerSettings, ["config_path", "cache_dir", "cpu_extension", "fast_precision", "workers"]
    )
    given = parser.read(arguments)
    if given["schema"]:
        print(json.dumps(ConfigDocument.model_json_schema(), indent=2))
        return 0

    path = Path(given["config"] or given.pop("config_path", "config.json"))
    try:
        file = JsonFile(path)
        config = read_config(file)
    except ConfigError as error:
        print(f"error: {error}")
        return 1
    # Repeats are dropped, since an error in an entry's structure is listed both for the file and for the entry.
    faults = (line for entry in config.entries.values() for line in (entry.error or "").splitlines())
    problems, warnings = list(dict.fromkeys([*config.problems, *faults])), list(config.warnings)
    if not given["no_load"]:
        asyncio.run(_load(validated(ServerSettings, given | {"config_path": path}), file, config, problems, warnings))

    for kind, lines in (("warning", warnings), ("error", problems)):
        for line in lines:
            print(f"{kind}: {line}")
    print(f"{path}: {_count(len(config.entries), 'model')}, {_count(len(problems), 'problem')}")
    return int(bool(problems))


async def _load(
    server: ServerSettings, file: JsonFile, config: Config, problems: list[str], warnings: list[str]
) -> None:
    def place(name: str) -> str:
        return (
            f"{file.place(config.locations[name])} ({name})" if name in config.locations else f"{name}, in a subconfig"
        )

    entries = [entry for entry in config.entries.values() if not entry.error]
    async with without_ports(server, entries, probe_first=True) as service:
        problems += [f"{place(name)}: {error}" for name, error in all_failures(service.registry.records)]
        for name, record in service.registry.records.items():
            notes = dict.fromkeys(note for each in record.versions.values() for note in each.warnings)
            warnings += [f"{place(name)}: {note}" for note in (*record.warnings, *notes)]
            for version, loaded in sorted(record.versions.items()):
                if loaded.verification:
                    reason = loaded.info.description["backend_reason"]
                    print(f"{name}, version {version}: {engine_summary(loaded.info)}, because {reason}")
                    print(f"  verification: {loaded.verification}")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
