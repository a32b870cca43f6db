"""`corkage inspect MODEL`"""

import asyncio
from collections.abc import Sequence
from typing import Any

from corkage.cli.flags import Parser
from corkage.cli.tables import print_report, print_table
from corkage.config.flags import entry_at, validated
from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.lifecycle.load_log import task_summary
from corkage.runtime.process import keep_scratch_files_in
from corkage.tools.inspecting import runtime_of
from corkage.verification.verdicts import Verification

_PORT_COLUMNS = ("name", "datatype", "partial_shape", "layout", "names")


def run(arguments: Sequence[str]) -> int:
    parser = Parser(
        "corkage inspect",
        "Loads a model as the server would, and shows its ports and what is in effect.",
        "example:\n  corkage inspect resnet.onnx --target_device GPU --layout NHWC:NCHW",
        usage="corkage inspect MODEL [FLAG ...]",
    )
    parser.add_argument("model", metavar="MODEL", help="Anything that --model_path takes.")
    parser.add_argument("--json", action="store_true", help="Print what GET .../runtime answers.")
    parser.add_settings(
        "the model", ModelSettings, [k for k in ModelSettings.model_fields if k not in ("name", "base_path")]
    )
    parser.add_settings("the server", ServerSettings, ["cache_dir", "cpu_extension", "fast_precision", "workers"])
    given = parser.read(arguments)
    model = validated(ModelSettings, entry_at(given["model"], given))
    server = validated(ServerSettings, given)
    keep_scratch_files_in(server.cache_folder)
    runtime = asyncio.run(runtime_of(server, model))
    print_report(runtime, _show, as_json=given["json"])
    return 0


def _show(runtime: dict[str, Any]) -> None:
    summary = [
        ("Backend", f"{runtime['backend']}, because {runtime['backend_reason']}"),
        ("Devices", runtime["execution_devices"]),
        *([("Precision", runtime["precision"])] if "precision" in runtime else []),
        *([("Verification", str(Verification(**runtime["verification"])))] if "verification" in runtime else []),
        *([("Accuracy", runtime["accuracy"]["summary"])] if "accuracy" in runtime else []),
        *([("Task", task_summary(runtime["task"]))] if "task" in runtime else []),
        ("Inferences at once", runtime["slots"]),
        *(("Warning", warning) for warning in runtime["warnings"]),
    ]
    print_table(f"{runtime['name']}, version {runtime['version']}", summary)
    for side in ("inputs", "outputs"):
        rows = [[port[column] for column in _PORT_COLUMNS] for port in runtime[side]]
        print_table(side.capitalize(), rows, ("Name", "Datatype", "Shape", "Layout", "All names"))
    if nodes := runtime.get("nodes"):
        rows = [
            [n["name"], n.get("model") or n["handler"], [*n["inputs"].values()], [*n["outputs"].values()]]
            for n in nodes
        ]
        print_table("Nodes", rows, ("Name", "Runs", "Reads", "Writes"))
    else:
        print_table("Properties", runtime["properties"].items())
    if operations := runtime.get("operations"):
        print_table(
            "Operations", [list(each.values()) for each in operations], ("Name", "Type", "Kernel", "Microseconds")
        )
