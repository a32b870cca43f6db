"""Translates an entry of `pipeline_config_list`."""

import os
from pathlib import Path

from corkage.config.config_file import resolve_python
from corkage.config.pipeline import Link, Pipeline, PipelineNode
from corkage.errors import LoadError
from corkage.servables.graphs.description import DYNAMIC, REQUEST, Binding, Graph, ModelCall, Node, PythonCall
from corkage.servables.python.instance import handler_kwargs

_PYTHON_SETTINGS = {"instances", "timeout_seconds", "dynamic_batching", "max_queue_size"}


def translate_pipeline(pipeline: Pipeline, folder: Path) -> Graph:
    nodes = [_node(node, folder) for node in pipeline.nodes]
    inputs = [Binding(name, f"{REQUEST}.{name}") for name in pipeline.inputs]
    outputs = _bindings(pipeline.outputs)
    read = {stream for bindings in (outputs, *(node.inputs for node in nodes)) for _, stream in bindings}
    written = {stream for bindings in (inputs, *(node.outputs for node in nodes)) for _, stream in bindings}
    # A misspelt link also leaves an output unread. Topology reports that better, with a suggestion, so skip this check.
    for node in nodes if read <= written else ():
        if not any(stream in read for _, stream in node.outputs):
            raise LoadError(f"node {node.name!r} is not connected: nothing reads its outputs")
    return Graph(inputs, outputs, nodes, _count(pipeline.demultiply_count), is_pipeline=True)


def _node(node: PipelineNode, folder: Path) -> Node:
    if node.name in (REQUEST, "response"):
        raise LoadError(f"node {node.name!r}: that name is the pipeline's own")
    inputs = _bindings(node.inputs)
    outputs = [Binding(output.data_item, f"{node.name}.{output.alias}") for output in node.outputs]
    call: ModelCall | PythonCall
    if node.type == "custom":
        raise LoadError(
            f"node {node.name!r} uses the C library {node.library_name!r}, and custom nodes are not supported; "
            'write it in Python, as "type": "python" with a "handler_path"'
        )
    if node.type == "python":
        path = Path(os.path.abspath(folder / node.handler_path))
        kwargs = handler_kwargs(node.name, path, [name for name, _ in inputs], [name for name, _ in outputs])
        settings = {key: getattr(node, key) for key in _PYTHON_SETTINGS & node.model_fields_set}
        if node.python:
            settings["python"] = resolve_python(node.python, folder)
        call = PythonCall(path, kwargs | {"params": node.params}, settings, may_give_more=True)
    else:
        call = ModelCall(node.model_name, str(node.version or ""))
    return Node(
        node.name, call, inputs, outputs, demultiply=_count(node.demultiply_count), gather=node.gather_from_node
    )


def _bindings(links: list[dict[str, Link]]) -> list[Binding]:
    return [Binding(name, f"{link.node_name}.{link.data_item}") for each in links for name, link in each.items()]


def _count(demultiply_count: int | None) -> int | None:
    return DYNAMIC if demultiply_count == 0 else demultiply_count
