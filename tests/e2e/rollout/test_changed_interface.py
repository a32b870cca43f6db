"""A version with other ports than the one before it is announced in the log, the status and `corkage check`."""

import pytest

from harness import models
from harness.server import run_corkage, write_config

CHANGES = {
    "names": (models.sum_and_difference, "the input 'x' is gone; the input 'a' is new"),
    "type": (lambda path: models.adder(path, datatype="INT32"), "the input 'x' is INT32, and was FP32"),
    "rank": (lambda path: models.adder(path, shape=(None, 1, 4)), "the input 'x' is (-1,1,4), and was (-1,4)"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_new_default_version_with_other_ports(unpolled, tmp_path, name):
    (write, finding), server = CHANGES[name], unpolled.server
    models.adder(tmp_path / "1/model.onnx")
    unpolled.serve(**{name: {"base_path": tmp_path}})
    write(tmp_path / "2/model.onnx")
    assert server.reload().is_success
    warning = f"its interface differs from that of version 1: {finding}"
    assert server.failure(name).startswith(f"Warning: {warning}")
    assert warning in server.runtime(name)["warnings"][0]
    assert server.log.count(f"{name!r} version 2: {warning}") == 1


def test_a_canary_is_announced_before_it_has_traffic_and_other_sizes_are_no_change(unpolled, tmp_path):
    models.adder(tmp_path / "1/model.onnx")
    models.adder(tmp_path / "2/model.onnx", shape=(None, None))
    models.sum_and_difference(tmp_path / "3/model.onnx")
    unpolled.serve(m={"base_path": tmp_path, "routing": {"weights": {"1": 9, "2": 1, "3": 0}}})
    warnings = [unpolled.server.get(f"/v2/models/m/versions/{version}/runtime")["warnings"] for version in (1, 2, 3)]
    assert list(map(len, warnings)) == [0, 0, 1]


@pytest.mark.parametrize("load", ["at_start", "on_demand"])
def test_check_compares_with_the_version_before(tmp_path, load):
    for version in ("changed/1", "same/1", "same/2"):
        models.adder(tmp_path / version / "model.onnx")
    models.sum_and_difference(tmp_path / "changed/3/model.onnx")
    config = write_config(tmp_path / "config.json", {n: {"base_path": n, "load": load} for n in ("changed", "same")})
    printed = run_corkage("check", config, check=True).stdout
    (warning,) = [line for line in printed.splitlines() if line.startswith("warning")]
    assert "(changed): version 3: its interface differs from that of version 1: the input 'x' is gone" in warning
    assert "Will serve: 2" in printed
