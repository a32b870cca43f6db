"""The graph.pbtxt of one node with which OVMS declares a task, read as settings and written from them."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format, text_format
from pydantic import ValidationError

from corkage.config.model_settings import ModelSettings
from corkage.config.task_settings import TASK_SETTINGS
from corkage.config.tasks import Task
from corkage.errors import LoadError
from corkage.servables.graphs import messages
from corkage.servables.graphs.pbtxt_file import TASK_CALCULATORS, node_options, read_graph_config

GRAPH_FILE = "graph.pbtxt"
GRAPH_SETTINGS = (*TASK_SETTINGS, "target_device", "plugin_config")


class _Calculator(NamedTuple):
    options: Any
    side_packets: tuple[str, ...]
    # These options have another name as settings.
    renamed: Mapping[str, str] = {}
    streams: bool = False


_CALCULATORS = {
    Task.EMBEDDINGS: _Calculator(
        messages.EmbeddingsCalculatorOVOptions,
        ("EMBEDDINGS_NODE_RESOURCES:embeddings_servable",),
        {"normalize_embeddings": "normalize"},
    ),
    Task.RERANK: _Calculator(
        messages.RerankCalculatorOVOptions,
        ("RERANK_NODE_RESOURCES:rerank_servable",),
        {"max_position_embeddings": "max_length"},
    ),
    Task.TEXT_GENERATION: _Calculator(
        messages.LLMCalculatorOptions,
        ("LLM_NODE_RESOURCES:llm", "LLM_NODE_EXECUTION_CONTEXTS:llm_ctx"),
        {"device": "target_device"},
        streams=True,
    ),
    Task.SPEECH_TO_TEXT: _Calculator(messages.S2tCalculatorOptions, ("STT_NODE_RESOURCES:s2t_servable",), streams=True),
    Task.TEXT_TO_SPEECH: _Calculator(messages.T2sCalculatorOptions, ("TTS_NODE_RESOURCES:t2s_servable",)),
    Task.IMAGE_GENERATION: _Calculator(
        messages.ImageGenCalculatorOptions, ("IMAGE_GEN_NODE_RESOURCES:pipes",), {"device": "target_device"}
    ),
}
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
    for task, calculator in _CALCULATORS.items():
        if [node.calculator for node in config.node] == [name := TASK_CALCULATORS[task]]:
            options = node_options(path.name, config.node[0], calculator.options)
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
    calculator = _CALCULATORS[task]
    written = {
        "models_path": models_path,
        "target_device": settings.target_device and str(settings.target_device),
        "plugin_config": _plugin_config_text(settings),
        "voices": [{"name": name, "path": path} for name, path in (settings.voices or {}).items()],
        "resolution": settings.resolution and " ".join(map(str, settings.resolution)),
        **{key: (size := getattr(settings, key)) and str(size) for key in ("default_resolution", "max_resolution")},
    }
    keys = {option: calculator.renamed.get(option, option) for option in calculator.options.DESCRIPTOR.fields_by_name}
    options = {option: written.get(key, getattr(settings, key, None)) for option, key in keys.items()}
    side_packets = "".join(f'  input_side_packet: "{each}"\n' for each in calculator.side_packets)
    return _GRAPH.format(
        http="HTTP_" * task.is_generative,
        task=task,
        calculator=TASK_CALCULATORS[task],
        wiring=side_packets + _LOOPBACK * calculator.streams,
        options_type=calculator.options.DESCRIPTOR.full_name,
        options=text_format.MessageToString(calculator.options(**options), indent=6),
    )


def _plugin_config_text(settings: ModelSettings) -> str | None:
    config = with_streams(settings).plugin_config
    properties = config.common | ({"DEVICE_PROPERTIES": config.per_device} if config.per_device else {})
    properties |= {"KV_CACHE_PRECISION": settings.kv_cache_precision} if settings.kv_cache_precision else {}
    return json.dumps(properties) if properties else None
