"""A servable as the metadata, config and runtime calls show it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from corkage.config.kind_settings import DynamicBatching
from corkage.config.model_settings import ModelSettings
from corkage.servables.graphs.port_types import UntypedGraph
from corkage.servables.graphs.servable import GraphServable
from corkage.servables.interface import Servable
from corkage.telemetry.counters import ServableKind
from corkage.tensors.element_types import ANY_TYPE
from corkage.tensors.ports import Port, Ports
from corkage_client import TensorMetadata
from corkage_client.wire.contents import HOLDS
from corkage_client.wire.datatypes import NUMPY_TYPES


class ServableInfo(NamedTuple):
    """What can be said about a servable without having it in this process."""

    kind: ServableKind
    platform: str
    inputs: Ports
    outputs: Ports
    rt_info: dict[str, Any]
    is_streaming: bool
    warnings: list[str]
    # This is what `Servable.describe` gave just after the load.
    description: dict[str, Any]
    # A graph's ports get their types from this and from the models that it uses.
    graph: UntypedGraph | None
    slots: int = 1
    batching: DynamicBatching | None = None
    labels: Sequence[str] = ()
    accepted: Ports = Servable.accepted


def describe_servable(servable: Servable) -> ServableInfo:
    """This blocks, since it asks the engine."""
    return ServableInfo(
        kind=servable.kind,
        platform=servable.platform,
        inputs=servable.inputs,
        outputs=servable.outputs,
        rt_info=servable.rt_info,
        is_streaming=servable.is_streaming,
        warnings=servable.warnings,
        description=servable.describe(),
        graph=servable.untyped if isinstance(servable, GraphServable) else None,
        slots=servable.slots,
        batching=servable.batching,
        labels=servable.labels,
        accepted=servable.accepted,
    )


def metadata(servable: Servable | ServableInfo) -> dict[str, Any]:
    described: dict[str, Any] = {"platform": servable.platform}
    holds = {}
    for side, ports in (("inputs", servable.inputs), ("outputs", servable.outputs)):
        described[side] = [port_metadata(port) for port in _by_name(ports)]
        if ports.holds:
            holds[side] = ports.holds
    rt_info = servable.rt_info | ({HOLDS: holds} if holds else {})
    return described | ({"rt_info": rt_info} if rt_info else {})


def runtime(info: ServableInfo) -> dict[str, Any]:
    return info.description | {
        "slots": info.slots,
        "dynamic_batching": info.batching and info.batching.model_dump(exclude_none=True),
        "inputs": list(map(_full_port, info.inputs)),
        "outputs": list(map(_full_port, info.outputs)),
        "labels": list(info.labels),
    }


def triton_config(info: ServableInfo, settings: ModelSettings) -> dict[str, Any]:
    description, batching = info.description, info.batching
    on_gpu = any(device.startswith(("GPU", "CUDA")) for device in description["execution_devices"])

    def port_config(port: Port) -> dict[str, Any]:
        datatype = (
            "STRING" if port.datatype == "BYTES" else port.datatype if port.datatype in NUMPY_TYPES else "INVALID"
        )
        return {"name": port.name, "data_type": f"TYPE_{datatype}", "dims": port.shape.sizes[bool(batching) :]}

    def image_format(port: Port) -> str:
        # Triton's image formats describe one image, without the batch axis.
        return f"FORMAT_{port.layout}" if batching and port.layout in ("NHWC", "NCHW") else "FORMAT_NONE"

    config = {
        "name": settings.name,
        "platform": info.platform,
        "backend": description["backend"],
        "version_policy": settings.model_version_policy.model_dump(mode="json", exclude_none=True),
        "max_batch_size": batching.max_batch_size if batching else 0,
        "input": [port_config(port) | {"format": image_format(port)} for port in _by_name(info.inputs)],
        "output": [port_config(port) for port in _by_name(info.outputs)],
        "instance_group": [{"name": settings.name, "count": info.slots, "kind": "KIND_GPU" if on_gpu else "KIND_CPU"}],
    }
    if info.is_streaming:
        config["model_transaction_policy"] = {"decoupled": True}
    if batching:
        config["dynamic_batching"] = {
            "max_queue_delay_microseconds": batching.max_queue_delay_microseconds,
            "default_queue_policy": {"max_queue_size": settings.max_queue_size},
        }
    return config


def _by_name(ports: Ports) -> list[Port]:
    return sorted(ports, key=lambda port: port.name)


def port_metadata(port: Port) -> dict[str, Any]:
    # What is not known at all is shown as in OVMS.
    sizes = [] if port.element_type is ANY_TYPE and port.shape.rank != 1 else port.shape.sizes
    return {"name": port.name, "datatype": port.datatype, "shape": sizes}


def tensor_metadata(port: Port) -> TensorMetadata:
    """The port as the SDK's code for tables takes it."""
    return TensorMetadata(port.name, port.datatype, tuple(port_metadata(port)["shape"]), port.holds)


def _full_port(port: Port) -> dict[str, Any]:
    return port_metadata(port) | {
        "index": port.index,
        "names": sorted(port.names),
        "element_type": port.element_type.name,
        "partial_shape": str(port.shape),
        "layout": port.layout,
        "rt_info": dict(port.rt_info),
        "consumers": list(port.consumers),
    }
