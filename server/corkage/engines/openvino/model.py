"""Reads, adapts and compiles a model with OpenVINO."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import openvino as ov

from corkage.config.kind_settings import TensorSettings
from corkage.devices.targets import Target
from corkage.engines.failures import plain_message
from corkage.engines.interface import EngineOptions, ReshapableModel, Slot
from corkage.engines.onnx.model_info import OnnxModelInfo
from corkage.engines.openvino import adaptation
from corkage.engines.openvino.compilation import Compilation
from corkage.engines.openvino.core import add_extension, core, read_properties
from corkage.engines.openvino.corrections import correct
from corkage.engines.openvino.hazards.generated_kernels import WITH_GENERATED_KERNELS, has_open_last_axis
from corkage.engines.openvino.hazards.survey import with_alarms
from corkage.engines.openvino.ports import read_inputs, read_model_info, read_outputs, with_rt_info
from corkage.engines.openvino.precision import (
    keep_fp32,
    keep_values_unquantised,
    precision_in_effect,
    rounding_type,
    use_rung,
)
from corkage.engines.openvino.products import large_products, narrow_weights
from corkage.engines.openvino.reading import read_model, read_signature
from corkage.engines.openvino.routing import RoutedProperties, compile_properties, route_properties
from corkage.engines.openvino.slot import OpenVinoSlot, SlotPlan
from corkage.engines.openvino.string_ports import with_plain_string_ports
from corkage.engines.operators import fixed_graph_cost_follows_shape, is_random, scale_sharer
from corkage.engines.port_names import publish, read_port_names, with_aliases, with_defaults
from corkage.engines.rungs import Rung
from corkage.errors import Declined, LoadError
from corkage.runtime.process import shrink_onednn_cache
from corkage.tensors.ports import Ports
from corkage.tensors.shapes import PartialShape

# Each stream keeps this many kernels of each kind. The plugin's own 5,000 come to hundreds of MB for a small encoder.
_KERNELS_KEPT = 16
# In a quicker precision, an encoder's texts are padded to whole blocks of tokens, for three reasons. A softmax adds up
# the rest of a block in another order, and coarse rounding blows that last bit up, so an answer would depend on its
# neighbours' length. No last axis is then 1, so generated kernels are safe. And the shapes become few enough to keep
# the kernels of all, which take half as long to make as to run.
_TOKEN_BLOCK, _KERNELS_OF_FEW_SHAPES = 16, 512


class OpenVinoModel(ReshapableModel):
    """A model compiled by OpenVINO for one target, with its settings folded into the graph.

    With `may_decline`, it raises Declined if ONNX Runtime would answer requests that OpenVINO has to refuse.
    """

    platform = "OpenVINO"

    def __init__(
        self,
        path: Path,
        onnx_info: OnnxModelInfo | None,
        settings: TensorSettings,
        target: Target,
        options: EngineOptions,
        *,
        may_decline: bool = False,
    ) -> None:
        self._target, self._onnx_info, self._names = target, onnx_info, read_port_names(path)
        self._may_decline = may_decline
        self._is_ir = path.suffix.lower() == ".xml"
        self._client_type = settings.precision.client if settings.precision else None
        routed = route_properties(settings.plugin_config, target, options.cores)
        self.warnings = list(routed.warnings)
        is_private = options.files_are_private
        if options.extension:
            add_extension(options.extension)

        mapped = bool(settings.plugin_config.common.get("ENABLE_MMAP", is_private))
        signature = read_signature(path, is_adapted=options.is_adapted or settings.adapts_inputs)
        external = onnx_info.external_files if onnx_info else []
        if options.quantized_copy:
            model = read_model(options.quantized_copy, [], mapped=mapped, is_private=is_private)
        else:
            model = read_model(path, external, rewritten=signature.rewritten, mapped=mapped, is_private=is_private)
        if options.rung is Rung.NARROW_WEIGHTS:
            if not (products := large_products(model)):
                raise LoadError("the model has no large products of matrices in FP32")
            narrow_weights(products)
        self.signature = replace(signature, rewritten=None)
        self.rounding_type = rounding_type(model)
        self.scale_sharer = scale_sharer(onnx_info.operators) if onnx_info else None
        if not options.fast_precision:
            keep_fp32(routed, settings.plugin_config)
            keep_values_unquantised(routed, settings.plugin_config)
        if options.rung:
            use_rung(routed, options.rung)
        self.precision = options.rung.datatype if options.rung else precision_in_effect(routed)
        self.rt_info = onnx_info.rt_info if onnx_info else read_model_info(model)
        self._read_ports(model, self.warnings)
        try:
            model = adaptation.add_processing(model, settings, self.inputs, self.outputs)
            self._read_ports(model)
            adaptation.reshape(model, self.inputs, adaptation.configured_shapes(settings, self.inputs))
        except RuntimeError as error:
            raise LoadError(f"cannot apply {', '.join(settings.reshaping_settings)}: {plain_message(error)}") from None
        has_few_shapes = bool(options.rung) and options.has_passing_shapes
        self.token_block = _TOKEN_BLOCK if has_few_shapes else 1
        if has_open_last_axis(model) and not has_few_shapes:
            # The model cache's key ignores SNIPPETS_MODE. This mark changes the key, so that the cache cannot return a
            # compilation with generated kernels.
            model.set_rt_info("off", "generated_kernels")
        elif target.is_cpu:
            routed.per_device["CPU"] |= WITH_GENERATED_KERNELS
        if options.has_passing_shapes and target.is_cpu:
            kernels = _KERNELS_OF_FEW_SHAPES if has_few_shapes else _KERNELS_KEPT
            routed.per_device["CPU"]["CPU_RUNTIME_CACHE_CAPACITY"] = kernels
            shrink_onednn_cache()
        self._properties = self._plugin_properties(routed, settings, options)
        self.prefers_streams = target.is_cpu and _gains_from_streams(model, settings)
        if self.prefers_streams:
            self._properties["PERFORMANCE_HINT"] = "THROUGHPUT"
        self._compile(model)
        self.auto_shapes = adaptation.auto_shapes(settings, self.inputs)
        # The source model holds a second copy of the weights, so it is kept only for compiling other shapes.
        self._source = model if self.auto_shapes else None

    def _plugin_properties(
        self, routed: RoutedProperties, settings: TensorSettings, options: EngineOptions
    ) -> dict[str, Any]:
        if "FORCE_TBB_TERMINATE" in routed.outer:
            core().set_property({"FORCE_TBB_TERMINATE": routed.outer["FORCE_TBB_TERMINATE"]})
        may_cache = not settings.has_auto_shape if settings.allow_cache is None else settings.allow_cache
        if options.cache_dir and may_cache:
            routed.outer.setdefault("CACHE_DIR", str(options.cache_dir))
        self._profiles = any(own.get("PERF_COUNT") for own in (routed.outer, *routed.per_device.values()))
        return compile_properties(routed, self._target)

    def _read_ports(self, model: Any, warnings: list[str] | None = None) -> None:
        # OpenVINO merges the names of tensors that it finds to be equal. Prefer the file's names, as ONNX Runtime does.
        sides = (self._onnx_info.inputs, self._onnx_info.outputs) if self._onnx_info else (Ports(), Ports())
        input_names, output_names = ([port.name for port in side] for side in sides)
        inputs, outputs = read_inputs(model, input_names), read_outputs(model, output_names)
        if self._is_ir:
            inputs, outputs = with_rt_info(inputs, model.inputs), with_rt_info(outputs, model.outputs)
        inputs = with_defaults(with_aliases(inputs, self.signature.input_names), self.signature.defaults)
        outputs = with_aliases(outputs, self.signature.output_names)
        if self._client_type:
            inputs = [replace(port, element_type=self._client_type) for port in inputs]
        warnings = [] if warnings is None else warnings
        self.inputs = publish(inputs, self._names.inputs, "input", warnings)
        self.outputs = publish(outputs, self._names.outputs, "output", warnings)

    def _compile(self, model: Any) -> None:
        model = model.clone()
        correct(model)
        self._read_ports(model)
        operations = model.get_ops()
        is_open = any(output.get_partial_shape().is_dynamic for each in operations for output in each.outputs())
        try:
            watched, hazards = with_alarms(model, self.inputs)
            if hazards.drawback and self._may_decline:
                raise Declined(hazards.drawback)
            compile_model = partial(
                core().compile_model, with_plain_string_ports(watched), str(self._target), self._properties
            )
            compilation = Compilation(compile_model, has_open_shapes=is_open, is_cpu=self._target.is_cpu)
            self.streams = max(1, int(compilation.compiled.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS")))
        except RuntimeError as error:
            raise LoadError(f"OpenVINO cannot compile the model for {self._target}: {plain_message(error)}") from None
        operators = {operation.get_type_name() for operation in operations}
        self._plan = SlotPlan(compilation, self.inputs, self.outputs, hazards, operators)
        self.is_random = is_random(operators)
        self.table_rows = hazards.table_rows
        # One that may have to be compiled again in mid-request has no place on the event loop.
        self.cost_follows_shape = self._target.is_cpu and not is_open and fixed_graph_cost_follows_shape(operators)
        self._slots: list[OpenVinoSlot] = []

    def with_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> Self:
        assert self._source is not None
        model, variant = self._source.clone(), copy.copy(self)
        try:
            adaptation.reshape(model, self.inputs, {name: PartialShape.of(shape) for name, shape in shapes.items()})
        except RuntimeError as error:
            raise LoadError(plain_message(error)) from None
        variant._compile(model)
        return variant

    def new_slot(self) -> Slot:
        slot = OpenVinoSlot(self._plan)
        slot.operation_times = [] if self._profiles else None
        self._slots.append(slot)
        return slot

    def describe(self) -> dict[str, Any]:
        properties = read_properties(self._plan.compilation.compiled.get_property, "LOADED_FROM_CACHE")
        description = {
            "backend": "openvino",
            "backend_version": ov.get_version(),
            # AUTO puts a device in brackets while it stands in for one that is still compiling.
            "execution_devices": [name.strip("()") for name in _as_list(properties.get("EXECUTION_DEVICES", []))],
            "precision": self.precision,
            "properties": properties,
        }
        if self._profiles:
            timed = next((slot.operation_times for slot in self._slots if slot.operation_times), [])
            description["operations"] = [
                {
                    "name": operation.node_name,
                    "type": operation.node_type,
                    "kernel": operation.exec_type,
                    "microseconds": round(operation.real_time.total_seconds() * 1e6),
                }
                for operation in timed
                if operation.status == ov.ProfilingInfo.EXECUTED
            ]
        return description


def _gains_from_streams(model: Any, settings: TensorSettings) -> bool:
    """Whether a batched model should get the THROUGHPUT hint.

    Batching asks for throughput. On a CPU, convolutions gain that from streams, and next to nothing from batches.
    """
    is_left_open = not {"PERFORMANCE_HINT", "NUM_STREAMS"} & settings.plugin_config.for_device("CPU").keys()
    has_convolutions = any("Convolution" in operation.get_type_name() for operation in model.get_ops())
    return bool(settings.dynamic_batching) and is_left_open and has_convolutions


def _as_list(devices: str | list[str]) -> list[str]:
    return devices.split(",") if isinstance(devices, str) else devices
