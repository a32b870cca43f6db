"""One OpenVINO infer request, fed without copies."""

from collections.abc import Sequence
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import openvino as ov

from corkage.engines.failures import inference_error
from corkage.engines.openvino.compilation import Compilation
from corkage.engines.openvino.hazards.survey import Hazards
from corkage.engines.openvino.ports import as_fed, openvino_type
from corkage.engines.openvino.string_ports import OUTPUT_PARTS, join_string_parts, string_parts
from corkage.engines.value_guards import not_empty
from corkage.errors import InvalidRequest
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES, Array


class SlotPlan(NamedTuple):
    """What all slots of a model share."""

    compilation: Compilation
    inputs: Ports
    outputs: Ports
    hazards: Hazards
    operators: set[str]


class OpenVinoSlot:
    """Runs one inference at a time on its own infer request, and refuses inputs that trip a guard or an alarm."""

    def __init__(self, plan: SlotPlan) -> None:
        self._hazards, self._compiled = plan.hazards, plan.compilation.compiled
        self._request = self._compiled.create_infer_request()
        self._input_types = [openvino_type(as_fed(port.element_type)) for port in plan.inputs]
        self._outputs = [(port.name, port.datatype, NUMPY_TYPES.get(port.datatype)) for port in plan.outputs]
        self._has_state = "ReadValue" in plan.operators
        self._run = plan.compilation.run
        plan.compilation.slots += 1
        self.operation_times: list[Any] | None = None

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        for guard in self._hazards.guards:
            guard(inputs)
        feeds = []
        for tensor, element_type in zip(inputs, self._input_types, strict=True):
            if tensor.datatype == "BYTES":
                feeds += [ov.Tensor(_writable(part), shared_memory=True) for part in string_parts(tensor)]
            else:
                array = np.unpackbits(tensor.array) if tensor.datatype == "UINT1" else tensor.array
                feeds.append(ov.Tensor(_writable(array), tensor.shape, element_type))
        try:
            self._run(partial(self._prepare, feeds))
        except RuntimeError as error:
            raise inference_error(error) from None
        if self.operation_times is not None:
            self.operation_times = self._request.profiling_info
        outputs = self._copy_outputs()
        for index, dependents in self._hazards.stale_after_empty.items():
            # The CPU plugin skips an operation whose input is empty, and leaves an earlier request's data in its place.
            if not inputs[index].nbytes and any(outputs[each].nbytes for each in dependents):
                not_empty(index)(inputs)
        return outputs

    def _prepare(self, feeds: list[Any], compiled: Any) -> Any:
        if compiled is not self._compiled:
            self._compiled, self._request = compiled, compiled.create_infer_request()
        for index, feed in enumerate(feeds):
            self._request.set_input_tensor(index, feed)
        if self._has_state:
            self._request.reset_state()
        return self._request

    def _copy_outputs(self) -> list[Tensor]:
        """Copies the outputs, because the infer request writes its next answer into the same memory."""
        results = map(self._request.get_output_tensor, count())
        outputs = []
        for name, datatype, dtype in self._outputs:
            if datatype == "BYTES":
                outputs.append(join_string_parts(name, *(next(results).data for _ in range(OUTPUT_PARTS))))
            elif dtype is None:
                packed = next(results)
                outputs.append(Tensor.wrap(name, datatype, packed.data.flatten().view(np.uint8), tuple(packed.shape)))
            else:
                # The view corrects BF16, which OpenVINO labels float16.
                outputs.append(Tensor.wrap(name, datatype, next(results).data.copy().view(dtype)))
        if self._hazards.alarms and (raised := next(results).data).any():
            cause = self._hazards.alarms[raised.argmax()]
            raise InvalidRequest(f"OpenVINO cannot answer these inputs rightly - {cause}")
        return outputs


def _writable(array: Array) -> Array:
    """The same memory as a writable array of a built-in type. OpenVINO needs that to share it, but never writes."""
    if array.flags.writeable and array.dtype.kind != "V":
        return array
    interface = {"version": 3, "shape": (array.nbytes,), "typestr": "|u1", "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
