"""Which of the deliberate differences from OVMS and Triton apply to a model. The migration page explains them."""

from collections.abc import Callable
from typing import NamedTuple

from corkage.config.triton_config import TritonConfig
from corkage.engines.files import SAVED_MODEL, is_model_file
from corkage.engines.selection import ML_OPERATORS
from corkage.lifecycle.load_log import gives_up_quicker_precision
from corkage.servables.graphs.description import PythonCall
from corkage.serving.records import LoadedVersion
from corkage.telemetry.counters import ServableKind


class ServedModel(NamedTuple):
    loaded: LoadedVersion
    # This is the path of its main file, from `base_path`.
    main_file: str
    is_single_file: bool
    triton: TritonConfig


class Departure(NamedTuple):
    # This is how the difference's row on the migration page begins.
    area: str
    applies_to: Callable[[ServedModel], object]

    @property
    def text(self) -> str:
        return f'see "{self.area}"'


def _may_take_images(model: ServedModel) -> bool:
    """OVMS decodes an image only for an input whose channels come last."""
    return any(port.shape.rank == 4 and port.shape.sizes[3] in (1, 3, 4) for port in model.loaded.info.inputs)


def _takes_large_integers_on_openvino(model: ServedModel) -> bool:
    info = model.loaded.info
    return info.platform == "OpenVINO" and any(port.datatype in ("INT64", "UINT64", "UINT32") for port in info.inputs)


def _has_no_version_folder(model: ServedModel) -> bool:
    serves_tensors = is_model_file(model.main_file) and model.loaded.info.kind is not ServableKind.TASK
    return serves_tensors and "/" not in model.main_file and not model.is_single_file


def _has_python_nodes(model: ServedModel) -> bool:
    graph = model.loaded.info.graph
    return graph is not None and any(isinstance(node.call, PythonCall) for node in graph.topology.nodes)


def _has_task(name: str) -> Callable[[ServedModel], bool]:
    return lambda model: model.loaded.info.description.get("task", {}).get("name") == name


def _gives_unlisted_outputs(model: ServedModel) -> bool:
    listed = model.triton.outputs
    return bool(listed) and len(model.loaded.info.outputs) > len(listed)


def _has_key(*keys: str) -> Callable[[ServedModel], bool]:
    return lambda model: not set(keys).isdisjoint(model.triton.unused_keys)


def _has_left_openvino(model: ServedModel) -> bool:
    """OVMS cannot serve a model with ONNX's machine-learning operators at all, so there is nothing to differ from."""
    info = model.loaded.info
    is_chosen = info.platform == "ONNX Runtime" and model.loaded.settings.backend == "auto"
    return is_chosen and ML_OPERATORS not in info.description["backend_reason"]


_WRONG_ANSWERS = Departure(
    "A model that OpenVINO computes wrongly",
    lambda model: model.loaded.verification and model.loaded.verification.warning,
)

FROM_OVMS = (
    _WRONG_ANSWERS,
    Departure("TFLite and TensorFlow files", lambda model: model.loaded.info.platform in ("LiteRT", "TensorFlow")),
    Departure("Small or integer ONNX models", _has_left_openvino),
    Departure("Precision", lambda model: gives_up_quicker_precision(model.loaded)),
    Departure("Large integers, NaN and empty tensors on OpenVINO", _takes_large_integers_on_openvino),
    Departure("Requested outputs", lambda model: len(model.loaded.info.outputs) > 1),
    Departure("Images", _may_take_images),
    Departure("`auto` shapes", lambda model: model.loaded.settings.has_auto_shape),
    Departure("`signature_name`", lambda model: model.main_file.endswith((SAVED_MODEL, ".tflite"))),
    Departure("`config.pbtxt`", lambda model: model.triton.exists),
    Departure("A folder with no versions but a model in it", _has_no_version_folder),
    Departure("Python nodes", _has_python_nodes),
    Departure("A handler's exception", _has_python_nodes),
    Departure("Embeddings", _has_task("embeddings")),
    Departure("Rerank", _has_task("rerank")),
    Departure("Language models", _has_task("text_generation")),
    Departure("Penalties", _has_task("text_generation")),
    Departure("A graph's metadata", lambda model: model.loaded.info.kind is ServableKind.GRAPH),
)

FROM_TRITON = (
    _WRONG_ANSWERS,
    Departure(
        "Larger ONNX models",
        lambda model: model.loaded.info.platform == "OpenVINO" and model.main_file.endswith(".onnx"),
    ),
    Departure("`sequence_batching`", _has_key("sequence_batching")),
    Departure("`reshape`", _has_key("input.reshape", "output.reshape")),
    Departure("`instance_group`", _has_key("instance_group")),
    Departure("Outputs that `config.pbtxt` leaves out", _gives_unlisted_outputs),
)
