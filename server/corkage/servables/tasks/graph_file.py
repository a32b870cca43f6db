"""The graph.pbtxt of one node with which OVMS declares a task, read as settings and written from them."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import json_format, text_format
from pydantic import ValidationError

from corkage.config.model_settings import TASK_SETTINGS, ModelSettings
from corkage.config.tasks import Task
from corkage.errors import LoadError
from corkage.servables.graphs import messages
from corkage.servables.graphs.pbtxt_file import EMBEDDINGS, RERANK, node_options, read_graph_config

GRAPH_FILE = "graph.pbtxt"
GRAPH_SETTINGS = (*TASK_SETTINGS, "target_device", "plugin_config")


class _Calculator(NamedTuple):
    name: str
    side_packet: str
    options: Any
    # These options have another name as settings.
    renamed: dict[str, str]


_CALCULATORS = {
    Task.EMBEDDINGS: _Calculator(
        EMBEDDINGS,
        "EMBEDDINGS_NODE_RESOURCES:embeddings_servable",
        messages.EmbeddingsCalculatorOVOptions,
        {"normalize_embeddings": "normalize"},
    ),
    Task.RERANK: _Calculator(
        RERANK,
        "RERANK_NODE_RESOURCES:rerank_servable",
        messages.RerankCalculatorOVOptions,
        {"max_position_embeddings": "max_length"},
    ),
}
_GRAPH = """\
input_stream: "REQUEST_PAYLOAD:input"
output_stream: "RESPONSE_PAYLOAD:output"
node {{
  name: "{task}"
  calculator: "{calculator.name}"
  input_side_packet: "{calculator.side_packet}"
  input_stream: "REQUEST_PAYLOAD:input"
  output_stream: "RESPONSE_PAYLOAD:output"
  node_options {{
    [type.googleapis.com/{calculator.options.DESCRIPTOR.full_name}] {{
{options}    }}
  }}
}}
"""
_GENERATION_GRAPH = """\
input_stream: "HTTP_REQUEST_PAYLOAD:input"
output_stream: "HTTP_RESPONSE_PAYLOAD:output"
node {{
  name: "text_generation"
  calculator: "HttpLLMCalculator"
  input_side_packet: "LLM_NODE_RESOURCES:llm"
  input_side_packet: "LLM_NODE_EXECUTION_CONTEXTS:llm_ctx"
  input_stream: "LOOPBACK:loopback"
  input_stream: "HTTP_REQUEST_PAYLOAD:input"
  output_stream: "LOOPBACK:loopback"
  output_stream: "HTTP_RESPONSE_PAYLOAD:output"
  input_stream_info {{ tag_index: "LOOPBACK:0" back_edge: true }}
  input_stream_handler {{
    input_stream_handler: "SyncSetInputStreamHandler"
    options {{ [mediapipe.SyncSetInputStreamHandlerOptions.ext] {{ sync_set {{ tag_index: "LOOPBACK:0" }} }} }}
  }}
  node_options {{
    [type.googleapis.com/mediapipe.LLMCalculatorOptions] {{
{options}    }}
  }}
}}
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
        if [node.calculator for node in config.node] == [calculator.name]:
            options = node_options(path.name, config.node[0], calculator.options)
            given = json_format.MessageToDict(options, preserving_proto_field_name=True)
            if not (models_path := given.pop("models_path", "")) or "\0" in models_path:
                raise LoadError(f'{path.name}: {calculator.name} needs a models_path, such as "./"')
            keys = {calculator.renamed.get(key, key): value for key, value in given.items()}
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
    calculator, given = _CALCULATORS[task], _engine_options(settings, models_path, "target_device")
    for key in calculator.options.DESCRIPTOR.fields_by_name.keys() - given.keys():
        given[key] = getattr(settings, calculator.renamed.get(key, key))
    options = text_format.MessageToString(calculator.options(**given), indent=6)
    return _GRAPH.format(task=task, calculator=calculator, options=options)


def generation_graph_text(models_path: str, settings: ModelSettings) -> str:
    """For a language model that is only fetched."""
    options = messages.LLMCalculatorOptions(**_engine_options(settings, models_path, "device"))
    return _GENERATION_GRAPH.format(options=text_format.MessageToString(options, indent=6))


def _engine_options(settings: ModelSettings, models_path: str, device_key: str) -> dict[str, Any]:
    config = with_streams(settings).plugin_config
    properties = config.common | ({"DEVICE_PROPERTIES": config.per_device} if config.per_device else {})
    return {
        "models_path": models_path,
        device_key: settings.target_device and str(settings.target_device),
        "plugin_config": json.dumps(properties) if properties else None,
    }
