"""Python handlers and graphs, written as the tests need them."""

import json
import queue
import textwrap
from contextlib import contextmanager

from harness.calls import head, infer_path, read_grpc

PRELUDE = """\
import asyncio, os, sys, time
from pathlib import Path
import numpy as np
from corkage import InvalidRequest
from pyovms import Tensor

def meet(here, there):
    \"\"\"Leaves one file and waits for another, which is how a test holds a handler.\"\"\"
    Path(__file__).with_name(here).touch()
    while not Path(__file__).with_name(there).exists():
        time.sleep(0.005)

"""


def handler(path, execute, members="", signature="inputs", keyword="def"):
    """Writes OvmsPythonModel with this body for `execute`, and these further members."""
    body = f"{members}\n{keyword} execute(self, {signature}):\n{textwrap.indent(execute, '    ')}"
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(".draft")
    draft.write_text(f"{PRELUDE}class OvmsPythonModel:\n{textwrap.indent(body, '    ')}\n")
    return draft.replace(path)


def _streams(inputs, outputs):
    sides = (("input", inputs), ("output", outputs))
    return "".join(f'{side}_stream: "{stream}"\n' for side, streams in sides for stream in streams.split())


def _node(calculator, inputs, outputs, options, extra=""):
    packed = f"node_options: {{ [type.googleapis.com / mediapipe.{calculator}Options]: {{ {options} }} }}"
    return f'node {{\ncalculator: "{calculator}"\n{_streams(inputs, outputs)}{packed}\n{extra}\n}}\n'


LOOPBACK = """
input_stream: "LOOPBACK:again"
output_stream: "LOOPBACK:again"
input_stream_info: { tag_index: 'LOOPBACK:0', back_edge: true }
input_stream_handler {
  input_stream_handler: "SyncSetInputStreamHandler",
  options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } } }
}"""


def python_node(name, inputs, outputs, extra=""):
    extra = f'name: "{name}"\ninput_side_packet: "PYTHON_NODE_RESOURCES:py"\n{extra}'
    return _node("PythonExecutorCalculator", inputs, outputs, f'handler_path: "{name}.py"', extra)


def model_node(name, model, inputs, outputs, options="", version=""):
    servable = f'servable_name: "{model}" servable_version: "{version}"'
    session = _node("OpenVINOModelServerSessionCalculator", "", "", servable, f'output_side_packet: "SESSION:{name}"')
    extra = f'name: "{name}" input_side_packet: "SESSION:{name}"'
    return session + _node("OpenVINOInferenceCalculator", inputs, outputs, options, extra)


def converter(source, target, name=""):
    options = f'tag_to_output_tensor_names {{ key: "OVMS_PY_TENSOR" value: "{name}" }}' if name else ""
    return _node("PyTensorOvTensorConverterCalculator", source, target, options)


def graph(folder, inputs, outputs, *nodes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "graph.pbtxt").write_text(f"# A graph under test\n{_streams(inputs, outputs)}{''.join(nodes)}")
    return folder


class Stream:
    """A ModelStreamInfer call that a test feeds and reads step by step."""

    def __init__(self, server):
        self._requests = queue.Queue()
        self.call = server.stub.ModelStreamInfer(iter(self._requests.get, None), timeout=60)
        self.send = self._requests.put

    def next(self):
        return unpack(next(self.call))

    def rest(self):
        self.send(None)
        return list(map(unpack, self.call))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.send(None)
        self.call.cancel()


def unpack(reply):
    """The error's text, or the outputs as lists, the timestamp and whether the reply is final."""
    parameters = reply.infer_response.parameters
    outputs = {name: array.tolist() for name, array in read_grpc(reply.infer_response).items()}
    timestamp, final = parameters["OVMS_MP_TIMESTAMP"].int64_param, parameters["triton_final_response"].bool_param
    return reply.error_message or (outputs, timestamp, final)


@contextmanager
def event_stream(server, model, inputs):
    """The response, and its server-sent events as (kind, document)."""
    document = {"inputs": [head(name, array) | {"data": array.ravel().tolist()} for name, array in inputs.items()]}

    def events(lines):
        kind = "message"
        for field, _, value in (line.partition(": ") for line in lines):
            if field == "event":
                kind = value
            elif field == "data":
                yield kind, json.loads(value)

    with server.http.stream("POST", f"{infer_path(model)}_stream", json=document) as response:
        yield response, events(response.iter_lines())
