"""Runs an ONNX model with ONNX Runtime."""

import ctypes
import json
import re
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from corkage.engines.failures import inference_error, plain_message
from corkage.engines.files import private_copy
from corkage.engines.interface import CompiledModel, Slot
from corkage.engines.onnx.cuda import load_cuda_libraries, missing_cuda_libraries
from corkage.engines.onnx.mends import failed_check, mended
from corkage.engines.onnx.model_info import TYPE_NUMBERS, OnnxModelInfo
from corkage.engines.onnx.providers import CPU_PROVIDER, CUDA_PROVIDER, OPENVINO_PROVIDER, Provider
from corkage.engines.operators import is_random, scale_sharer
from corkage.engines.port_names import publish, read_port_names
from corkage.errors import CorkageError, LoadError
from corkage.tensors.decoding import invalid_input
from corkage.tensors.ports import Port
from corkage.tensors.shapes import PartialShape
from corkage.tensors.strings import checked_elements
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES, Array

# ONNX Runtime need not log errors, because each one also arrives as an exception.
_LOG_ONLY_FATAL = 4
_WRONG_OPTIMISERS = [
    # This merges a Pad of zeros into a MaxPool, which does not pad with zeros.
    "Pad_Fusion",
    # This turns a Gather of positions into a Slice, which leaves out those past the table's end without an error.
    "GatherToSliceFusion",
    # These make a LayerNormalization that `mends` has not seen.
    *("LayerNormFusion", "LayerNormFusionL1", "LayerNormFusionL2"),
]
ort.set_default_logger_severity(_LOG_ONLY_FATAL)
ort.disable_telemetry_events()


