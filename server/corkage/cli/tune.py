"""`corkage tune MODEL`"""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import uvloop

from corkage.cli.flags import Parser
from corkage.cli.remote import positive
from corkage.cli.sample_inputs import add_shape_argument, made_up_inputs
from corkage.cli.tables import print_table
from corkage.cli.tuning.search import Findings, Goal, merged, search
from corkage.cli.tuning.trials import Trial, best_of
from corkage.config.config_file import ModelEntry, resolve_path
from corkage.config.editing import add_entry, require_unlisted
from corkage.config.fields import decoded
from corkage.config.flags import UsageError, only, validated
from corkage.config.model_settings import RESHAPING_SETTINGS, ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.engines.files import is_model_file
from corkage.engines.onnx.model_info import read_onnx_info
from corkage.errors import CorkageError
from corkage.repository.discovery import NamedFiles, find_versions
from corkage.repository.storage.locations import open_storage
from corkage.request_files import FILES_HELP, Inputs, read_requests
from corkage.runtime.process import tune_process
from corkage_client import ModelMetadata

_EXAMPLES = """examples:
  corkage tune resnet.onnx cat.jpg dog.jpg --layout NHWC:NCHW --latency_ms 200
  corkage tune minilm.onnx --input_shape "(1,16)" --write config.json"""


def run(arguments: Sequence[str]) -> int:
    given = _parser().read(arguments)
    location = resolve_path(given["model"], Path.cwd())
    entry = {"name": Path(location).stem.strip(". ") or "model", "base_path": location} | only(ModelSettings, given)
    settings, server = validated(ModelSettings, entry), validated(ServerSettings, given)
    entry = {key: decoded(value) for key, value in entry.items() if value != ""}
    if given["write"]:
        require_unlisted(given["write"], settings.name)

    def read(model: ModelMetadata) -> list[Inputs]:
        requests = [inputs for _, inputs in read_requests(given["files"], given["text"], model)]
        return requests or [made_up_inputs(model, given["input_shape"], "--input_shape")]

    tune_process()
    goal = Goal(given["tolerance"], given["seconds"], given["latency_ms"])
    findings = uvloop.run(search(_model_file(settings, server, {}), entry, server, read, goal))
    best = best_of(findings.trials)
    advice = merged(entry, best.settings) if best else None
    if given["json"]:
        trials = list(map(asdict, findings.trials))
        print(json.dumps({"config": advice, "why_not_batching": findings.why_not_batching, "trials": trials}, indent=2))
    else:
        _show(settings.name, findings, best, advice)
    if not advice:
        raise CorkageError("no settings meet the latency budget" if given["latency_ms"] else "no settings work")
    if given["write"]:
        path = location if "://" in location else os.path.relpath(location, given["write"].absolute().parent)
        add_entry(given["write"], advice | {"base_path": path})
    return 0


def _parser() -> Parser:
    description = "Tries engines, devices, streams and batch sizes on this machine, and prints the best config."
    parser = Parser("corkage tune", description, _EXAMPLES, usage="corkage tune MODEL [FILE ...] [FLAG ...]")
    parser.add_argument("model", metavar="MODEL", help="A model, as --model_path takes it.")
    parser.add_argument("files", metavar="FILE", nargs="*", help=f"{FILES_HELP} Without any, inputs are made up.")
    parser.add_argument("--text", action="append", default=[], help="A request with this text. May be repeated.")
    add_shape_argument(parser, "--input_shape")
    parser.add_argument("--latency_ms", type=positive(float), metavar="N", help="A budget for the p99 latency.")
    parser.add_argument("--seconds", type=positive(float), default=1.5, help="For each trial. Default: 1.5.")
    parser.add_argument(
        "--tolerance",
        type=positive(float),
        default=1e-3,
        help="How far floats may differ from the reference's, as a share of an output's largest value. Default: 0.001.",
    )
    parser.add_argument("--write", type=Path, metavar="CONFIG", help="Add the model to this config file.")
    parser.add_argument("--json", action="store_true", help="Print JSON.")
    kept = ["name", "backend", "target_device", "plugin_config", *RESHAPING_SETTINGS, "exif_rotation"]
    parser.add_settings("settings to keep", ModelSettings, kept)
    parser.add_settings("the server", ServerSettings, ["cache_dir", "cpu_extension", "fast_precision"])
    return parser


def _model_file(settings: ModelSettings, server: ServerSettings, named: NamedFiles) -> Path:
    storage = open_storage(settings.base_path, server.cache_dir)
    found = find_versions(storage, ModelEntry(settings), named, force=True)
    if found.error or not found.entry:
        raise CorkageError(found.error)
    source = found.sources[found.entry.settings.model_version_policy.select(found.sources)[0]]
    if source.error:
        raise CorkageError(source.error)
    if not is_model_file(source.main):
        raise UsageError("only a model file can be tuned; for Python code or a graph, see corkage bench")
    path = storage.fetch(source)
    if not named and path.suffix.lower() == ".onnx" and (weights := read_onnx_info(path).external_files):
        return _model_file(settings, server, {source.main: weights})
    return path


def _show(name: str, findings: Findings, best: Trial | None, advice: dict[str, Any] | None) -> None:
    def row(trial: Trial) -> list[object]:
        settings, measured = trial.settings, trial.measured
        figures = [f"{measured[key]:.1f}" for key in ("requests_per_second", "p99_ms")] if measured else ["", ""]
        return [
            f"{settings['backend']} on {settings.get('target_device', 'CPU')}" if settings else "as given",
            settings.get("plugin_config", {}).get("NUM_STREAMS", ""),
            settings.get("dynamic_batching", {}).get("max_batch_size", ""),
            measured["concurrency"] if measured else "",
            *figures,
            "best" if trial is best else trial.objection or "",
        ]

    columns = ("Engine", "Streams", "Batch", "Clients", "Requests/s", "p99 ms", "")
    print_table(f"{name}, in process", list(map(row, findings.trials)), columns)
    if findings.why_not_batching:
        print(f"No batching: {findings.why_not_batching}")
    if advice:
        print(json.dumps({"model_config_list": [{"config": advice}]}, indent=2))
