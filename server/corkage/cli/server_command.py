"""`corkage [FLAG ...]`: the flags of a server, and those that do something else in its place."""

import argparse
import logging
from collections.abc import Mapping, Sequence
from importlib import import_module
from itertools import groupby

from corkage import __version__
from corkage.cli.flags import IGNORED_FLAGS, Parser, with_environment, with_usual_ports
from corkage.config.flags import serving_settings
from corkage.config.hub_settings import PULL_SETTINGS
from corkage.config.kind_settings import CODE_SETTINGS, IMAGE_SETTINGS, RESHAPING_SETTINGS
from corkage.config.model_settings import TASK_SETTINGS, ModelSettings
from corkage.config.routing_settings import LOADING_SETTINGS
from corkage.config.server_settings import ServerSettings
from corkage.config.tasks import Task
from corkage.telemetry.logs import configure_logging

log = logging.getLogger(__name__)

_EXAMPLES = """\
examples:
  corkage --model_name resnet --model_path models/resnet.onnx
  corkage --config_path config.json --rest_port 8000 --port 9000
  corkage --model_repository_path models/
  corkage --model_name churn --model_path churn.joblib
  corkage --source_model dslim/bert-base-NER
  corkage --source_model Xenova/all-MiniLM-L6-v2
  corkage --source_model HuggingFaceTB/SmolLM2-135M-Instruct
"""
# Each of these flags runs the function of its name in a module of this package, instead of a server.
_MODES = {
    "list_models": ("config_editing", "List the models in --model_repository_path."),
    "add_to_config": ("config_editing", "Add the model that the flags describe to --config_path."),
    "remove_from_config": ("config_editing", "Remove --model_name from --config_path."),
    "pull": ("model_folders", "Fetch --source_model, and print its folder."),
    "configure": ("model_folders", "Write a graph.pbtxt for a task into --model_path."),
}
_PREPROCESSING_FLAGS = (*RESHAPING_SETTINGS, *IMAGE_SETTINGS)
_SECURITY_FLAGS = (
    "api_key_file",
    "tls_cert",
    "tls_key",
    "tls_client_ca",
    "allowed_hosts",
    "allowed_origins",
    "allowed_methods",
    "allowed_headers",
    "allow_credentials",
    "allow_shared_memory",
    "allowed_media_domains",
    "allowed_local_media_path",
)
_MONITORING_FLAGS = ("log_level", "log_path", "log_format", "access_log", "metrics_enable", "metrics_list")
_SOURCE_FLAGS = ("config_path", "model_repository_path", "file_system_poll_wait_seconds", "allow_model_control")
_MEMORY_FLAGS = (*LOADING_SETTINGS, "max_loaded_models")


def _parser(summaries: Mapping[str, str]) -> Parser:
    commands = "".join(f"  corkage {name:9} {summary}\n" for name, summary in summaries.items())
    parser = Parser(
        "corkage",
        "Serves models over KServe gRPC and REST, and an OpenAI-style API.\nDashes work in place of underscores.",
        f"commands:\n{commands}\n{_EXAMPLES}",
        usage="corkage [FLAG ...]  or  corkage COMMAND [ARGUMENT ...]",
    )
    parser.add_argument("--version", action="version", version=f"Corkage {__version__}")
    grouped = {*_PREPROCESSING_FLAGS, *TASK_SETTINGS, *CODE_SETTINGS}
    grouped |= {*PULL_SETTINGS, *_SOURCE_FLAGS, *_MEMORY_FLAGS, *_MONITORING_FLAGS, *_SECURITY_FLAGS}
    parser.add_settings("one model", ModelSettings, [k for k in ModelSettings.model_fields if k not in grouped])
    parser.add_settings("its shapes and preprocessing", ModelSettings, _PREPROCESSING_FLAGS)
    listed = ["task", "num_streams", "max_length", "truncate"]
    parser.add_settings("tasks", ModelSettings, listed)
    for task in Task:
        keys = [key for key in TASK_SETTINGS if key in task.kind.settings.model_fields]
        if own := [key for key in keys if key not in listed]:
            parser.add_settings(f"the task {task}", ModelSettings, own)
    parser.add_settings("from the hub", ModelSettings, PULL_SETTINGS)
    parser.add_settings("Python code and graphs", ModelSettings, CODE_SETTINGS)
    parser.add_settings("many models", ServerSettings, _SOURCE_FLAGS)
    parser.add_settings("when models are in memory, unless a config says otherwise", ServerSettings, _MEMORY_FLAGS)
    parser.add_settings("the server", ServerSettings, [k for k in ServerSettings.model_fields if k not in grouped])
    parser.add_settings("logs and metrics", ServerSettings, _MONITORING_FLAGS)
    parser.add_settings("security", ServerSettings, _SECURITY_FLAGS)
    editing = parser.add_argument_group("instead of serving").add_mutually_exclusive_group()
    for flag, (_, summary) in _MODES.items():
        editing.add_argument(f"--{flag}", dest="mode", action="store_const", const=flag, help=summary)
    for flag in IGNORED_FLAGS:
        parser.add_argument(f"--{flag}", default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    return parser


def run(arguments: Sequence[str], commands: Mapping[str, str]) -> int:
    """The help also lists the `commands`, each with its summary."""
    parser = _parser(commands)
    if not arguments:
        parser.print_help()
        return 0
    given = with_environment(parser.read(arguments))
    if mode := given["mode"]:
        getattr(import_module(f"corkage.cli.{_MODES[mode][0]}"), mode)(given)
        return 0
    server, model = serving_settings(with_usual_ports(given))
    configure_logging(server.log_level, server.log_path, server.log_format)
    for reason, flags in groupby((flag for flag in IGNORED_FLAGS if flag in given), IGNORED_FLAGS.get):
        log.warning("Ignoring %s: %s", ", ".join(f"--{flag}" for flag in flags), reason)

    from corkage.cli.serve import serve

    serve(server, model)
    return 0
