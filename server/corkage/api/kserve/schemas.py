"""The REST bodies, as the OpenAPI document describes them."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Parameters = dict[str, bool | int | float | str]


class Schema(BaseModel):
    model_config = ConfigDict(protected_namespaces=(), use_attribute_docstrings=True)


class Error(Schema):
    error: str


class ServerMetadata(Schema):
    name: str
    version: str
    extensions: list[str]


class TensorMetadata(Schema):
    name: str
    datatype: str
    shape: list[int]
    """-1 stands for a size that is not fixed."""


class ModelMetadata(Schema):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]
    rt_info: dict[str, Any] | None = None


class Tensor(Schema):
    name: str
    datatype: str = Field(examples=["FP32"])
    shape: list[Annotated[int, Field(ge=0)]]
    parameters: Parameters | None = None
    """`binary_data_size` stands in for `data` when the tensor follows the JSON as bytes."""
    data: list[Any] | None = None
    """Row-major. A request may nest it."""


class RequestedOutput(Schema):
    name: str
    parameters: Parameters | None = None
    """`binary_data` asks for this output as bytes after the JSON, and `classification` for its best classes."""


class InferenceRequest(Schema):
    id: str | None = None
    parameters: Parameters | None = None
    """`binary_data_output`, `priority`, and `timeout` in microseconds."""
    inputs: list[Tensor]
    outputs: list[RequestedOutput] | None = None
    """Default: all, sorted by name."""


class InferenceResponse(Schema):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: Parameters | None = None
    outputs: list[Tensor]


class ScoredClass(Schema):
    label: str
    score: float
    index: int


class PlainResponse(Schema):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: dict[str, Any] | None = None
    """Nested values by the output's name."""
    rows: list[dict[str, Any]] | None = None
    """These take the place of `outputs` for a list of records."""
    classes: list[list[ScoredClass]] | None = None
    """These take the place of both with `top_k`."""


class IndexRequest(Schema):
    ready: bool = False


class IndexEntry(Schema):
    name: str
    version: str | None = None
    state: str | None = None
    reason: str | None = None


class LoadRequest(Schema):
    parameters: dict[str, Any] = {}


class RegisterRequest(Schema):
    key: str
    offset: int = 0
    byte_size: int
