"""Checks a request's tensors against a servable's ports, and decodes the images and strings among them."""

import asyncio
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from corkage.config.kind_settings import TensorSettings
from corkage.config.unsupported import NO_SEQUENCES
from corkage.errors import InvalidRequest, LoadError, QueueFull, short_repr, suggestion
from corkage.runtime.byte_budget import UNCOUNTED, ByteReservation
from corkage.scheduling.members import can_be_shared
from corkage.tensors.decoding import DecodeBudget, invalid_input
from corkage.tensors.element_types import ANY_TYPE, BY_DATATYPE
from corkage.tensors.images import ImageOptions, decode_images, image_axes
from corkage.tensors.ports import Port, Ports
from corkage.tensors.shapes import PartialShape, format_shape
from corkage.tensors.strings import checked_spans, pad_strings
from corkage.tensors.tensor import Tensor, bytes_of, name_of
from corkage_client.wire.datatypes import Array

# An image that came as pixels lies at the corner, unscaled.
_UNMOVED = np.array([0, 0, 1, 1], np.float32)
# Checking this many bytes of strings takes less time than the hop to a thread.
_FEW_STRING_BYTES = 2**10


class InputPreparer:
    """Turns what a client sent into what a servable's ports take."""

    def __init__(self, ports: Ports, settings: TensorSettings, max_request_bytes: int) -> None:
        """Raises LoadError for a `resize` that no input can follow."""
        self._ports, self._settings, self._max_request_bytes = ports, settings, max_request_bytes
        self._decoding = 0
        self._planar_format = _planar_format(settings)
        self._image_options = ImageOptions(settings.exif_rotation, settings.resize, settings.fast_decode)
        resized = [port for port in ports if _has_bounded_images(port) and not self._planar_format]
        if settings.resize.mode != "stretch" and not resized:
            shapes = ", ".join(f"{port.name!r} is {port.shape}" for port in ports) or "none is declared"
            raise LoadError(f"resize needs an input for encoded images with a fixed height and width, but {shapes}")
        # These are the letterboxed inputs, each with the name of the output that says how.
        self._letterboxed = {
            port: "letterbox" if len(resized) == 1 else f"letterbox/{port.name}"
            for port in (resized if settings.resize.mode == "letterbox" else ())
        }

    def with_letterboxes(self, outputs: Ports) -> Ports:
        """The outputs, followed by those that `accept` gives."""
        if taken := next(filter(outputs.find, self._letterboxed.values()), None):
            raise LoadError(f"resize: letterbox adds an output {taken!r}, and there is one of that name already")
        names, shape = enumerate(self._letterboxed.values(), len(outputs)), PartialShape.of([-1, len(_UNMOVED)])
        return Ports([*outputs, *(Port(index, name, BY_DATATYPE["FP32"], shape) for index, name in names)])

    async def accept(
        self, tensors: Sequence[Tensor], memory: ByteReservation = UNCOUNTED
    ) -> tuple[list[Tensor], list[Tensor]]:
        """A valid tensor for each port in port order, and the outputs that say where letterboxed images lie."""
        inputs = in_port_order(tensors, self._ports)
        mappings: dict[int, Array] = {}
        if strings := [tensor for tensor in inputs if tensor.datatype == "BYTES"]:
            if sum(map(bytes_of, strings)) > _FEW_STRING_BYTES or any(map(self._needs_decoding, strings)):
                inputs = await self._decode_off_loop(inputs, memory, mappings)
            else:
                for tensor in strings:
                    checked_spans(tensor)
        for port in self._ports:
            check_fit(inputs[port.index], port)
        if self._planar_format:
            check_frame(inputs, self._settings)
        letterboxes = []
        for port, name in self._letterboxed.items():
            if port.index not in mappings:
                # An empty tensor may claim any number of rows.
                rows = inputs[port.index].shape[port.batch_axis or 0] if inputs[port.index].nbytes else 0
                memory.take(rows * _UNMOVED.nbytes)
                mappings[port.index] = np.tile(_UNMOVED, (rows, 1))
            letterboxes.append(Tensor.wrap(name, "FP32", mappings[port.index]))
        return inputs, letterboxes

    def takes_groups_of(self, tensors: Sequence[Tensor]) -> bool:
        """Whether `accept` would decode none of them, and add neither a default nor a letterbox."""
        is_whole = len(tensors) == len(self._ports.names) and not self._letterboxed
        return is_whole and can_be_shared(tensors) and not any(map(self._needs_decoding, tensors))

    def _needs_decoding(self, tensor: Tensor) -> bool:
        return tensor.datatype == "BYTES" and not ((port := self._ports.find(tensor.name)) and port.datatype == "BYTES")

    def accept_now(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The same inputs, for a caller that has no event loop to keep free."""
        budget, pairs = (
            DecodeBudget(self._max_request_bytes),
            zip(in_port_order(tensors, self._ports), self._ports, strict=True),
        )
        inputs = [self._decode(*pair, budget, {}) for pair in pairs]
        for port in self._ports:
            check_fit(inputs[port.index], port)
        return inputs

    async def _decode_off_loop(
        self, inputs: list[Tensor], memory: ByteReservation, mappings: dict[int, Array]
    ) -> list[Tensor]:
        if self._decoding >= self._settings.max_queue_size:
            raise QueueFull(f"Exceeds maximum queue size - {self._decoding} requests are waiting to be decoded")
        self._decoding += 1
        try:
            with memory.part() as scratch:
                budget = DecodeBudget(self._max_request_bytes, scratch.take)
                pairs = zip(inputs, self._ports, strict=True)
                decoded = await asyncio.to_thread(lambda: [self._decode(*pair, budget, mappings) for pair in pairs])
            memory.add(sum([new.nbytes for new, old in zip(decoded, inputs, strict=True) if new is not old]))
            return decoded
        finally:
            self._decoding -= 1

    def _decode(self, tensor: Tensor, port: Port, budget: DecodeBudget, mappings: dict[int, Array]) -> Tensor:
        if tensor.datatype != "BYTES":
            return tensor
        if port.datatype == "BYTES":
            checked_spans(tensor)
            return tensor
        takes_strings, takes_images = (
            port.datatype == "UINT8" and port.shape.rank == 2,
            port.shape.rank == 4 and not self._planar_format,
        )
        if not takes_strings and not takes_images:
            return tensor
        if len(tensor.shape) != 1:
            detail = f"Expected: (N) for N {'strings' if takes_strings else 'images'}"
            raise invalid_input(
                port.name, "Invalid number of shape dimensions", f"{detail}; Actual: {format_shape(tensor.shape)}"
            )
        if takes_strings:
            return pad_strings(tensor, budget)
        pixels, mappings[port.index] = decode_images(tensor, port, budget, self._image_options)
        return pixels


def _has_bounded_images(port: Port) -> bool:
    axes = image_axes(port)
    return bool(axes and axes["H"].high and axes["W"].high)


def _planar_format(settings: TensorSettings) -> str | None:
    colors = settings.color_format.client if settings.color_format else ""
    return colors if colors.startswith(("NV12", "I420")) else None


def check_frame(planes: list[Tensor], settings: TensorSettings) -> None:
    """Each colour sample covers two by two pixels. The engine reads past a frame of any other size."""
    if not (color_format := _planar_format(settings)):
        return
    _, height, width, _ = planes[0].shape
    sizes_agree = all(plane.shape[:3] == (planes[0].shape[0], height // 2, width // 2) for plane in planes[1:])
    if width % 2 or height % (3 if len(planes) == 1 else 2) or not sizes_agree:
        actual = ", ".join(format_shape(plane.shape) for plane in planes)
        expected = f"a {color_format} frame of even width and height, with its colours at half of each"
        raise invalid_input(planes[0].name, "Invalid input shape", f"Expected: {expected}; Actual: {actual}")


def in_port_order(tensors: Sequence[Tensor], ports: Ports) -> list[Tensor]:
    """Exactly one tensor for each port."""
    if list(map(name_of, tensors)) == ports.names:
        return list(tensors)
    given = by_port(tensors, ports)
    if len(given) < len(ports):
        if missing := ", ".join(port.name for port in ports.required if port.index not in given):
            raise InvalidRequest(
                f"Invalid number of inputs - Expected: {len(ports)} ({ports}); Actual: {len(given)}; missing: {missing}"
            )
        given = {port.index: port.default for port in ports if port.default is not None} | given
    return [given[index] for index in range(len(given))]


def in_name_order(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For code that declares no ports."""
    ordered = sorted(tensors, key=name_of)
    for one, other in pairwise(ordered):
        if one.name == other.name:
            raise invalid_input(one.name, "Invalid number of inputs", "it is given twice")
    return ordered


def by_port(tensors: Sequence[Tensor], ports: Ports) -> dict[int, Tensor]:
    given: dict[int, Tensor] = {}
    for tensor in tensors:
        port = ports.find(tensor.name)
        if port is None:
            if tensor.name in ("sequence_id", "sequence_control_input"):
                raise InvalidRequest(f"Invalid input {tensor.name} - {NO_SEQUENCES}")
            problem = "Missing input with specific name" if len(tensors) == len(ports) else "Invalid number of inputs"
            hint = suggestion(tensor.name, [port.name for port in ports])
            raise InvalidRequest(f"{problem} - Expected: {ports}; there is no input {short_repr(tensor.name)}{hint}")
        if port.index in given:
            raise invalid_input(port.name, "Invalid number of inputs", "it is given twice")
        given[port.index] = tensor
    return given


def check_fit(tensor: Tensor, port: Port) -> None:
    if tensor.datatype != port.element_type.datatype and port.element_type is not ANY_TYPE:
        actual = (
            tensor.datatype if tensor.datatype.isalnum() and len(tensor.datatype) < 40 else short_repr(tensor.datatype)
        )
        raise invalid_input(port.name, "Invalid input precision", f"Expected: {port.datatype}; Actual: {actual}")
    if port.shape.accepts(tensor.shape):
        return
    dimensions, axis = port.shape.dimensions or (), port.batch_axis
    if len(dimensions) != len(tensor.shape):
        problem = "Invalid number of shape dimensions"
    elif axis is not None and not dimensions[axis].accepts(tensor.shape[axis]):
        problem = "Invalid input batch size"
    else:
        problem = "Invalid input shape"
    raise invalid_input(port.name, problem, f"Expected: {port.shape}; Actual: {format_shape(tensor.shape)}")
