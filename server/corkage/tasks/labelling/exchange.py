"""What these tasks are asked, and the two outputs that each gives: scores as numbers, and the pipeline's reply."""

import json
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

import numpy as np
import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from corkage.config.fields import Integer
from corkage.errors import InvalidRequest, short_repr
from corkage.runtime.byte_budget import ByteReservation
from corkage.tasks.labelling.labels import ScoreFunction
from corkage.tensors.element_types import BY_DATATYPE, STRING
from corkage.tensors.parameters import Parameters
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import PartialShape
from corkage.tensors.tensor import Tensor
from corkage_client.wire.contents import JSON
from corkage_client.wire.datatypes import Array

# A request in the pipeline's own form brings its options in this one parameter, as a JSON object.
PIPELINE_OPTIONS = "corkage_pipeline"
# The input of such a task says that it holds one of these.
TEXT, IMAGE = "text", "image"
SCORES = "scores"
# Writing one class out is about as much work as this many bytes are elsewhere.
CLASS_WORK = 256


class PipelineOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ClassOptions(PipelineOptions):
    # None asks for all classes.
    top_k: Annotated[Integer, Field(ge=1)] | None = None
    function_to_apply: ScoreFunction | None = None


Options = TypeVar("Options", bound=PipelineOptions)


def options_in(parameters: Parameters, kind: type[Options]) -> Options:
    """Over KServe each is a parameter of its own, among others that are not the task's."""
    given = {key: value for key, value in parameters.items() if key in kind.model_fields}
    try:
        return kind.model_validate(given | json.loads(str(parameters.get(PIPELINE_OPTIONS, "{}"))))
    except ValidationError as failure:
        error = failure.errors()[0]
        if error["type"] == "extra_forbidden":
            detail = f"Expected: {', '.join(kind.model_fields)}; Actual: {short_repr(error['loc'][0])}"
            raise InvalidRequest(f"Invalid parameter - {detail}") from None
        detail = f"{error['msg']}; Actual: {short_repr(error['input'])}"
        raise InvalidRequest(f"Invalid parameter {error['loc'][0]} - {detail}") from None
    except (ValueError, TypeError, RecursionError):
        raise InvalidRequest(f"Invalid parameter {PIPELINE_OPTIONS} - Expected: a JSON object") from None


def input_port(name: str) -> Ports:
    return Ports([Port(0, name, STRING, PartialShape.of([-1]), holds=name)])


def output_ports(reply: str, classes: int) -> Ports:
    scores = Port(0, SCORES, BY_DATATYPE["FP32"], PartialShape.of([-1, classes]))
    return Ports([scores, Port(1, reply, STRING, PartialShape.of([-1]), holds=JSON)])


def answer(ports: Ports, scores: Iterable[Array], replies: Iterable[Any], memory: ByteReservation) -> list[Tensor]:
    """There is a row of scores and a reply for each text or image."""
    documents = []
    for reply in replies:
        documents.append(orjson.dumps(reply, option=orjson.OPT_SERIALIZE_NUMPY))
        memory.take(2 * len(documents[-1]))
    matrix = np.array(list(scores), np.float32).reshape(len(documents), ports[0].shape.sizes[1])
    return [Tensor.wrap(SCORES, "FP32", matrix), Tensor.from_elements(ports[1].name, documents)]
