"""The checks that are meant for CUDA, run on the CPU provider."""

import numpy as np
import onnxruntime
import pytest

from corkage.engines.onnx.mends import failed_check, mended
from corkage.engines.onnx.model_info import read_onnx_info
from harness import models

CONSTANTS = {"t": np.float32([[1, 2, 3], [4, 5, 6]]), "row": np.float32([[7, 8]]), "one": np.float32([9])}


@pytest.mark.parametrize(
    ("node", "good", "bad"),
    [
        (("Gather", "t x", "y", {"axis": 1}), [[2, -3]], [[[3, 0]], [[0, -4]]]),
        (("GatherElements", "t x", "y"), [[1, -2]], [[[2, 0]], [[0, -3]]]),
        (("ScatterElements", "t x row", "y", {"axis": -1}), [[2, -3]], [[[3, 0]]]),
        (("GatherND", "t x", "y"), [[-2, 2]], [[[2, 0]], [[0, 3]]]),
        (("ScatterND", "t x one", "y"), [[1, 2]], [[[2, 1]]]),
    ],
)
def test_an_index_is_checked_before_the_operation_gets_it(tmp_path, node, good, bad):
    path = models.save_onnx(tmp_path / "m.onnx", [node], {"x": ("INT64", [1, 2])}, {"y": ("FP32", None)}, CONSTANTS)
    plain, checked = (
        onnxruntime.InferenceSession(source, providers=["CPUExecutionProvider"])
        for source in (path, mended(path, read_onnx_info(path), on_cuda=True))
    )
    np.testing.assert_array_equal(*(each.run(None, {"x": np.int64(good)})[0] for each in (plain, checked)))
    for indices in bad:
        with pytest.raises(Exception, match="check") as raised:
            checked.run(None, {"x": np.int64(indices)})
        assert str(failed_check(raised.value)).endswith(f"{node[0]} gets an index that is out of bounds")
