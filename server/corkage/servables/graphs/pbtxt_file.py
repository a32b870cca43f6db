"""Reads graph.pbtxt, and sorts out the parts of MediaPipe that Corkage does not have."""

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from google.protobuf.text_format import ParseError

from corkage.config.pbtxt import parse_pbtxt
from corkage.config.tasks import Task
from corkage.config.text_files import read_text
from corkage.config.unsupported import UNSUPPORTED_TASK_KEYS
from corkage.errors import LoadError, UnreadableModel, suggestion
from corkage.servables.graphs import messages

PYTHON, SESSION = "PythonExecutorCalculator", "OpenVINOModelServerSessionCalculator"
INFERENCE, CONVERTER = "OpenVINOInferenceCalculator", "PyTensorOvTensorConverterCalculator"
_OF_TASKS = [task.kind.calculator.name for task in Task]
_CALCULATORS = (PYTHON, SESSION, INFERENCE, CONVERTER, *_OF_TASKS)

# With those in graph.proto, these two sets hold every field of a graph and of a node in MediaPipe. The first only
# name, schedule or profile a graph, so its answers are the same without them.
_IGNORED_FIELDS = frozenset(
    {
        *("type", "package", "executor", "profiler_config", "report_deadlock", "output_stream_handler"),
        *("input_side_packet", "output_side_packet"),
        *("node.executor", "node.max_in_flight", "node.buffer_size_hint", "node.source_layer"),
        *("node.profiler_config", "node.output_stream_handler"),
    }
)
_UNSUPPORTED_FIELDS = frozenset(
    {
        *("packet_factory", "packet_generator", "status_handler", "options", "graph_options"),
        *("node.option_value", "node.external_input"),
    }
)


def read_graph_config(path: Path) -> tuple[messages.CalculatorGraphConfig, list[str]]:
    """The graph as it is written, and any warnings."""
    try:
        parse_pbtxt(text := read_text(path), calculators := messages.CalculatorList())
        for node in calculators.node:
            where = f"{f'node {node.name!r}: ' if node.name else ''}the calculator {node.calculator!r}"
            if node.calculator not in _CALCULATORS:
                hint = suggestion(node.calculator, _CALCULATORS)
                raise LoadError(f"{where} is not supported{hint}; use {PYTHON} to do its work in Python")
            if node.calculator in _OF_TASKS and len(calculators.node) > 1:
                raise LoadError(f"{where} has to be a graph's only node; other graphs can call that graph as a model")
        unknown = parse_pbtxt(text, config := messages.CalculatorGraphConfig())
    except (ParseError, RecursionError) as error:
        raise UnreadableModel(f"{path.name}:{str(error)[:400]}") from None

    for key in unknown:
        place, (block, _, name) = f"{path.name}:{key.line}", key.path.rpartition(".")
        if key.path in _UNSUPPORTED_FIELDS:
            raise LoadError(f"{place}: MediaPipe's {key.path} is not supported; give each node its own node_options")
        if block.endswith("CalculatorOptions") and name in UNSUPPORTED_TASK_KEYS:
            raise LoadError(f"{place}: {name}: {UNSUPPORTED_TASK_KEYS[name]}")
        if key.path not in _IGNORED_FIELDS:
            hint = suggestion(name, key.known_beside_it)
            raise UnreadableModel(f'{place}: {block or "a graph"} has no field named "{name[:200]}"{hint}')
    ignored = ", ".join(dict.fromkeys(key.path for key in unknown))
    return config, [f"these fields of {path.name} have no effect: {ignored}"] if ignored else []


def node_options(where: str, node: messages.Node, options_type: Any) -> Any:
    options = options_type()
    options.MergeFrom(node.options.Extensions[options_type.ext])
    for packed in node.node_options:
        if not packed.type_url.endswith(f"/{options_type.DESCRIPTOR.full_name}"):
            raise LoadError(f"{where} has options of the type {packed.type_url}, which are not its calculator's")
        try:
            options.MergeFromString(packed.value)
        except DecodeError:
            raise LoadError(f"{where} has options that cannot be read") from None
    return options
