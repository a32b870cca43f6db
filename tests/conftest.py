# ruff: noqa: E402
import gc
import os
import sys

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
# The idle threads of NumPy and scikit-learn would spin, on cores that other tests need.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
# Until the tests are collected, half of the time would go to searching new modules for garbage, and to compiling again
# those whose assertions pytest rewrites.
gc.disable()
sys.dont_write_bytecode = False

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("harness")

from harness import searches
from harness.configurable_server import ConfigurableServer

pytest_plugins = ["harness.distribution", "harness.forking.plugin"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_configure(config):
    searches.is_thorough = config.getoption("--slow")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    try:
        return (yield)
    finally:
        sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)
        gc.freeze()
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs everything that a test can need, so there a skip is a failure."""
    report = yield
    if report.skipped and os.environ.get("CORKAGE_TEST_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"This test may not be skipped here. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="module")
def polled(tmp_path_factory):
    site = ConfigurableServer(tmp_path_factory.mktemp("polled"), "--file_system_poll_wait_seconds", 0.05)
    with site.server:
        yield site


@pytest.fixture(scope="module")
def unpolled(tmp_path_factory):
    site = ConfigurableServer(
        tmp_path_factory.mktemp("unpolled"), "--file_system_poll_wait_seconds", 0, "--metrics_enable"
    )
    with site.server:
        yield site


def pytest_addoption(parser):
    parser.addoption("--install", action="store_true", help="also run the tests that install from a package index")
    parser.addoption("--slow", action="store_true", help="also run the long tests, and all of each random search")
    parser.addoption("--graphs", type=int, default=60, help="how many random graphs to compare with ONNX Runtime")
    parser.addoption("--keras", type=int, default=6, help="how many random Keras models to compare with TensorFlow")
    parser.addoption("--keras_steps", action="store_true", help="also compare each of their steps by itself")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes long; pass --slow")
