import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from corkage import InvalidRequest, Tensor
from harness import models


def ones(*shape):
    return np.ones(shape, "f")


def test_a_failure_is_never_blamed_on_the_request_that_ran_next(tmp_path):
    """In process and with threads switching often, since only then does the innocent one's thread wake first."""
    port, nodes = ("FP32", [None, None]), [("Relu", "a", "r"), ("MatMul", "r b", "y")]
    path = models.save_onnx(tmp_path / "m.onnx", nodes, {"a": port, "b": port}, {"y": port})
    model = models.compiled(path, backend="openvino", plugin_config={"NUM_STREAMS": 2}, nireq=3)

    # As in a server, every slot exists before the first request.
    slots = [model.new_slot() for _ in range(4)]

    def call_in_turn(offset):
        slot = slots[offset]
        for index in range(offset, offset + 50):
            if index % 5:
                assert slot([Tensor("a", ones(1, 2)), Tensor("b", ones(2, 1))])[0].array.tolist() == [[2]]
            else:
                with pytest.raises(InvalidRequest):
                    slot([Tensor("a", ones(5, 3)), Tensor("b", ones(2, 2))])

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(call_in_turn, range(4)))
    finally:
        sys.setswitchinterval(usual)
