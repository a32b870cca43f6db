"""One OpenVINO infer request, fed without copies."""

from collections.abc import Sequence
from itertools import count
from types import SimpleNamespace
from typing import Any

import numpy as np
import openvino as ov

from corkage.engines.failures import CUT_TO_32_BITS, inference_error, require_32_bits
from corkage.engines.openvino.ports import as_fed, openvino_type
from corkage.engines.openvino.string_ports import OUTPUT_PARTS, join_string_parts, string_parts
from corkage.tensors.decoding import invalid_input
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor
from corkage_client.wire.datatypes import NUMPY_TYPES, Array


class OpenVinoSlot:
    def __init__(
        self, compiled: Any, inputs: Ports, outputs: Ports, *, operators: set[str], on_own_thread: bool
    ) -> None:
        self._request = compiled.create_infer_request()
        self._input_types = [openvino_type(as_fed(port.element_type)) for port in inputs]
        self._outputs = [(port.name, port.datatype, NUMPY_TYPES.get(port.datatype)) for port in outputs]
        self._has_state = "ReadValue" in operators
        self._unpacks_strings = "StringTensorUnpack" in operators
        self._on_own_thread = on_own_thread
        self.operation_times: list[Any] | None = None

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        request = self._request
        feeds = []
        for tensor, element_type in zip(inputs, self._input_types, strict=True):
            if tensor.datatype == "BYTES":
                if self._unpacks_strings and not tensor.nbytes:
                    # The CPU plugin would skip that operation, and go on with the previous request's text.
                    raise invalid_input(
                        tensor.name, "Invalid input shape", "Expected: at least one string; Actual: none"
                    )
                feeds += [ov.Tensor(_writable(part), shared_memory=True) for part in string_parts(tensor)]
                continue
            if tensor.datatype in CUT_TO_32_BITS:
                require_32_bits(tensor)
            array = np.unpackbits(tensor.array) if tensor.datatype == "UINT1" else tensor.array
            feeds.append(ov.Tensor(_writable(array), tensor.shape, element_type))
        try:
            for index, feed in enumerate(feeds):
                request.set_input_tensor(index, feed)
            if self._has_state:
                request.reset_state()
            if self._on_own_thread:
                request.infer(share_outputs=True)
            else:
                request.start_async()
                request.wait()
        except RuntimeError as error:
            raise inference_error(error) from None
        if self.operation_times is not None:
            self.operation_times = request.profiling_info
        return self._copy_outputs()

    def _copy_outputs(self) -> list[Tensor]:
        """The request writes its next answer into the same memory."""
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
        return outputs


def _writable(array: Array) -> Array:
    """The same memory, as a writable array of a built-in type. OpenVINO shares no other, though it never writes."""
    if array.flags.writeable and array.dtype.kind != "V":
        return array
    interface = {"version": 3, "shape": (array.nbytes,), "typestr": "|u1", "data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
