"""The settings that each kind of servable takes, in the groups that the kinds share.

Each is a key in config.json and a flag, with its docstring as its help.
"""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from corkage.config import grammars
from corkage.config.accuracy import Accuracy
from corkage.config.fields import Integer, Number, Section, decoded, grammar, per_port, quoting
from corkage.config.grammars import AUTO, Auto, ColorChange, LayoutChange, PrecisionChange
from corkage.config.hub_settings import HubSettings
from corkage.config.routing_settings import LoadingSettings, Routing, VersionLabels
from corkage.config.version_policy import Latest, VersionPolicy
from corkage.devices.properties import PluginConfig, parse_plugin_config
from corkage.devices.targets import Target, parse_target
from corkage.errors import short_repr
from corkage.tensors.image_placement import Resize
from corkage.tensors.shapes import Dimension, PartialShape

# These settings change the model's graph, which only OpenVINO can do.
RESHAPING_SETTINGS = ("batch_size", "shape", "layout", "mean", "scale", "color_format", "precision")
IMAGE_SETTINGS = ("exif_rotation", "resize", "fast_decode")
CODE_SETTINGS = ("instances", "timeout_seconds", "python", "trust_remote_code", "graph_path", "subconfig")
PRECISION_PROPERTIES = ("INFERENCE_PRECISION_HINT", "EXECUTION_MODE_HINT")
LONGEST_QUEUE_DELAY_MICROSECONDS = 60_000_000


def check_name(name: str) -> str:
    if not name.isprintable() or name != name.strip() or {"", ".", ".."} & set(name.split("/")):
        raise ValueError(
            f"{short_repr(name)} cannot name a model: expected printable text, with no space at either end "
            "and no empty, '.' or '..' part between slashes"
        )
    return name


def _plugin_config(value: object) -> PluginConfig:
    given = decoded(value or {})
    if not isinstance(given, dict):
        raise ValueError(f'expected an object such as {{"NUM_STREAMS": 2}}, not {short_repr(value)}')
    return parse_plugin_config(given)


def _target(text: object) -> Target | None:
    return parse_target(str(text)) if text else None


def _verify_mode(value: object) -> object:
    # YAML, as in a chart's values, reads a bare `off` as false.
    return "off" if value is False else str(value).lower()


