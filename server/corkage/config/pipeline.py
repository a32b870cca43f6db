"""An entry of `pipeline_config_list`: OVMS's DAG pipelines."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from corkage.config.fields import Integer, Section
from corkage.config.kind_settings import DynamicBatching, Instances, ModelName, QueueSize, TimeoutSeconds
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
    """The name that other nodes know it by."""
    type: Literal["DL model", "python", "custom"]
    """`DL model` runs a model, and `python` runs a handler. A node of type `custom` fails to load."""
    inputs: list[dict[str, Link]]
    """For each input, an object that has the input's name as its key, and says where the value comes from."""
    outputs: list[NodeOutput]
    """The outputs that other nodes may read."""
    demultiply_count: DemultiplyCount | None = None
    """Splits each output along its first axis into this many branches. 0 and -1 mean any number."""
    gather_from_node: str | None = None
    """Stacks that node's branches before this one runs."""

    model_name: str = ""
    """For `DL model`: the name of the model."""
    version: VersionOrLabel | None = None
    """For `DL model`: a version's number or label. Default: as for a request that names none."""

    handler_path: str = ""
    """For `python`: the file, from the config file's folder."""
    params: dict[str, str | bool | int | float] = Field(default_factory=dict)
    """For `python`: given to `initialize` as `kwargs["params"]`."""
    python: str = ""
    """For `python`: a virtual environment or its interpreter, from the config file's folder."""
    instances: Instances = 1
    """For `python`: the number of processes."""
    timeout_seconds: TimeoutSeconds | None = None
    """For `python`: how long one call may take before its process is replaced. Default: no limit."""
    dynamic_batching: DynamicBatching | None = None
    """For `python`: merges waiting calls, as for a model."""
    max_queue_size: QueueSize = 1024
    """For `python`: waiting calls beyond this many are refused at once."""

    library_name: str = ""
    """For `custom`: the name of OVMS's C library."""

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
    """The name that clients call the pipeline by."""
    inputs: list[str]
    """The names of its inputs."""
    nodes: list[PipelineNode]
    """Its steps, in any order."""
    outputs: list[dict[str, Link]]
    """For each output, an object that has the output's name as its key, and says where the value comes from."""
    demultiply_count: DemultiplyCount | None = None
    """Splits the request itself along its first axis into this many branches. 0 and -1 mean any number."""
