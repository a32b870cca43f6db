"""Requests and replies in the form that transformers' pipelines have on the hub, which `InferenceClient` speaks."""

from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import orjson

from corkage.api.nested_json import element_from_json, elements_of
from corkage.errors import InvalidRequest, short_repr
from corkage.servables.interface import InferResponse
from corkage.tasks.labelling.exchange import IMAGE, PIPELINE_OPTIONS, TEXT
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.parameters import Parameters
from corkage.tensors.ports import Port, Ports
from corkage.tensors.tensor import Tensor

# The hub's older clients send `options`, which only say whether to wait for a model or use a cache.
_KEYS = frozenset({"inputs", "parameters", "options"})
_MOST_OPTION_BYTES = 2**16


class PipelineRequest(NamedTuple):
    inputs: list[Tensor]
    parameters: Parameters
    # If so, the reply is a list with an answer for each, however many there are.
    is_list: bool


def pipeline_port(ports: Ports) -> Port | None:
    return ports[0] if len(ports) == 1 and ports[0].holds in (TEXT, IMAGE) else None


def from_document(document: dict[str, Any], query: bytes, port: Port, budget: DecodeBudget) -> PipelineRequest:
    given, options = document["inputs"], document.get("parameters") or {}
    if not _KEYS.issuperset(document) or type(options) is not dict:
        detail = f"Expected: inputs, and perhaps an object of parameters; Actual: the keys {short_repr([*document])}"
        raise InvalidRequest(f"Invalid JSON structure - {detail}")
    items = given if type(given) is list else [given]
    if strays := [each for each in items if type(each) is not str]:
        expected = "an image in base64" if port.holds == IMAGE else "a text"
        raise InvalidRequest(
            f"Invalid inputs - Expected: {expected}, or a list of them; Actual: {short_repr(strays[0])}"
        )
    budget.reserve(sum(map(len, items)))
    elements = [_image_in(each) if port.holds == IMAGE else element_from_json("inputs", each) for each in items]
    return PipelineRequest(
        [Tensor.from_elements(port.name, elements)], _parameters(query, options), type(given) is list
    )


def from_files(inputs: list[Tensor], query: bytes) -> PipelineRequest:
    return PipelineRequest(inputs, _parameters(query, {}), is_list=inputs[0].shape != (1,))


def reply_to(request: PipelineRequest, response: InferResponse) -> bytes:
    (replies,) = (each for each in response.outputs if each.name in (response.holds or ()))
    # The classes of a single text come within a list too, which is how the hub gives them and its client reads them.
    is_list = request.is_list or (request.inputs[0].name, replies.name) == (TEXT, "classes")
    return b"[%b]" % b",".join(elements_of(replies)) if is_list else elements_of(replies)[0]


def _image_in(text: str) -> bytes:
    if text.startswith(("http://", "https://")):
        raise InvalidRequest("Invalid inputs - the server fetches no URL; send the image itself, or in base64")
    return element_from_json("inputs", {"b64": text.partition(",")[2] if text.startswith("data:") else text})


def _parameters(query: bytes, options: dict[str, Any]) -> Parameters:
    try:
        text = orjson.dumps(dict(parse_qsl(query.decode("latin-1"))) | options)
    except orjson.JSONEncodeError:
        raise InvalidRequest(f"Invalid parameters - {short_repr(options)}") from None
    if len(text) > _MOST_OPTION_BYTES:
        raise InvalidRequest(f"Invalid parameters - Expected: at most {_MOST_OPTION_BYTES} bytes; Actual: {len(text)}")
    return {PIPELINE_OPTIONS: text.decode()}
