"""An entry of `pipeline_config_list`: OVMS's DAG pipelines."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from corkage.config.fields import Integer, Section
from corkage.config.model_settings import DynamicBatching, Instances, ModelName, QueueSize, TimeoutSeconds
from corkage.config.routing_settings import VersionOrLabel

DemultiplyCount = Annotated[Integer, Field(ge=-1, le=10_000)]


class Link(Section):
    node_name: str
    """A node, or `request`."""
    data_item: str
    """The alias of one of its outputs, or the name of one of the pipeline's inputs."""


class NodeOutput(Section):
    data_item: str
    """The model's or the handler's own name for it."""
    alias: str
    """What other nodes call it."""


class PipelineNode(Section):
    name: str
    type: Literal["DL model", "python", "custom"]
    inputs: list[dict[str, Link]]
    outputs: list[NodeOutput]
    demultiply_count: DemultiplyCount | None = None
    """Splits each output along its first axis into this many branches. 0 and -1 mean any number."""
    gather_from_node: str | None = None
    """Stacks that node's branches before this one runs."""

    model_name: str = ""
    version: VersionOrLabel | None = None
    """For `DL model`: a version's number or label. Default: as for a request that names none."""

    handler_path: str = ""
    """For `python`: the file, from the config file's folder."""
    params: dict[str, str | bool | int | float] = Field(default_factory=dict)
    """For `python`: given to `initialize` as `kwargs["params"]`."""
    python: str = ""
    """For `python`: a virtual environment or its interpreter, from the config file's folder."""
    instances: Instances = 1
    timeout_seconds: TimeoutSeconds | None = None
    dynamic_batching: DynamicBatching | None = None
    max_queue_size: QueueSize = 1024

    library_name: str = ""

    @model_validator(mode="after")
    def _has_what_its_type_needs(self) -> Self:
        own = _KEYS_BY_TYPE[self.type]
        if not getattr(self, own[0]):
            raise ValueError(f"a node of type {self.type!r} needs {own[0]}")
        foreign = {key for keys in _KEYS_BY_TYPE.values() for key in keys if key not in own}
        for key in self.model_fields_set & foreign:
            raise ValueError(f"{key} means nothing to a node of type {self.type!r}")
        return self


# The first key of each node type is required.
_KEYS_BY_TYPE = {
    "DL model": ("model_name", "version"),
    "python": (
        "handler_path",
        "params",
        "python",
        "instances",
        "timeout_seconds",
        "dynamic_batching",
        "max_queue_size",
    ),
    "custom": ("library_name", "params"),
}


class Pipeline(Section):
    name: ModelName
    inputs: list[str]
    nodes: list[PipelineNode]
    outputs: list[dict[str, Link]]
    demultiply_count: DemultiplyCount | None = None
    """Splits the request itself."""
