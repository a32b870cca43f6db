"""Which of the deliberate differences from OVMS and from Triton apply to a model. The migration page has them all."""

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

    @property
    def takes_tensors_from_file(self) -> bool:
        return is_model_file(self.main_file) and self.loaded.info.kind is not ServableKind.TASK


class Departure(NamedTuple):
    # This is how the difference's row on the migration page begins.
    area: str
    text: str
    applies_to: Callable[[ServedModel], object]


def _may_take_images(model: ServedModel) -> bool:
    """OVMS decodes an image only for an input whose channels come last."""
    return any(port.shape.rank == 4 and port.shape.sizes[3] in (1, 3, 4) for port in model.loaded.info.inputs)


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
    "Its answers differ from the reference's, and it serves only because verify is warn.",
    lambda model: model.loaded.verification and model.loaded.verification.warning,
)

FROM_OVMS = (
    _WRONG_ANSWERS,
    Departure(
        "TFLite and TensorFlow files",
        "It runs on its format's own library, since OpenVINO cannot be trusted with it.",
        lambda model: model.loaded.info.platform in ("LiteRT", "TensorFlow"),
    ),
    Departure(
        "Small or integer ONNX models",
        'It runs on ONNX Runtime, so its last digits may differ. "backend": "openvino" keeps it on OpenVINO.',
        _has_left_openvino,
    ),
    Departure(
        "Precision",
        "It is computed in FP32, which is more exact and slower. --fast_precision restores OVMS's choice.",
        lambda model: gives_up_quicker_precision(model.loaded),
    ),
    Departure(
        "Large integers, NaN and empty tensors on OpenVINO",
        "An integer that OpenVINO would round or wrap is refused.",
        lambda model: (
            model.loaded.info.platform == "OpenVINO"
            and any(port.datatype in ("INT64", "UINT64", "UINT32") for port in model.loaded.info.inputs)
        ),
    ),
    Departure(
        "Requested outputs",
        "A request that lists outputs gets only those.",
        lambda model: len(model.loaded.info.outputs) > 1,
    ),
    Departure(
        "Images",
        "An encoded image is turned upright, given the input's channels, and always resized to fit.",
        _may_take_images,
    ),
    Departure(
        "`auto` shapes",
        "A new shape is compiled beside the others, and four are kept in memory.",
        lambda model: model.loaded.settings.has_auto_shape,
    ),
    Departure(
        "`signature_name`",
        "A request that names a signature other than the served one is refused.",
        lambda model: model.main_file.endswith((SAVED_MODEL, ".tflite")),
    ),
    Departure(
        "`config.pbtxt`",
        "Its config.pbtxt counts: the version policy, the file name, batching and labels.",
        lambda model: model.triton.exists,
    ),
    Departure(
        "A folder with no versions but a model in it",
        "Its folder has no numbered version, and serves as version 1.",
        lambda model: model.takes_tensors_from_file and "/" not in model.main_file and not model.is_single_file,
    ),
    Departure(
        "Python nodes",
        "Each Python node has its own process and modules, and takes one call at a time. See instances.",
        _has_python_nodes,
    ),
    Departure("A handler's exception", "An exception in a handler is a 500 that names its type.", _has_python_nodes),
    Departure(
        "Embeddings",
        "Its sentence-transformers files decide on normalisation, the length limit and prompts.",
        _has_task("embeddings"),
    ),
    Departure("Rerank", "It is given token types, so its scores differ and are right.", _has_task("rerank")),
    Departure(
        "Language models",
        "Its context ends an answer, streams leave their stop string out, and prefixes are cached.",
        _has_task("text_generation"),
    ),
    Departure(
        "Penalties",
        "It takes either frequency_penalty and presence_penalty, or repetition_penalty. See penalties.",
        _has_task("text_generation"),
    ),
    Departure(
        "A graph's metadata",
        "Its metadata has real datatypes and shapes where they can be derived.",
        lambda model: model.loaded.info.kind is ServableKind.GRAPH,
    ),
)

FROM_TRITON = (
    _WRONG_ANSWERS,
    Departure(
        "Larger ONNX models",
        'It runs on OpenVINO, so its last digits may differ. In a config, "backend": "onnxruntime" prevents that.',
        lambda model: model.loaded.info.platform == "OpenVINO" and model.main_file.endswith(".onnx"),
    ),
    Departure(
        "`sequence_batching`",
        "It has no sequences. A request with a sequence_id is refused, and state has to be an input and an output.",
        _has_key("sequence_batching"),
    ),
    Departure(
        "`reshape`",
        "Its ports have the model's own shapes, and not the dims of config.pbtxt.",
        _has_key("input.reshape", "output.reshape"),
    ),
    Departure(
        "`instance_group`",
        "instance_group has no effect. In a config, target_device and nireq take its place.",
        _has_key("instance_group"),
    ),
    Departure(
        "Outputs that `config.pbtxt` leaves out",
        "A request that lists no outputs also gets those that config.pbtxt leaves out.",
        _gives_unlisted_outputs,
    ),
)
