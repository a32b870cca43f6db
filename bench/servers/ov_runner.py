"""The OpenVINO call that the Python peers share."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import openvino as ov


class Runner:
    def __init__(self, path):
        config = {
            "PERFORMANCE_HINT": os.environ.get("OV_HINT", "LATENCY"),
            "INFERENCE_PRECISION_HINT": "f32",
        }
        if threads := os.environ.get("OV_THREADS"):
            config["INFERENCE_NUM_THREADS"] = threads
            config["ENABLE_CPU_PINNING"] = "NO"  # Or several processes may pin to one core.
        self.model = ov.Core().compile_model(path, "CPU", config)
        self.outputs = [port.any_name for port in self.model.outputs]
        self.pool = ThreadPoolExecutor(self.model.get_property("OPTIMAL_NUMBER_OF_INFER_REQUESTS"))
        self.local = threading.local()
        # For a small model the hop to a thread costs more than the inference.
        self.inline = os.path.getsize(path) < float(os.environ.get("INLINE_MB", 1)) * 1e6

    def infer(self, inputs):
        if not hasattr(self.local, "request"):
            self.local.request = self.model.create_infer_request()
        results = self.local.request.infer(inputs, share_inputs=True)
        return dict(zip(self.outputs, results.to_tuple(), strict=True))

    async def infer_async(self, inputs):
        if self.inline:
            return self.infer(inputs)
        return await asyncio.get_running_loop().run_in_executor(self.pool, self.infer, inputs)
