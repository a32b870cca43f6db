"""Reads graph.pbtxt, and sorts out the parts of MediaPipe that Corkage does not have."""

from pathlib import Path

from google.protobuf.text_format import ParseError

from corkage.config.pbtxt import parse_pbtxt
from corkage.config.text_files import read_text
from corkage.errors import LoadError, UnreadableModel, suggestion
from corkage.servables.graphs import messages

PYTHON, SESSION = "PythonExecutorCalculator", "OpenVINOModelServerSessionCalculator"
INFERENCE, CONVERTER = "OpenVINOInferenceCalculator", "PyTensorOvTensorConverterCalculator"
_CALCULATORS = (PYTHON, SESSION, INFERENCE, CONVERTER)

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
            if node.calculator not in _CALCULATORS:
                raise LoadError(
                    f"{f'node {node.name!r}: ' if node.name else ''}the calculator {node.calculator!r} is not supported"
                    f"{suggestion(node.calculator, _CALCULATORS)}; use {PYTHON} to do its work in Python"
                )
        unknown = parse_pbtxt(text, config := messages.CalculatorGraphConfig())
    except (ParseError, RecursionError) as error:
        raise UnreadableModel(f"{path.name}:{str(error)[:400]}") from None

    for key in unknown:
        place, (block, _, name) = f"{path.name}:{key.line}", key.path.rpartition(".")
        if key.path in _UNSUPPORTED_FIELDS:
            raise LoadError(f"{place}: MediaPipe's {key.path} is not supported; give each node its own node_options")
        if key.path not in _IGNORED_FIELDS:
            hint = suggestion(name, key.known_beside_it)
            raise UnreadableModel(f'{place}: {block or "a graph"} has no field named "{name[:200]}"{hint}')
    ignored = ", ".join(dict.fromkeys(key.path for key in unknown))
    return config, [f"these fields of {path.name} have no effect: {ignored}"] if ignored else []
