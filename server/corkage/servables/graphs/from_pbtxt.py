"""Translates MediaPipe's graph.pbtxt, as OVMS uses it."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from corkage.errors import LoadError, suggestion
from corkage.servables.graphs import messages
from corkage.servables.graphs.description import Binding, Graph, ModelCall, Node, PythonCall
from corkage.servables.graphs.pbtxt_file import CONVERTER, INFERENCE, PYTHON, SESSION, node_options, read_graph_config
from corkage.servables.python.instance import handler_kwargs

# These tags mark the two kinds of packet. The executor treats both as tensors, so a converter only renames.
_PY_TENSOR, _OV_TENSOR = "OVMS_PY_TENSOR", "OVTENSOR"
_UNSUPPORTED_TAGS = ("IMAGE", "TENSOR", "TFTENSOR", "TFLITE_TENSOR", "REQUEST", "RESPONSE", "HTTP_")
_LOOPBACK = "LOOPBACK"
_STREAM = re.compile(r"(?:(\w*):(?:(\d{1,9}):)?)?([^:]+)")


class Stream(NamedTuple):
    """A parsed `TAG:index:name`."""

    tag: str
    number: int
    name: str


def translate_pbtxt(path: Path) -> Graph:
    config, warnings = read_graph_config(path)
    return replace(_Translation(config, path.parent).graph(), warnings=warnings)


class _Translation:
    """Checks a parsed graph.pbtxt and turns it into a Graph, which has no session or converter nodes."""

    def __init__(self, config: messages.CalculatorGraphConfig, folder: Path) -> None:
        self._config, self._folder = config, folder
        self._named = [(node.name or f"{node.calculator}_{index + 1}", node) for index, node in enumerate(config.node)]
        self._sessions: dict[str, ModelCall] = {}
        # This maps each converter's output to its input, and to the name that Python knows the tensor by.
        self._converted: dict[str, tuple[str, str | None]] = {}
        self._written_as: dict[str, str | None] = {}

    def graph(self) -> Graph:
        inputs = _streams(self._config.input_stream, "the graph")
        self._written_as = {stream.name: _kind_of(stream) for stream in inputs}
        for name, node in self._named:
            self._note_writes(name, node)
        for name, node in self._named:
            self._check_reads(name, node)
        outputs = _streams(self._config.output_stream, "the graph")
        for stream in outputs:
            self._check_kind("the graph's output", stream.name, _kind_of(stream))
        translators = {PYTHON: self._python_node, INFERENCE: self._inference_node}
        return Graph(
            [Binding(stream.name, stream.name) for stream in inputs],
            [self._binding(stream.name) for stream in outputs],
            [translators[node.calculator](name, node) for name, node in self._named if node.calculator in translators],
        )

    def _note_writes(self, name: str, node: messages.Node) -> None:
        where = f"node {name!r}"
        reads, writes = _streams(node.input_stream, where), _streams(node.output_stream, where)
        if node.calculator == SESSION:
            options = node_options(where, node, messages.OpenVINOModelServerSessionCalculatorOptions)
            if not options.servable_name or len(node.output_side_packet) != 1:
                raise LoadError(f'{where} needs a servable_name and one output_side_packet, such as "SESSION:session"')
            session = _streams(node.output_side_packet, where)[0].name
            self._sessions[session] = ModelCall(options.servable_name, options.servable_version)
            return
        kind = _PY_TENSOR if node.calculator == PYTHON else _OV_TENSOR
        if node.calculator == CONVERTER:
            if len(reads) != 1 or len(writes) != 1 or {reads[0].tag, writes[0].tag} != {_PY_TENSOR, _OV_TENSOR}:
                raise LoadError(f"{where} needs one input and one output, tagged {_PY_TENSOR} and {_OV_TENSOR}")
            kind = writes[0].tag
            names = node_options(
                where, node, messages.PyTensorOvTensorConverterCalculatorOptions
            ).tag_to_output_tensor_names
            self._converted[writes[0].name] = reads[0].name, names.get(_PY_TENSOR) if kind == _PY_TENSOR else None
        for stream in _without_loopback(writes):
            if stream.name in self._written_as:
                raise LoadError(f"{where} writes {stream.name!r}, which is written elsewhere too")
            self._written_as[stream.name] = kind

    def _check_reads(self, name: str, node: messages.Node) -> None:
        for stream in _without_loopback(_streams(node.input_stream, f"node {name!r}")):
            kind = {PYTHON: _PY_TENSOR, INFERENCE: _OV_TENSOR}.get(node.calculator, stream.tag)
            self._check_kind(f"node {name!r}", stream.name, kind)

    def _check_kind(self, reader: str, stream: str, kind: str | None) -> None:
        if stream not in self._written_as:
            raise LoadError(f"{reader} reads {stream!r}, which nothing writes{suggestion(stream, self._written_as)}")
        if kind and (written := self._written_as[stream]) not in (kind, None):
            raise LoadError(f"{reader} takes {kind}, but {stream!r} carries {written}; put a {CONVERTER} between them")

    def _binding(self, stream: str) -> Binding:
        """Binds to the stream that the tensor really comes from, skipping any converters."""
        name, source = self._converted.get(stream, (None, None))[1] or stream, stream
        for _ in range(len(self._converted) + 1):
            if source not in self._converted:
                return Binding(name, source)
            source = self._converted[source][0]
        raise LoadError(f"the converters that write {stream!r} form a cycle")

    def _python_node(self, name: str, node: messages.Node) -> Node:
        where = f"node {name!r}"
        reads, writes = _streams(node.input_stream, where), _streams(node.output_stream, where)
        handler = node_options(where, node, messages.PythonExecutorCalculatorOptions).handler_path
        if not handler or "\0" in handler:
            raise LoadError(f"{where} needs a handler_path in its node_options")
        loops = [any(stream.tag == _LOOPBACK for stream in side) for side in (reads, writes)]
        if any(loops) and not all(loops):
            raise LoadError(f"{where} needs {_LOOPBACK} on both sides or on neither")
        path = Path(os.path.abspath(self._folder / handler))
        kwargs = handler_kwargs(name, path, [stream.name for stream in reads], [stream.name for stream in writes])
        inputs = sorted(_without_loopback(reads), key=lambda stream: stream[:2])
        return Node(
            name,
            PythonCall(path, kwargs, {}, may_yield=all(loops)),
            [self._binding(stream.name) for stream in inputs],
            [Binding(stream.name, stream.name) for stream in _without_loopback(writes)],
            _sync_sets(where, (node if node.HasField("input_stream_handler") else self._config), inputs),
        )

    def _inference_node(self, name: str, node: messages.Node) -> Node:
        where = f"node {name!r}"
        sessions = [self._sessions.get(packet.name) for packet in _streams(node.input_side_packet, where)]
        if len(sessions) != 1 or sessions[0] is None:
            known = ", ".join(self._sessions) or "none"
            raise LoadError(f"{where} needs one input_side_packet from a {SESSION}; the graph has: {known}")
        options = node_options(where, node, messages.OpenVINOInferenceCalculatorOptions)

        def bindings(streams: list[Stream], by_tag: Any, order: Any) -> list[Binding]:
            """Binds streams to tensors. A vector gets one stream per tensor, and the first keeps the vector's name."""
            return [
                Binding(tensor, f"{stream.name}[{index}]" if index else self._binding(stream.name).stream)
                for stream in streams
                for index, tensor in enumerate(
                    order
                    if order and stream.tag.endswith("TENSORS")
                    else [by_tag.get(stream.tag, stream.tag or stream.name)]
                )
            ]

        reads, writes = _streams(node.input_stream, where), _streams(node.output_stream, where)
        inputs = bindings(reads, options.tag_to_input_tensor_names, options.input_order_list)
        outputs = bindings(writes, options.tag_to_output_tensor_names, options.output_order_list)
        return Node(name, sessions[0], inputs, outputs)


