"""Makes the right kind of servable from a model file."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

from corkage.config.model_settings import ModelSettings
from corkage.config.server_settings import ServerSettings
from corkage.config.tasks import Task
from corkage.config.text_files import read_text
from corkage.engines.files import LABELS_FILE, every_file
from corkage.engines.interface import CompiledModel, EngineOptions, ReshapableModel
from corkage.engines.selection import EngineSelection, compile_model
from corkage.errors import short_repr
from corkage.servables.auto_shape import AutoShapeServable
from corkage.servables.interface import Servable
from corkage.servables.model import ModelServable

OutputLabels = dict[str, list[str]]


class ModelLoadSpec(NamedTuple):
    """A model file and the engine that was selected for it. Any process can build a servable from this."""

    settings: ModelSettings
    path: Path
    selection: EngineSelection
    output_labels: OutputLabels
    # A task on a tensor engine has this, with what it has read from its files.
    recipe: object = None
    # Private files are a copy that nobody will write to.
    is_private: bool = False

    @property
    def external_files(self) -> list[str]:
        return self.selection.onnx_info.external_files if self.selection.onnx_info else []

    @property
    def has_passing_shapes(self) -> bool:
        return bool(self.recipe and self.settings.task is not Task.IMAGE_CLASSIFICATION)

    def files(self) -> list[Path]:
        """All that the engine reads. Blocks."""
        copy = self.selection.quantized_copy
        return every_file(self.path, self.external_files) + (every_file(copy, []) if copy else [])

    def moved(self, place_of: Callable[[Path], Path]) -> "ModelLoadSpec":
        """`place_of` gives the new place of a model file, which has its other files beside it."""
        selection = self.selection
        copy = selection.quantized_copy and place_of(selection.quantized_copy)
        return self._replace(path=place_of(self.path), selection=selection._replace(quantized_copy=copy))


def engine_options(server: ServerSettings, *, is_private: bool = False) -> EngineOptions:
    return EngineOptions(
        server.cache_dir, server.cpu_extension, server.cores_per_worker, is_private, server.fast_precision
    )


def load_model(spec: ModelLoadSpec, server: ServerSettings) -> Servable:
    """Compiles and warms up. Blocks."""
    options = engine_options(server, is_private=spec.is_private)
    options = replace(options, has_passing_shapes=spec.has_passing_shapes)
    return make_servable(compile_model(spec.path, spec.settings, spec.selection, options), spec, server)


def make_servable(model: CompiledModel, spec: ModelLoadSpec, server: ServerSettings) -> Servable:
    settings, selection = spec.settings, spec.selection
    if settings.task and (recipe := spec.recipe):
        return cast(Servable, settings.task.servable_class(model, selection.reason, settings, recipe))
    if selection.fast_decode:
        settings = settings.model_copy(update={"fast_decode": True})
    if settings.has_auto_shape:
        # A shape setting always leads to an engine that can reshape.
        servable: Servable = AutoShapeServable(cast(ReshapableModel, model), selection.reason, settings, server)
    else:
        servable = ModelServable(model, selection.reason, settings, server)
    if settings.backend == "onnxruntime" and model.platform == "OpenVINO":
        servable.warnings.append(f"OpenVINO itself stands in for ONNX Runtime's provider: {selection.reason}")
    labels_file = spec.path.with_name(LABELS_FILE)
    own_labels = (selection.onnx_info.class_labels if selection.onnx_info else []) or _labels_in(servable.rt_info)
    servable.labels = read_labels(labels_file) if labels_file.exists() else own_labels
    for name, labels in spec.output_labels.items():
        if not (port := servable.outputs.find(name)):
            servable.warnings.append(f"a label file is given for the output {short_repr(name)}, which the model lacks")
        elif len(model.outputs) == 1:
            servable.labels = labels
        else:
            servable.output_labels = {**servable.output_labels, port.name: labels}
    for index, labels in selection.onnx_info.trained_labels.items() if selection.onnx_info else ():
        name = model.outputs[index].name
        if not labels or not (servable.labels or name in servable.output_labels):
            servable.output_labels = {**servable.output_labels, name: labels}
    return servable


def read_labels(path: Path) -> list[str]:
    """A blank line is a class without a label, so it keeps its place."""
    return [line.strip() for line in read_text(path).rstrip().splitlines()]


def _labels_in(rt_info: dict[str, Any]) -> list[str]:
    given = rt_info.get("model_info", {}).get("labels")
    return given.split() if isinstance(given, str) else []
