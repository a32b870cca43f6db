"""The program of a generative model's process. It loads the model, and then answers on the socket that it is given."""

import socket
from pkgutil import resolve_name

import openvino_genai as genai

from corkage.config.tasks import Task
from corkage.devices.targets import CPU, family
from corkage.engines.openvino.precision import keep_fp32, precision_in_effect, weights_type
from corkage.engines.openvino.reading import read_model
from corkage.engines.openvino.routing import RoutedProperties, compile_properties, route_properties
from corkage.runtime.children.hosts import run_host
from corkage.runtime.process import allow_many_open_files, exit_at_once, return_freed_memory
from corkage.tasks.genai.callers import GenerativeEngine, library_message
from corkage.tasks.genai.messages import Launch, Launched

_CACHE_PRECISION = "KV_CACHE_PRECISION"


class GenerativeHost:
    _engine: GenerativeEngine

    async def serve(self, descriptor: int) -> str:
        """Returns only if the process wants to be replaced, and says why."""
        listener = socket.socket(fileno=descriptor)
        listener.setblocking(True)
        return self._engine.serve(listener) or exit_at_once(1)

    async def load(self, launch: Launch) -> Launched:
        routed = _route(launch)
        properties = compile_properties(routed, launch.target)
        launch = launch._replace(precision=precision_in_effect(routed))
        engine_class = resolve_name(f"corkage.tasks.{launch.task.kind.engine}")
        # Mapped weights would change under the running model when someone overwrites their file.
        self._engine = engine_class(launch, properties | {"ENABLE_MMAP": False})
        return_freed_memory()
        description = {
            "backend": "openvino-genai",
            "backend_version": genai.__version__,
            "backend_reason": f"its task is {launch.task}",
            "execution_devices": list(launch.target.devices),
            "precision": launch.precision,
            "properties": properties,
        }
        return Launched(description, [*launch.settings.plugin_config.warnings, *routed.warnings], self._engine.traits)


def _route(launch: Launch) -> RoutedProperties:
    settings, options = launch.settings, launch.options
    routed = route_properties(settings.plugin_config, launch.target, options.cores)
    if options.cache_dir and settings.allow_cache is not False:
        routed.outer.setdefault("CACHE_DIR", str(options.cache_dir))
    if launch.task is Task.TEXT_GENERATION and launch.target == CPU:
        # It would load no sooner, and with shifted logits each load would leave another copy there.
        routed.outer.pop("CACHE_DIR", None)
    # The mapping ends with this line, and saves reading all the weights only to learn their type.
    stored_as = launch.weights and weights_type(read_model(launch.weights, [], mapped=True, is_private=True))
    is_exact = stored_as in ("FP32", "FP16") and not options.fast_precision
    # A CPU that computes in BF16 refuses a cache of any other floating-point type.
    if is_exact or settings.kv_cache_precision in ("f32", "f16"):
        keep_fp32(routed, settings.plugin_config, ["CPU"])
    for device, properties in routed.per_device.items() if launch.task is Task.TEXT_GENERATION else ():
        if settings.kv_cache_precision:
            properties[_CACHE_PRECISION] = settings.kv_cache_precision
        elif is_exact and family(device) == "CPU" and precision_in_effect(routed) == "FP32":
            # The CPU plugin would round keys and values to 8 bits.
            properties.setdefault(_CACHE_PRECISION, "f32")
    return routed


if __name__ == "__main__":
    allow_many_open_files()
    run_host(GenerativeHost(), library_message)
