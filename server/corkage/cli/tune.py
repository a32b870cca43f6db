"""`corkage tune MODEL`"""

import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from corkage.cli import tune_report as report
from corkage.cli.flags import Parser
from corkage.cli.latency_plot import add_plot_argument, save_plot
from corkage.cli.remote import add_input_arguments, add_shape_argument, positive
from corkage.config.editing import add_entry, require_unlisted
from corkage.config.fields import decoded
from corkage.config.flags import entry_at, only, validated
from corkage.config.kind_settings import CODE_SETTINGS, IMAGE_SETTINGS, RESHAPING_SETTINGS
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.errors import CorkageError, UsageError
from corkage.runtime.output_files import is_stream, write_output
from corkage.runtime.process import tune_process
from corkage.storage.interface import is_remote
from corkage.tools.benchmarking.sample_inputs import made_up_inputs
from corkage.tools.tuning.quantization import require_quantizable
from corkage.tools.tuning.search import Findings, Search
from corkage.tools.tuning.subject import TunedModel, merged
from corkage.tools.tuning.trials import Goal
from corkage.verification.request_files import Inputs, read_requests
from corkage_client import ModelMetadata

_EXAMPLES = """examples:
  corkage tune resnet.onnx photos/*.jpg --layout NHWC:NCHW --quantize --write config.json
  corkage tune minilm.onnx sentences/*.npz --latency_ms 50
  corkage tune handler.py --text "A few words\""""


def run(arguments: Sequence[str]) -> int:
    given = _parser().read(arguments)
    entry, server, config = _entry(given), validated(ServerSettings, given), given["write"]
    name = entry["name"]
    is_edited = config and not is_stream(config)
    home = config.parent.resolve() if is_edited else Path.cwd()
    if not home.is_dir():
        raise UsageError(f"--write: there is no folder {home}")
    if is_edited:
        require_unlisted(config, name)

    tune_process()
    # However the command is ended, it then stops its servers and removes an INT8 copy that it has not judged.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    subject = TunedModel(entry, server)
    int8_folder = home / f"{name.replace('/', '-')}-int8" if given["quantize"] else None
    with _only_to_stderr():
        findings = _search(subject, given, int8_folder)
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
    if is_edited:
        path = advice["base_path"]
        add_entry(config, advice | {"base_path": path if is_remote(path) else os.path.relpath(path, home)})
    elif config:
        # A stream has no entries to add to, and no folder that a path could be relative to.
        sys.stdout.flush()
        write_output(config, f"{json.dumps({'model_config_list': [{'config': advice}]}, indent=2)}\n".encode())
    return 0


def _entry(given: dict[str, Any]) -> dict[str, Any]:
    if "config_path" not in given:
        entry = entry_at(given["model"], given)
    elif only(ModelSettings, given) or given["write"] or given["quantize"]:
        raise UsageError("with --config_path, only the server's flags are tuned; name a model's path to tune the rest")
    else:
        entry = {"name": given["model"]}
    settings = validated(ModelSettings, entry)
    # Flags are text, and a config file reads better with numbers, booleans and objects.
    plain = {key: value for key in entry if isinstance(value := getattr(settings, key), int | float | str)}
    return {key: plain[key] if key in plain else decoded(value) for key, value in entry.items() if value != ""}


@contextmanager
def _only_to_stderr() -> Iterator[None]:
    """NNCF and the processes of handlers print, and that must not spoil the JSON."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _search(subject: TunedModel, given: dict[str, Any], int8_folder: Path | None) -> Findings:
    def read(model: ModelMetadata) -> list[tuple[str, Inputs]]:
        requests = read_requests(given["files"], given["text"], model)
        return requests or [("the made-up request", made_up_inputs(model, given["input_shape"], "--input_shape"))]

    goal = Goal(given["tolerance"], given["seconds"], given["latency_ms"], is_approximate=given["quantize"])
    if int8_folder:
        require_quantizable(subject, has_samples=bool(given["files"] or given["text"]))
    return Search(subject, goal, report.show_progress).run(read, int8_folder)


def _parser() -> Parser:
    description = (
        "Tries engines, devices, streams, precisions, batches, padding, workers and gRPC transports on this machine,\n"
        "and prints the best config."
    )
    parser = Parser("corkage tune", description, _EXAMPLES, usage="corkage tune MODEL [FILE ...] [FLAG ...]")
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="A model, a handler or a graph, as --model_path takes it. With --config_path, a name in that file.",
    )
    add_input_arguments(parser, "Without any, inputs are made up.")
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
        help="Also try INT8, calibrated on half of the files and judged on the rest. It goes to NAME-int8/.",
    )
    parser.add_argument("--write", type=Path, metavar="CONFIG", help="Add the model to this config file.")
    add_plot_argument(parser)
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    kept = ["name", "backend", "target_device", "plugin_config", *RESHAPING_SETTINGS, *IMAGE_SETTINGS, *CODE_SETTINGS]
    parser.add_settings("settings to keep", ModelSettings, kept)
    of_server = ["workers", "grpc_transport", "config_path", "cache_dir", "cpu_extension", "fast_precision"]
    parser.add_settings("the server", ServerSettings, of_server)
    return parser
