"""The command line. Flags come from the settings models, so each has one name, one check and one help text."""

import argparse
import os
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from corkage.config.unsupported import UNSUPPORTED_KEYS
from corkage.errors import UsageError, suggestion

if TYPE_CHECKING:
    from corkage.config.fields import Section

# These tune machinery that Corkage does not have.
_OVMS_INTERNALS = (
    "grpc_workers",
    "grpc_max_threads",
    "grpc_memory_quota",
    "rest_workers",
    "custom_node_resources_cleaner_interval_seconds",
)
IGNORED_FLAGS = {
    **dict.fromkeys(_OVMS_INTERNALS, "they tune OVMS's own threads and pools"),
    "model_type": "a speech model's files tell its type",
}
_UNSUPPORTED_FLAGS = {
    **UNSUPPORTED_KEYS,
    "sequence_cleaner_poll_wait_minutes": UNSUPPORTED_KEYS["stateful"],
    "verbose_response": "replies hold no debugging fields; the route tokenize shows a text's tokens",
    "trace_path": 'for the time per operation, set "PERF_COUNT": true in plugin_config',
}


class Parser(argparse.ArgumentParser):
    """argparse, with flags made from settings and with mistakes raised as UsageError."""

    def __init__(self, prog: str, description: str, epilog: str = "", usage: str | None = None) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(prog, usage, description, epilog, formatter_class=formatter, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")

    def add_settings(self, title: str, settings: "type[Section]", keys: Iterable[str]) -> None:
        # The settings take a quarter of a second to import, and a command that only talks to a server has none.
        from corkage.config.flags import flag_for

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
            flag, _, value = argument.partition("=")
            if reason := _UNSUPPORTED_FLAGS.get(flag.removeprefix("--")):
                if value.lower() == "false":
                    continue
                raise UsageError(f"{flag}: {reason}")
            known = [option for action in self._actions for option in action.option_strings]
            self.error(f"unknown {'flag' if flag.startswith('-') else 'argument'} {flag}{suggestion(flag, known)}")
        return vars(given)


def _normalised(arguments: Sequence[str]) -> list[str]:
    """Dashes stand for underscores, and a value that argparse would misread is joined to its flag."""
    normalised: list[str] = []
    for argument in arguments:
        flag, equals, value = argument.partition("=")
        if normalised and _would_be_misread(argument, normalised[-1]):
            normalised[-1] += f"={argument}"
        elif argument.startswith("--"):
            normalised.append(f"--{flag[2:].replace('-', '_')}{equals}{value}")
        else:
            normalised.append(argument)
    return normalised


def _would_be_misread(value: str, before: str) -> bool:
    """It takes `-0.5,1` for a flag, and does not know that a flag which is not supported may have a value."""
    # The value of this flag is another program's flags.
    if before == "--extra_quantization_params":
        return True
    if before.removeprefix("--") in _UNSUPPORTED_FLAGS:
        return before.startswith("--") and value.lower() == "false"
    return before.startswith("--") and value[:1] == "-" and value[1:2].isdigit()


def with_environment(given: dict[str, Any]) -> dict[str, Any]:
    repository = os.environ.get("OVMS_MODEL_REPOSITORY_PATH")
    return {"model_repository_path": repository} | given if repository else given


def with_usual_ports(given: dict[str, Any]) -> dict[str, Any]:
    """As in OVMS, 0 turns a port off beside one that is given. Where no port is above 0, it picks a free one."""
    if "port" not in given and "rest_port" not in given:
        given = given | {"port": 9000, "rest_port": 8000}
    zeros = [key for key in ("port", "rest_port", "probe_port") if re.fullmatch(r"\s*0+\s*", str(given.get(key)))]
    has_fixed_port = any(key in given and key not in zeros for key in ("port", "rest_port"))
    return given | dict.fromkeys(zeros) if has_fixed_port else given