class OnnxRuntimeModel(CompiledModel):
    """A model loaded into one ONNX Runtime session, which all of its slots share."""

    platform = "ONNX Runtime"

    def __init__(self, path: Path, onnx_info: OnnxModelInfo, provider: Provider) -> None:
        for port in (*onnx_info.inputs, *onnx_info.outputs):
            if port.datatype not in NUMPY_TYPES and port.datatype != "BYTES":
                raise LoadError(f"ONNX Runtime cannot exchange {port.name!r}, whose datatype is {port.datatype}")
        self._provider = provider
        self._guards = provider.guards
        self._reopen: Callable[[], Any] | None = None
        with ExitStack() as copies:
            rewritten = onnx_info.rewritten
            if provider.name != OPENVINO_PROVIDER:
                rewritten = mended(path, onnx_info, on_cuda=provider.name == CUDA_PROVIDER)
            source: str | bytes = rewritten or str(path)
            if onnx_info.external_files or provider.name == OPENVINO_PROVIDER:
                source = str(private := copies.enter_context(private_copy(path, onnx_info.external_files)))
                if rewritten:
                    private.write_bytes(rewritten)
            self._session = _open_session(source, provider)
            if provider.name == OPENVINO_PROVIDER and not all(port.shape.is_static for port in onnx_info.inputs):
                self._reopen, self._one_at_a_time = partial(_open_session, source, provider), threading.Lock()
                weakref.finalize(self, copies.pop_all().close)

        self.warnings = list(provider.warnings)
        names = read_port_names(path)
        inferred = map(_with_inferred_shape, onnx_info.outputs, self._session.get_outputs())
        self.inputs = publish(onnx_info.inputs, names.inputs, "input", self.warnings)
        self.outputs = publish(inferred, names.outputs, "output", self.warnings)
        self.rt_info = onnx_info.rt_info
        self.streams = provider.streams
        self.cost_follows_shape = provider.name == CPU_PROVIDER and onnx_info.cost_follows_shape
        self.is_random, self.scale_sharer = is_random(onnx_info.operators), scale_sharer(onnx_info.operators)
        self.rounding_type = onnx_info.weights_type
        self.precision = "FP64" if onnx_info.uses_fp64 and provider.name == CPU_PROVIDER else provider.precision

        self._input_names = [port.name for port in onnx_info.inputs]
        self._output_names = [port.name for port in onnx_info.outputs]
        self._served_names, self._output_types = self.outputs.names, [port.datatype for port in self.outputs]
        is_plain = {"BYTES", "BF16"}.isdisjoint(port.datatype for port in self.inputs)
        self._feed: Callable[[Tensor], Any] = attrgetter("array") if is_plain else _as_feed
        self._gives_bf16 = any(port.datatype == "BF16" for port in self.outputs)

    def new_slot(self) -> Slot:
        # A session may be run from many threads at once.
        return self._run_and_renew if self._reopen else self._run

    def _run_and_renew(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Reopens the session after a failure, which would otherwise corrupt the OpenVINO provider's later answers.

        `engines.openvino.compilation` describes the problem.
        """
        with self._one_at_a_time:
            try:
                return self._run(inputs)
            except CorkageError as error:
                # A guard's refusal has no engine error behind it, so the session is still healthy.
                if error.__context__ and self._reopen:
                    self._session = self._reopen()
                raise

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for guard in self._guards:
            guard(inputs)
        feeds = dict(zip(self._input_names, map(self._feed, inputs), strict=True))
        try:
            if self._gives_bf16:
                values = {name: _as_value(feed) for name, feed in feeds.items()}
                arrays = list(map(_as_array, self._session.run_with_ort_values(self._output_names, values)))
            else:
                # The wrapper around this would only check again that no input is missing.
                arrays = self._session._sess.run(self._output_names, feeds, None)
        except Exception as error:  # ONNX Runtime's exceptions share no base class of their own.
            raise failed_check(error) or inference_error(error) from None
        return list(map(_as_tensor, self._served_names, self._output_types, arrays))

    def describe(self) -> dict[str, Any]:
        provider = self._session.get_providers()[0]
        properties: dict[str, Any] = {"EXECUTION_PROVIDER": provider}
        if provider == OPENVINO_PROVIDER:
            # The OpenVINO provider cannot read its properties back, so report the ones that it was given.
            properties["DEVICE_PROPERTIES"] = json.loads(self._provider.options["load_config"])
        else:
            pool_threads = self._session.get_session_options().intra_op_num_threads - 1
            properties |= {"NUM_STREAMS": self.streams, "INFERENCE_NUM_THREADS": self.streams + pool_threads}
            properties |= self._session.get_provider_options()[provider]
        return {
            "backend": "onnxruntime",
            "backend_version": ort.__version__,
            "execution_devices": self._provider.devices,
            "precision": self.precision,
            "properties": properties,
        }


def _open_session(source: str | bytes, provider: Provider) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = _LOG_ONLY_FATAL
    options.intra_op_num_threads = provider.threads
    # Spinning between operators saves a tenth of a run. Spinning after the run would take cores from the event loop.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Both would hold memory for good: the arena for the largest request, the patterns for every shape ever seen.
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    if not provider.optimises:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    if provider.name == OPENVINO_PROVIDER and provider.devices != ["CPU"]:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    if provider.name == CUDA_PROVIDER:
        load_cuda_libraries()
    try:
        session = ort.InferenceSession(
            source,
            options,
            [(provider.name, provider.options)],
            enable_fallback=False,
            disabled_optimizers=_WRONG_OPTIMISERS,
        )
    except Exception as error:
        raise LoadError(f"ONNX Runtime cannot load the model: {_explained(plain_message(error))}") from None
    # The session would keep a model that it was given as bytes, for a fallback that is off.
    session._model_bytes = None
    if session.get_providers()[0] != provider.name:
        missing = missing_cuda_libraries() if provider.name == CUDA_PROVIDER else None
        advice = missing or "check the device's driver and libraries"
        raise LoadError(f"ONNX Runtime could not start {provider.name} on {', '.join(provider.devices)}; {advice}")
    return session


def _explained(message: str) -> str:
    if not (locale := re.search(r"construct locale with name:([\w.@-]+):", message)):
        return message
    return (
        f"its text operators need the locale {locale[1]}, which this machine lacks. On Debian or Ubuntu, run: "
        f"apt-get install locales && localedef -i {locale[1].partition('.')[0]} -f UTF-8 {locale[1]}"
    )


def _with_inferred_shape(port: Port, described: Any) -> Port:
    if not described.shape:
        return port
    return replace(port, shape=PartialShape.of(size if isinstance(size, int) else -1 for size in described.shape))


def as_text(tensor: Tensor) -> Array:
    """ONNX strings are UTF-8. Given bytes, ONNX Runtime would pass on the text `b'...'`."""
    elements = checked_elements(tensor)
    texts = np.empty(len(elements), object)
    for index, element in enumerate(elements):
        try:
            texts[index] = str(element, "utf-8")
        except UnicodeDecodeError:
            raise invalid_input(
                tensor.name, "Invalid input value", f"ONNX Runtime takes only UTF-8, and element {index} is not"
            ) from None
    return texts.reshape(tensor.shape)


def _as_feed(tensor: Tensor) -> Any:
    if tensor.datatype == "BYTES":
        return as_text(tensor)
    if tensor.datatype == "BF16":
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(tensor.array.view(np.uint16), TYPE_NUMBERS["bf16"])
    return tensor.array


def _as_tensor(name: str, datatype: str, array: Array) -> Tensor:
    return (
        Tensor.from_elements(name, array.flat, array.shape)
        if datatype == "BYTES"
        else Tensor.wrap(name, datatype, array)
    )


def _as_value(feed: Any) -> Any:
    return feed if isinstance(feed, ort.OrtValue) else ort.OrtValue.ortvalue_from_numpy(feed)


def _as_array(value: Any) -> Any:
    if value.element_type() != TYPE_NUMBERS["bf16"]:
        return value.numpy()
    content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return np.frombuffer(content, NUMPY_TYPES["BF16"]).reshape(value.shape())
