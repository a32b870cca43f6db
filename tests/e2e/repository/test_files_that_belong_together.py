"""Half of a replacement never serves, and a handler follows all the data that it has read."""

import shutil

import numpy as np
import pytest
from openvino import opset15 as ops

from harness import models
from harness.handlers import handler
from harness.server import wait_until
from harness.traffic import amount

SUMS_ITS_FILES = """def initialize(self, kwargs):
    self.amount = sum(int(path.read_text()) for path in Path(kwargs["base_path"], "data").glob("*.txt"))"""


def network(path, operation, value):
    return models.ir(path, lambda x: operation(x, np.full((1, 4), value, "f")), [-1, 4])


@pytest.mark.parametrize("sleep", [{}, {"idle_unload_seconds": 0.05}], ids=["loaded", "asleep"])
@pytest.mark.parametrize("order", [(".xml", ".bin"), (".bin", ".xml")], ids=["graph", "weights"])
def test_a_graph_never_serves_with_the_weights_of_another(polled, tmp_path, order, sleep):
    server, (first, second) = polled.server, order
    path, new = network(tmp_path / "m.xml", ops.add, 1), network(tmp_path / "new/m.xml", ops.subtract, 5)
    polled.serve(pair={"base_path": path} | sleep)
    shutil.copy(new.with_suffix(first), tmp_path)
    wait_until(lambda: f"'m{first}' has changed and 'm{second}' has not" in server.failure("pair"))
    assert amount(server, "pair") == 1
    shutil.copy(new.with_suffix(second), tmp_path)
    wait_until(lambda: amount(server, "pair") != 1)
    assert (amount(server, "pair"), server.failure("pair")) == (-5, "")


def test_weights_that_are_replaced_alone_serve_after_a_reload(polled, tmp_path):
    server, path = polled.server, models.adder_with_weights_in(tmp_path / "m.onnx", "parts/w", 1)
    polled.serve(alone={"base_path": path})
    (tmp_path / "parts/w").write_bytes(np.full(4, 2, "f").tobytes())
    wait_until(lambda: "replace or touch 'm.onnx' too, or ask for a reload" in server.failure("alone"))
    assert (amount(server, "alone"), server.reload().status_code, amount(server, "alone")) == (1, 201, 2)


def test_a_handler_follows_a_folder_that_it_listed_however_many_files_that_has(polled, tmp_path):
    server, data = polled.server, tmp_path / "data"
    data.mkdir()
    for index in range(1200):
        (data / f"{index:04}.txt").write_text("0")
    handler(tmp_path / "model.py", 'return {"y": np.float32([[self.amount]])}', SUMS_ITS_FILES)
    polled.serve(summer={"base_path": tmp_path / "model.py"})
    for total, name in enumerate(["1199.txt", "new.txt"], 1):
        (data / name).write_text("1")
        wait_until(lambda total=total: amount(server, "summer") == total, name)


def test_a_handler_that_adds_to_a_folder_that_it_listed_is_not_started_again(unpolled, tmp_path):
    (tmp_path / "data").mkdir()
    writes = 'Path(__file__).with_name("data").joinpath("own.txt").write_text("1")'
    handler(tmp_path / "model.py", f'{writes}\nreturn {{"y": np.float32([[self.amount]])}}', SUMS_ITS_FILES)
    unpolled.serve(writer={"base_path": tmp_path / "model.py"})
    (tmp_path / "beside_the_code.txt").touch()
    assert (amount(unpolled.server, "writer"), unpolled.server.reload().status_code) == (0, 200)