def _file_names(value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        value = json.loads(value) if value.lstrip().startswith("[") else [each.strip() for each in value.split(",")]
    if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
        raise ValueError(f'expected a list of files such as ["cat.jpg", "ids.npz"], not {short_repr(value)}')
    return tuple(filter(None, value))


def with_folders_opened(arguments: Iterable[str]) -> list[str]:
    """Each folder's files take its place, except hidden ones, such as a file manager's own. Raises OSError."""

    def files_in(folder: Path) -> list[Path]:
        return sorted(each for each in folder.iterdir() if each.is_file() and not each.name.startswith("."))

    return [str(file) for each in arguments for file in (files_in(Path(each)) if Path(each).is_dir() else [each])]


def _padding_value(value: object) -> int | float:
    with suppress(ValueError):
        number = json.loads(value) if isinstance(value, str) else value
        if isinstance(number, int | float) and abs(number) < math.inf:
            return number
    raise ValueError(f"expected a finite number to pad with, not {short_repr(value)}")


def split_named_file(argument: str, folder: Path = Path()) -> tuple[str | None, Path]:
    """Splits `NAME=FILE` into an input's name and a path. An existing file whose name holds `=` is not split."""
    name, equals, path = argument.partition("=")
    return (name, folder / path) if equals and not (folder / argument).exists() else (None, folder / argument)


ModelName = Annotated[str, AfterValidator(check_name)]
QueueSize = Annotated[Integer, Field(ge=1, lt=2**32)]
Instances = Annotated[Integer, Field(ge=1, le=256)]
TimeoutSeconds = Annotated[Number, Field(gt=0, le=10**7)]


class Padding(Section):
    inputs: dict[str, Annotated[int | float, grammar(_padding_value, "number", "boolean")]] = Field(min_length=1)
    """The value that pads each input, by its name."""
    axis: Integer = Field(default=1, ge=1, le=63)
    """The axis along which requests differ in length."""
    trim: tuple[str, ...] = ()
    """The outputs that are cut back to each request's length."""


class DynamicBatching(Section):
    max_batch_size: Integer = Field(default=32, ge=1, lt=2**31)
    """The most rows in one batch. A request with more is run in parts."""
    max_queue_delay_microseconds: Integer = Field(default=0, ge=0, le=LONGEST_QUEUE_DELAY_MICROSECONDS)
    """How long a request may wait for others while a slot is free."""
    padding: Padding | None = None
    """Lets requests of different lengths share a batch."""
    max_batch_elements: Integer | None = Field(default=None, ge=1, lt=2**63)
    """The most that a batch's rows times its padded length may come to."""


_NUMBERS = ("string", "number", "array")


class CommonSettings(HubSettings, LoadingSettings):
    """What every kind takes."""

    # This completes the sentence "the setting does not apply to ...".
    applies_to: ClassVar[str]

    name: ModelName
    """The name that clients call the model by. It may hold slashes."""
    base_path: str = ""
    """A model file, a Python file, or a folder with one or with numbered versions. It may be in a bucket or the hub."""
    model_version_policy: VersionPolicy = VersionPolicy(latest=Latest(num_versions=1))
    """The versions to serve, as in {"specific": {"versions": [1, 3]}} or {"all": {}}. Default: the highest."""
    version_labels: VersionLabels = Field(default_factory=dict)
    """Names that clients may use in place of a version's number, as in {"stable": 1, "canary": 2}."""
    routing: Routing = Routing()
    """Who answers a request with no version, and who gets a copy: {"weights": {"1": 95, "2": 5}, "shadow": 3}."""
    plugin_config: Annotated[PluginConfig, grammar(_plugin_config, "object", "string")] = Field(
        default_factory=PluginConfig
    )
    """Device properties, such as {"PERFORMANCE_HINT": "THROUGHPUT"}."""
    allow_cache: bool | None = None
    """Whether to use --cache_dir. Default: yes, unless a shape is auto."""
    max_queue_size: QueueSize = 1024
    """Waiting requests beyond this many are refused at once."""
    exif_rotation: bool = True
    """Turn encoded images upright by their EXIF orientation."""
    trust_remote_code: bool = False
    """Run code, a graph or TensorFlow on files from a bucket or the hub, and a model's own code to convert it."""
    graph_path: str = "graph.pbtxt"
    """The graph's file, from base_path."""
    subconfig: str = "subconfig.json"
    """The file that lists the graph's own models, from base_path."""


class TargetSettings(CommonSettings):
    target_device: Annotated[Target | None, grammar(quoting(_target), "string")] = None
    """The device, such as CPU, GPU.1, NPU, CUDA or AUTO:GPU,CPU. Default: a GPU if there is one, else the CPU."""


class DeviceSettings(TargetSettings):
    backend: Annotated[Literal["auto", "openvino", "onnxruntime"], BeforeValidator(lambda x: str(x).lower())] = "auto"
    """The engine: auto, openvino or onnxruntime."""
    verify: Annotated[Literal["strict", "warn", "off"], BeforeValidator(_verify_mode)] = "strict"
    """If the model differs from its reference in every way, strict fails the load and warn serves. off never checks."""


class BatchSettings(CommonSettings):
    dynamic_batching: DynamicBatching | None = None
    """Merge waiting requests, as in {"max_batch_size": 32}. A model file whose rows mix runs unbatched."""


class SlotSettings(BatchSettings):
    nireq: Integer = Field(default=0, ge=0, le=100_000)
    """Inferences that run at once, up to 1024, or calls in each process of an async handler. Default: what suits it."""


class DecodingSettings(CommonSettings):
    resize: Annotated[Resize, grammar(quoting(grammars.parse_resize), "string")] = Field(default_factory=Resize)
    """How encoded images get the input's size: stretch, letterbox, crop, or crop:256. Default: stretch."""
    fast_decode: bool = False
    """Let a large JPEG be decoded at a reduced size, which is quicker and changes pixels a little."""


class NetworkSettings(SlotSettings, DeviceSettings):
    """For whatever runs on a tensor engine."""

    verify_inputs: Annotated[tuple[str, ...], grammar(_file_names, "array", "string")] = ()
    """Files of real requests as corkage infer takes them, or folders of those: a list, or separated by commas."""
    accuracy: Accuracy | None = None
    """Serve in the fastest precision that keeps {"cosine": 0.995}, {"top_class": 0.99} or {"difference": 0.01}."""
    batch_size: Annotated[Dimension | Auto | None, grammar(quoting(grammars.parse_batch_size), "integer", "string")] = (
        None
    )
    """Changes the number of rows that the model takes to a size, -1 for any, a range such as 1:8, or auto."""
    shape: Annotated[
        dict[str, PartialShape | Auto], grammar(per_port(grammars.parse_shape), "string", "object", "array")
    ] = Field(default_factory=dict)
    """Changes an input's shape, as in (1,3,-1,64:512) or auto. With several inputs, give an object by their names."""

    @model_validator(mode="after")
    def _batching_needs_one_shape(self) -> Self:
        if self.dynamic_batching and self.has_auto_shape:
            raise ValueError("dynamic_batching cannot be combined with an auto shape or batch_size; use -1 instead")
        return self

    @model_validator(mode="after")
    def _accuracy_chooses_the_precision(self) -> Self:
        given = {key for device in ("CPU", "GPU") for key in self.plugin_config.for_device(device)}
        if self.accuracy and (fixed := given.intersection(PRECISION_PROPERTIES)):
            raise ValueError(f"accuracy chooses the precision, so leave {min(fixed)} out of plugin_config")
        return self

    @property
    def has_auto_shape(self) -> bool:
        return AUTO in self.shape.values() if self.shape else self.batch_size == AUTO


class TensorSettings(DecodingSettings, NetworkSettings):
    applies_to = "a model file; nireq sets how many inferences run at once"

    layout: Annotated[dict[str, LayoutChange], grammar(per_port(grammars.parse_layout_change), "string", "object")] = (
        Field(default_factory=dict)
    )
    """NHWC declares a layout, and NHWC:NCHW (client:model) converts one. It may be an object by the ports' names."""
    mean: Annotated[tuple[float, ...] | None, grammar(quoting(grammars.parse_channel_values), *_NUMBERS)] = None
    """Subtracted from the input: one number, or one per channel."""
    scale: Annotated[tuple[float, ...] | None, grammar(quoting(grammars.parse_scale), *_NUMBERS)] = None
    """Divides the input, after the mean: one number, or one per channel."""
    color_format: Annotated[ColorChange | None, grammar(quoting(grammars.parse_color_change), "string")] = None
    """RGB:BGR (model:client) gives an RGB model what a BGR client sends."""
    precision: Annotated[PrecisionChange | None, grammar(quoting(grammars.parse_precision_change), "string")] = None
    """UINT8:FP32 (client:model) gives an FP32 model what a UINT8 client sends."""

    @property
    def adapts_inputs(self) -> bool:
        return bool(self.reshaping_settings or self.dynamic_batching)

    @property
    def reshaping_settings(self) -> list[str]:
        return [key for key in RESHAPING_SETTINGS if getattr(self, key)]


class GraphSettings(BatchSettings):
    applies_to = "a graph; set it on the models that it uses"

    instances: Instances = 1
    """Processes for the code, or for each Python node of a graph."""
    timeout_seconds: TimeoutSeconds | None = None
    """How long one call or one yield may take before its process is replaced. Default: no limit."""
    python: str = ""
    """A virtual environment for the code, or its interpreter. It needs only NumPy. Default: the server's own."""


class HandlerSettings(DecodingSettings, SlotSettings, GraphSettings):
    applies_to = "Python code; set it on the models that it calls"


class LibrarySettings(HandlerSettings):
    applies_to = "a file that runs in its own library; instances sets how many calls run at once"


class PyTorchSettings(LibrarySettings, TargetSettings):
    """Only PyTorch's files can leave the CPU."""
