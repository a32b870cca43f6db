"""The REST bodies, as the OpenAPI document describes them."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Parameters = dict[str, bool | int | float | str]


class KServeSchema(BaseModel):
    model_config = ConfigDict(protected_namespaces=(), use_attribute_docstrings=True)


class ErrorJson(KServeSchema):
    error: str


class ServerMetadata(KServeSchema):
    name: str
    version: str
    extensions: list[str]


class TensorMetadataJson(KServeSchema):
    name: str
    datatype: str
    shape: list[int]
    """-1 stands for a size that is not fixed."""


class ModelMetadataJson(KServeSchema):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadataJson]
    outputs: list[TensorMetadataJson]
    rt_info: dict[str, Any] | None = None


class TensorJson(KServeSchema):
    name: str
    datatype: str = Field(examples=["FP32"])
    shape: list[Annotated[int, Field(ge=0)]]
    parameters: Parameters | None = None
    """`binary_data_size` stands in for `data` when the tensor follows the JSON as bytes."""
    data: list[Any] | None = None
    """Row-major. A request may nest it."""


class RequestedOutput(KServeSchema):
    name: str
    parameters: Parameters | None = None
    """`binary_data` asks for this output as bytes after the JSON, and `classification` for its best classes."""


class InferenceRequest(KServeSchema):
    id: str | None = None
    parameters: Parameters | None = None
    """`binary_data_output`, `priority`, and `timeout` in microseconds."""
    inputs: list[TensorJson]
    outputs: list[RequestedOutput] | None = None
    """Default: all, sorted by name."""


class InferenceResponse(KServeSchema):
    model_name: str
    model_version: str
    id: str | None = None
    parameters: Parameters | None = None
    outputs: list[TensorJson]


class ScoredClassJson(KServeSchema):
    label: str
    score: float
    index: int


class PlainResponse(KServeSchema):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: dict[str, Any] | None = None
    """Nested values by the output's name."""
    rows: list[dict[str, Any]] | None = None
    """These take the place of `outputs` for a list of records."""
    classes: list[list[ScoredClassJson]] | None = None
    """These take the place of both with `top_k`."""


class IndexRequest(KServeSchema):
    ready: bool = False


class IndexEntry(KServeSchema):
    name: str
    version: str | None = None
    state: str | None = None
    reason: str | None = None


class LoadRequest(KServeSchema):
    parameters: dict[str, Any] = {}


class RegisterRequest(KServeSchema):
    key: str
    offset: int = 0
    byte_size: int
