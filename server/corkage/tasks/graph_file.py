"""The graph.pbtxt of one node with which OVMS declares a task, read as settings and written from them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from google.protobuf import json_format, text_format
from pydantic import ValidationError

from corkage.config.model_settings import TASK_SETTINGS, ModelSettings
from corkage.config.tasks import Task
from corkage.errors import LoadError
from corkage.servables.graphs import messages
from corkage.servables.graphs.pbtxt_file import node_options, read_graph_config

GRAPH_FILE = "graph.pbtxt"
GRAPH_SETTINGS = (*TASK_SETTINGS, "target_device", "plugin_config")

_GRAPH = """\
input_stream: "{http}REQUEST_PAYLOAD:input"
output_stream: "{http}RESPONSE_PAYLOAD:output"
node {{
  name: "{task}"
  calculator: "{calculator}"
{wiring}  input_stream: "{http}REQUEST_PAYLOAD:input"
  output_stream: "{http}RESPONSE_PAYLOAD:output"
  node_options {{
    [type.googleapis.com/{options_type}] {{
{options}    }}
  }}
}}
"""
# Corkage has no use for the wiring of a task's graph, and writes it so that OVMS can serve the folder too.
_LOOPBACK = """\
  input_stream: "LOOPBACK:loopback"
  output_stream: "LOOPBACK:loopback"
  input_stream_info { tag_index: "LOOPBACK:0" back_edge: true }
  input_stream_handler {
    input_stream_handler: "SyncSetInputStreamHandler"
    options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } } }
  }
"""


class TaskGraph(NamedTuple):
    # This is the model's folder, from the graph's.
    models_path: str
    # Only the keys that the graph gives are set.
    settings: ModelSettings
    warnings: list[str]

    def beneath(self, own: ModelSettings) -> ModelSettings:
        """The graph's settings, except where the flags or the config have their own."""
        if own.task and own.task is not self.settings.task:
            raise LoadError(f"task is {own.task}, but the model's {GRAPH_FILE} is for {self.settings.task}")
        taken = self.settings.model_fields_set - own.model_fields_set
        properties = replace(own.plugin_config, common=self.settings.plugin_config.common | own.plugin_config.common)
        return own.model_copy(update={"plugin_config": properties} | {k: getattr(self.settings, k) for k in taken})


def read_task_graph(path: Path) -> TaskGraph | None:
    """None for a graph of any other kind, and for one that is too broken to tell. Raises LoadError."""
    try:
        config, warnings = read_graph_config(path)
    except LoadError:
        return None
    for task in Task:
        calculator = task.kind.calculator
        if [node.calculator for node in config.node] == [name := calculator.name]:
            options = node_options(path.name, config.node[0], getattr(messages, calculator.options))
            given = json_format.MessageToDict(options, preserving_proto_field_name=True)
            if not (models_path := given.pop("models_path", "")) or "\0" in models_path:
                raise LoadError(f'{path.name}: {name} needs a models_path, such as "./"')
            given.pop("chat_template_mode", None)
            if voices := given.get("voices"):
                folder = path.absolute().parent
                given["voices"] = {each.get("name", ""): str(folder / each.get("path", "")) for each in voices}
            keys = {calculator.renamed.get(key, key): value for key, value in given.items() if value != ""}
            try:
                settings = ModelSettings.model_validate(keys | {"name": task, "task": task})
            except ValidationError as failure:
                error = failure.errors()[0]
                raise LoadError(f"{path.name}: {error['loc'][0]}: {error['msg']}") from None
            return TaskGraph(models_path, settings, warnings)
    return None


def with_streams(settings: ModelSettings) -> ModelSettings:
    """The settings with `num_streams` moved into `plugin_config`."""
    if not settings.num_streams:
        return settings
    properties = settings.plugin_config.common | {"NUM_STREAMS": settings.num_streams}
    return settings.model_copy(update={"plugin_config": replace(settings.plugin_config, common=properties)})


def task_graph_text(task: Task, settings: ModelSettings, models_path: str) -> str:
    """Only what the settings give is written, so that the model's own files still decide the rest."""
    calculator, message = task.kind.calculator, getattr(messages, task.kind.calculator.options)
    written = {
        "models_path": models_path,
        "target_device": settings.target_device and str(settings.target_device),
        "plugin_config": _plugin_config_text(settings),
        "voices": [{"name": name, "path": path} for name, path in (settings.voices or {}).items()],
        "resolution": settings.resolution and " ".join(map(str, settings.resolution)),
        **{key: (size := getattr(settings, key)) and str(size) for key in ("default_resolution", "max_resolution")},
    }
    keys = {option: calculator.renamed.get(option, option) for option in message.DESCRIPTOR.fields_by_name}
    options = {option: written.get(key, getattr(settings, key, None)) for option, key in keys.items()}
    side_packets = "".join(f'  input_side_packet: "{each}"\n' for each in calculator.side_packets)
    return _GRAPH.format(
        http="HTTP_" * task.is_generative,
        task=task,
        calculator=calculator.name,
        wiring=side_packets + _LOOPBACK * calculator.streams,
        options_type=message.DESCRIPTOR.full_name,
        options=text_format.MessageToString(message(**options), indent=6),
    )


def _plugin_config_text(settings: ModelSettings) -> str | None:
    config = with_streams(settings).plugin_config
    properties = config.common | ({"DEVICE_PROPERTIES": config.per_device} if config.per_device else {})
    properties |= {"KV_CACHE_PRECISION": settings.kv_cache_precision} if settings.kv_cache_precision else {}
    return json.dumps(properties) if properties else None
