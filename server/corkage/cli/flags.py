"""The command line. Flags come from the settings models, so each has one name, one check and one help text."""

import argparse
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pydantic import ValidationError

from corkage.config.config_file import resolve_path
from corkage.config.fields import Section
from corkage.config.model_settings import UNSUPPORTED_KEYS, ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.errors import ConfigError, suggestion

Settings = TypeVar("Settings", bound=Section)

_MODEL_FLAG_NAMES = {"name": "model_name", "base_path": "model_path"}
# These tune machinery that Corkage does not have.
OVMS_INTERNALS = (
    "grpc_workers",
    "grpc_max_threads",
    "grpc_memory_quota",
    "rest_workers",
    "custom_node_resources_cleaner_interval_seconds",
)
_GENERATIVE = "OVMS's generative API is not supported"
_UNSUPPORTED_FLAGS = {
    **UNSUPPORTED_KEYS,
    "sequence_cleaner_poll_wait_minutes": UNSUPPORTED_KEYS["stateful"],
    **dict.fromkeys(["pull", "source_model"], f"{_GENERATIVE}; for a model on the hub, use --model_path hf://org/repo"),
    **dict.fromkeys(["task", "configure", "verbose_response"], _GENERATIVE),
    **dict.fromkeys(["allowed_local_media_path", "allowed_media_domains"], _GENERATIVE),
    "trace_path": 'for the time per operation, set "PERF_COUNT": true in plugin_config',
}


class UsageError(ConfigError):
    """The command line is wrong."""


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str = "", usage: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, epilog, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")

    def add_settings(self, title: str, settings: type[Section], keys: Iterable[str]) -> None:
        group = self.add_argument_group(title)
        for key in keys:
            field = settings.model_fields[key]
            # As in OVMS, a boolean flag stands alone or takes a value.
            options: dict[str, Any] = {"metavar": "VALUE"}
            if field.annotation in (bool, bool | None):
                options = {"nargs": "?", "const": "true", "metavar": "BOOL"}
            help_text = (field.description or "").replace("%", "%%")
            group.add_argument(flag_for(key), dest=key, default=argparse.SUPPRESS, help=help_text, **options)

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        given, unknown = self.parse_known_intermixed_args(_normalised(arguments))
        for argument in unknown:
            flag = argument.partition("=")[0]
            if reason := _UNSUPPORTED_FLAGS.get(flag.removeprefix("--")):
                raise UsageError(f"{flag}: {reason}")
            known = [option for action in self._actions for option in action.option_strings]
            self.error(f"unknown {'flag' if flag.startswith('-') else 'argument'} {flag}{suggestion(flag, known)}")
        return vars(given)


def flag_for(key: str) -> str:
    return f"--{_MODEL_FLAG_NAMES.get(key, key)}"


def _normalised(arguments: Sequence[str]) -> list[str]:
    """Dashes stand for underscores, and a value such as `-0.5,1` is not taken for a flag."""
    normalised: list[str] = []
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if argument.startswith("--"):
            normalised.append(f"--{flag[2:].replace('-', '_')}{equals}{value}")
        elif argument[:1] == "-" and argument[1:2].isdigit() and normalised and normalised[-1].startswith("--"):
            normalised[-1] += f"={argument}"
        else:
            normalised.append(argument)
    return normalised


def only(settings: type[Section], given: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in given.items() if key in settings.model_fields}


def validated(settings: type[Settings], given: dict[str, Any]) -> Settings:
    try:
        return settings.model_validate(only(settings, given))
    except ValidationError as failure:
        problems = [
            ": ".join(
                [
                    *map(flag_for, map(str, error["loc"][:1])),
                    *[part for part in error["loc"][1:] if isinstance(part, str)],
                    error["msg"],
                ]
            )
            for error in failure.errors()
        ]
        raise UsageError("\n".join(problems)) from None


def with_environment(given: dict[str, Any]) -> dict[str, Any]:
    repository = os.environ.get("OVMS_MODEL_REPOSITORY_PATH")
    return {"model_repository_path": repository} | given if repository else given


def serving_settings(given: dict[str, Any]) -> tuple[ServerSettings, ModelSettings | None]:
    """The server's settings, and the one model that the flags name, if they do."""
    server = validated(ServerSettings, given)
    model_flags = only(ModelSettings, given)
    if not model_flags:
        if not server.config_path and not server.model_repository_path:
            raise UsageError(
                "nothing to serve: give --model_name and --model_path, --config_path, or --model_repository_path"
            )
        return server, None
    if server.config_path:
        flags = ", ".join(map(flag_for, model_flags))
        raise UsageError(f"{flags} cannot be combined with --config_path; put each model's settings in the file")
    if "name" not in model_flags or not (model_flags.get("base_path") or server.model_repository_path):
        raise UsageError("one model needs both --model_name and --model_path")
    path = model_flags.get("base_path") or f"{server.model_repository_path}/{model_flags['name']}"
    return server, validated(ModelSettings, model_flags | {"base_path": resolve_path(path, Path.cwd())})
