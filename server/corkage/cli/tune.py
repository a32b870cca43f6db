"""`corkage tune MODEL`"""

import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import uvloop

from corkage.cli import tune_report as report
from corkage.cli.flags import Parser
from corkage.cli.latency_plot import add_plot_argument, save_plot
from corkage.cli.remote import add_input_arguments, add_shape_argument, positive
from corkage.config.editing import add_entry, replace_entry, require_unlisted
from corkage.config.fields import decoded
from corkage.config.flags import entry_at, only, validated
from corkage.config.kind_settings import HandlerSettings, TensorSettings, split_named_file
from corkage.config.model_settings import ModelSettings
from corkage.config.routing_settings import LOADING_SETTINGS, ROUTING_SETTINGS
from corkage.config.server_settings import ServerSettings
from corkage.config.task_settings import EmbeddingSettings, RerankSettings
from corkage.errors import CorkageError, UsageError
from corkage.runtime.output_files import is_stream, write_output
from corkage.runtime.process import tune_process
from corkage.storage.interface import is_remote
from corkage.tools.tuning.requests import tuning_requests
from corkage.tools.tuning.search import Search
from corkage.tools.tuning.stated_accuracy import with_accuracy
from corkage.tools.tuning.subject import Candidate, TunedModel, listed_entry, merged
from corkage.tools.tuning.trials import Goal

_EXAMPLES = """examples:
  corkage tune resnet.onnx photos/ --layout NHWC:NCHW --accuracy '{"top_class": 0.95}' --write config.json
  corkage tune minilm --config_path config.json --latency_ms 50 --write config.json
  corkage tune handler.py --text "A few words\""""
# These say which versions are served and when, which no trial is about.
_NOT_KEPT = ("base_path", *ROUTING_SETTINGS, *LOADING_SETTINGS)


def run(arguments: Sequence[str]) -> int:
    given = _parser().read(arguments)
    hub_folder = validated(ServerSettings, given).hub_folder
    listed = listed_entry(Path(given["config_path"]), given["model"], hub_folder) if "config_path" in given else None
    source = Path(given.pop("config_path")) if listed else None
    entry, server = _entry(given, listed[1] if listed else None), validated(ServerSettings, given)
    name, config = entry["name"], given["write"]
    is_edited = config and not is_stream(config)
    home = config.parent.resolve() if is_edited else Path.cwd()
    if not home.is_dir():
        raise UsageError(f"--write: there is no folder {home}")
    is_replaced = is_edited and source and config.resolve() == source.resolve() and name == given["model"]
    if is_edited and not is_replaced:
        require_unlisted(config, name)

    tune_process()
    # However the command is ended, it then stops its servers and removes an INT8 copy that it has not judged.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with _only_to_stderr():
        if given["quantize"] or "accuracy" in entry:
            entry = uvloop.run(with_accuracy(TunedModel(entry, server), given["files"]))
        goal = Goal(given["tolerance"], given["seconds"], given["latency_ms"])
        read = partial(tuning_requests, given["files"], given["text"], given["input_shape"])
        findings = Search(TunedModel(entry, server), goal, report.show_progress).run(read)
    if given["json"]:
        print(report.as_json(entry, findings))
    else:
        report.show(entry, findings)
    if given["plot"]:
        save_plot(given["plot"], f"{name}, p99", report.curves(findings))
    if not findings.offers:
        is_too_slow = any(trial.objection and trial.is_right for trial in findings.trials)
        raise CorkageError("no settings meet the latency budget" if is_too_slow else "no settings work")
    advice = merged(entry, findings.offers.advised.trial.settings)
    if is_replaced and listed:
        # What tuning has left alone stays as it was written.
        written, as_read = listed
        changes = {key: value for key, value in advice.items() if value != as_read.get(key)}
        replace_entry(config, written | _relative_to(home, changes))
    elif is_edited:
        add_entry(config, _relative_to(home, advice))
    elif config:
        # A stream has no entries to add to, and no folder that a path could be relative to.
        sys.stdout.flush()
        write_output(config, f"{json.dumps({'model_config_list': [{'config': advice}]}, indent=2)}\n".encode())
    return 0


def _relative_to(home: Path, entry: Candidate) -> Candidate:
    def relative(argument: str) -> str:
        name, path = split_named_file(argument)
        return f"{name}=" * bool(name) + os.path.relpath(path, home)

    paths: Candidate = {"verify_inputs": [*map(relative, entry["verify_inputs"])]} if "verify_inputs" in entry else {}
    if "base_path" in entry and not is_remote(entry["base_path"]):
        paths["base_path"] = os.path.relpath(entry["base_path"], home)
    return entry | paths


def _entry(given: dict[str, Any], listed: Candidate | None) -> Candidate:
    """Flags take the place of what a config's entry says."""
    if listed:
        flagged = only(ModelSettings, given)
    elif "config_path" not in given:
        flagged = entry_at(given["model"], given)
    elif only(ModelSettings, given) or given["write"] or given["quantize"]:
        raise UsageError("for code in a config file, only the server's flags are tuned; name its path to tune the rest")
    else:
        flagged = {"name": given["model"]}
    settings = validated(ModelSettings, (listed or {}) | flagged).with_verify_inputs_from(Path.cwd())
    # Flags are text, and a config file reads better with numbers, booleans and objects.
    plain: Candidate = {key: value for key in flagged if isinstance(value := getattr(settings, key), int | float | str)}
    plain |= {"verify_inputs": list(settings.verify_inputs)}
    return (listed or {}) | {key: plain.get(key, decoded(value)) for key, value in flagged.items() if value != ""}


@contextmanager
def _only_to_stderr() -> Iterator[None]:
    """The processes of handlers print, and that must not spoil the JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _parser() -> Parser:
    description = (
        "Tries engines, devices, streams, precisions, batches, padding, workers and gRPC transports on this machine,\n"
        "and prints the best config."
    )
    parser = Parser("corkage tune", description, _EXAMPLES, usage="corkage tune MODEL [FILE ...] [FLAG ...]")
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="A model, a handler or a graph, as --model_path takes it. With --config_path, an entry's name.",
    )
    add_input_arguments(
        parser, "A folder stands for its files. Without any, verify_inputs are used or inputs are made up."
    )
    add_shape_argument(parser, "--input_shape")
    parser.add_argument("--latency_ms", type=positive(float), metavar="N", help="A budget for the p99 latency.")
    parser.add_argument("--seconds", type=positive(float), default=1.5, help="For each measurement. Default: 1.5.")
    parser.add_argument(
        "--tolerance",
        type=positive(float),
        default=1e-3,
        help="How far floats may differ from the reference's, as a share of an output's largest value. Default: 0.001.",
    )
    parser.add_argument(
        "--quantize",
        action="store_true",
        help="Unless --accuracy is given, take one that suits the outputs, such as a cosine of 0.99 for vectors.",
    )
    parser.add_argument(
        "--write",
        type=Path,
        metavar="CONFIG",
        help="Add the model to this config file, or update the entry that was tuned.",
    )
    add_plot_argument(parser)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    tunable = {*TensorSettings.model_fields, *HandlerSettings.model_fields, "task"}
    tunable |= {*EmbeddingSettings.model_fields, *RerankSettings.model_fields}
    kept = [key for key in ModelSettings.model_fields if key in tunable and key not in _NOT_KEPT]
    parser.add_settings("settings to keep", ModelSettings, kept)
    of_server = ["workers", "grpc_transport", "config_path", "cache_dir", "cpu_extension", "fast_precision"]
    parser.add_settings("the server", ServerSettings, of_server)
    return parser