def _streams(texts: Any, where: str) -> list[Stream]:
    streams = []
    for text in texts:
        if not (match := _STREAM.fullmatch(text)):
            raise LoadError(f"{where}: {text!r} should be name, TAG:name or TAG:index:name")
        streams.append(Stream(match[1] or "", int(match[2] or 0), match[3]))
    return streams


def _without_loopback(streams: list[Stream]) -> list[Stream]:
    return [stream for stream in streams if stream.tag != _LOOPBACK]


def _kind_of(stream: Stream) -> str | None:
    """The packet kind of a graph's input or output, from its tag's prefix. None means that it suits both kinds."""
    if stream.tag.startswith(_UNSUPPORTED_TAGS):
        raise LoadError(f"the tag {stream.tag} of {stream.name!r} is not supported; use {_PY_TENSOR} or {_OV_TENSOR}")
    return next((kind for kind in (_PY_TENSOR, _OV_TENSOR) if stream.tag.startswith(kind)), None)


def _sync_sets(
    where: str, owner: messages.Node | messages.CalculatorGraphConfig, inputs: list[Stream]
) -> list[list[int]]:
    handler, everything = owner.input_stream_handler, list(range(len(inputs)))
    if handler.input_stream_handler in ("", "DefaultInputStreamHandler"):
        return [everything]
    if handler.input_stream_handler == "ImmediateInputStreamHandler":
        return [[position] for position in everything]
    if handler.input_stream_handler != "SyncSetInputStreamHandler":
        raise LoadError(
            f"{where}: the input stream handler {handler.input_stream_handler!r} is not supported; "
            "there are the default one, ImmediateInputStreamHandler and SyncSetInputStreamHandler"
        )
    extension: Any = messages.SyncSetInputStreamHandlerOptions.ext
    sets = [
        [
            p
            for p, (tag, number, _) in enumerate(inputs)
            if {f"{tag}:{number}", "" if number else tag} & {*each.tag_index}
        ]
        for each in handler.options.Extensions[extension].sync_set
    ]
    return [*sets, [position for position in everything if not any(position in each for each in sets)]]
