"""Translates between OpenVINO's descriptions of a model and ours."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import openvino as ov

from corkage.engines.openvino.core import as_json
from corkage.tensors.element_types import ELEMENT_TYPES, ElementType
from corkage.tensors.ports import Port
from corkage.tensors.shapes import ANY_SHAPE, Dimension, PartialShape


def read_inputs(model: Any, preferred_names: Sequence[str] = ()) -> list[Port]:
    return [
        _port(index, output, next((name for name in preferred_names if name in output.names), None), f"in_{index}")
        for index, output in enumerate(model.inputs)
    ]


def read_outputs(model: Any, preferred_names: Sequence[str] = ()) -> list[Port]:
    ports: list[Port] = []
    for index, output in enumerate(model.outputs):
        # Outputs that are one and the same tensor share all their names.
        unused = output.names - {port.name for port in ports}
        name = preferred_names[index] if preferred_names else min(unused, default=f"out_{index}")
        ports.append(_port(index, output, name, f"out_{index}"))
    return ports


def _port(index: int, output: Any, name: str | None, fallback: str) -> Port:
    name = name or min(output.names, default=fallback)
    shape = output.get_partial_shape()
    axes = output.get_node().get_layout().to_string().strip("[]").split(",")
    layout = "".join(axis if axis in ("N", "C", "H", "W", "D", "...") else "?" for axis in axes)
    return Port(
        index,
        name,
        ELEMENT_TYPES[output.get_element_type().to_string()],
        ANY_SHAPE if shape.rank.is_dynamic else PartialShape(tuple(map(_dimension, shape))),
        aliases=frozenset(output.names - {name}),
        layout=layout if layout.strip(".?") else "",
        consumers=tuple(sorted(target.get_node().get_type_name() for target in output.get_target_inputs())),
    )


def _dimension(dimension: Any) -> Dimension:
    return Dimension(dimension.min_length, None if dimension.max_length < 0 else dimension.max_length)


def with_rt_info(ports: list[Port], outputs: Any) -> list[Port]:
    """Adds each port's rt_info. Use it only for IR: other formats leave objects there that crash the Python binding."""
    return [
        replace(port, rt_info=tuple(sorted(_texts(output.rt_info))))
        for port, output in zip(ports, outputs, strict=True)
    ]


def _texts(rt_info: Any) -> Iterator[tuple[str, str]]:
    for key in rt_info:
        # OpenVINO's internal attributes may have no text form.
        with suppress(RuntimeError, TypeError):
            yield key, str(rt_info[key].astype(str))


def read_model_info(model: Any) -> dict[str, Any]:
    """The `model_info` section of rt_info, with every leaf a string."""

    def as_strings(value: Any) -> Any:
        return {key: as_strings(item) for key, item in value.items()} if isinstance(value, dict) else str(value)

    if not model.has_rt_info("model_info"):
        return {}
    return {"model_info": as_strings(as_json(model.get_rt_info("model_info").astype(dict)))}


def as_fed(element_type: ElementType) -> ElementType:
    """The type that an input is fed as. The CPU plugin takes no single bits, so a slot unpacks them into bytes."""
    return ELEMENT_TYPES["u8"] if element_type.name == "u1" else element_type


def openvino_type(element_type: ElementType) -> Any:
    return getattr(ov.Type, element_type.name)


def openvino_shape(shape: PartialShape) -> Any:
    bounds = [(low, -1 if high is None else high) for low, high in shape.dimensions or ()]
    return ov.PartialShape([ov.Dimension(low, high) for low, high in bounds])
