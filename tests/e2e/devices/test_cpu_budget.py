import os
import sys

import pytest

from harness import models
from harness.server import CORKAGE, Server, write_config

# A quota is read from files that only root can write, so the server is told of one in the place that reads them.
WITH_QUOTA = """
import corkage.devices.cpu_budget as budget
budget._quotas = lambda root: [0.5]
from corkage.cli.main import main
main()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
@pytest.mark.parametrize("limit", ["affinity", "quota"])
def test_both_engines_keep_to_one_usable_core_with_many_models(tmp_path, limit):
    path = models.dense(tmp_path / "m.onnx", width=600)
    config = {
        f"{backend}-{hint}-{copy}": {"base_path": path, "backend": backend, "plugin_config": {"PERFORMANCE_HINT": hint}}
        for backend in ("openvino", "onnxruntime")
        for hint in ("LATENCY", "THROUGHPUT")
        for copy in range(5)
    }
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *CORKAGE]
    command = one_core if limit == "affinity" else [sys.executable, "-c", WITH_QUOTA]
    with Server("--config_path", write_config(tmp_path / "config.json", config), command=command) as server:
        assert server.get("/v2/devices")["usable_cores"] == 1
        for runtime in map(server.runtime, config):
            properties = runtime["properties"]
            assert (properties["INFERENCE_NUM_THREADS"], properties["NUM_STREAMS"], runtime["slots"]) == (1, 1, 1)
            assert not properties.get("ENABLE_CPU_PINNING")
