import asyncio
import sys
from unittest.mock import AsyncMock

import cv2
import numpy as np
import pytest

from corkage import InvalidRequest, LocalHandler
from corkage.errors import InferenceFailed
from harness.handlers import handler
from harness.server import ROOT

DECLARED = 'declared_inputs = {"x": ("FP32", [-1, 2])}\ndeclared_outputs = {"y": ("FP32", [-1, 2])}'


def test_inputs_and_outputs_are_converted_and_checked_as_by_the_server(tmp_path):
    execute = "x = np.asarray(inputs[0])\nreturn {'y': x[:, : parameters.get('width', 2)] / np.float32(2)}"
    with LocalHandler(handler(tmp_path / "h.py", execute, DECLARED, "inputs, parameters")) as local:
        y = local.infer([[1, 2]])["y"]
        assert (y.dtype, y.tolist()) == (np.float32, [[0.5, 1]])
        with pytest.raises(InvalidRequest, match="Expected: FP32; Actual: FP64"):
            local.infer({"x": np.ones((1, 2))})
        with pytest.raises(InferenceFailed, match=r"but declares FP32 \(-1,2\)"):
            local.infer([[1, 2]], parameters={"width": 1})


def test_the_handlers_own_exception_arrives_and_images_are_decoded(tmp_path):
    members = 'declared_inputs = {"x": ("UINT8", [1, 1, 1, 3])}\ndef finalize(self): raise KeyError("finalized")'
    local = LocalHandler(handler(tmp_path / "h.py", "return inputs", members))
    assert local.infer(cv2.imencode(".png", np.uint8([[[1, 2, 3]]]))[1].tobytes())["x"].tolist() == [[[[1, 2, 3]]]]
    with pytest.raises(KeyError, match="finalized"):
        local.close()


def test_an_async_handler_with_a_mock_for_its_models(tmp_path):
    execute = "for word in inputs[0].texts():\n    yield await models.infer('m', word)"
    path = handler(tmp_path / "h.py", execute, signature="inputs, models", keyword="async def")
    models = AsyncMock(**{"infer.side_effect": lambda name, word: {"y": word.upper()}})
    with LocalHandler(path, models=models) as local:
        assert [outputs["y"].item() for outputs in local.stream({"x": ["a", "b"]})] == [b"A", b"B"]
        with pytest.raises(InvalidRequest, match="call stream"):
            local.infer({"x": ["a"]})
    with LocalHandler(path) as local, pytest.raises(TypeError, match="models="):
        local.infer({"x": ["a"]})


def test_a_generator_and_many_handlers_in_one_process():
    paths = []
    for _ in range(2):
        with LocalHandler(ROOT / "examples/streaming/model.py") as local:
            assert [outputs["prime"].item() for outputs in local.stream(4)] == [2, 3, 5, 7]
        paths.append((list(sys.path), list(sys.path_hooks)))
    assert paths[0] == paths[1]


def test_handlers_in_two_folders_each_import_their_own_neighbour(tmp_path):
    for name in ("one", "other"):
        path = handler(tmp_path / name / "model.py", "return {'y': self.neighbour.NAME}", "import neighbour")
        path.with_name("neighbour.py").write_text(f"NAME = {name!r}")
        with LocalHandler(path) as local:
            assert local.infer({})["y"].item() == name.encode()
    with LocalHandler(tmp_path / "one/model.py"), pytest.raises(RuntimeError, match="has a module 'neighbour' too"):
        LocalHandler(tmp_path / "other/model.py")


def test_within_a_running_loop_as_in_a_notebook(tmp_path):
    async def cell():
        with LocalHandler(
            handler(tmp_path / "h.py", "return inputs", "async def initialize(*_): pass", keyword="async def")
        ) as local:
            return local.infer({"x": [1]})["x"].tolist()

    assert asyncio.run(cell()) == [1]
