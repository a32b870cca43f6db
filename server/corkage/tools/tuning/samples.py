"""The requests that tuning sends, and the answers that they should get."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from corkage.errors import CorkageError, InvalidRequest
from corkage.servables.inputs import InputPreparer, in_port_order
from corkage.servables.interface import InferRequest, Models, Servable
from corkage.servables.loading import ModelLoadSpec, engine_options
from corkage.servables.model import as_served
from corkage.telemetry.counters import ServableKind
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor, name_of
from corkage.tools.tuning.subject import Loaded, TunedModel
from corkage.verification.agreement import compare_answers, worst_beyond
from corkage.verification.reference import Reference
from corkage.verification.request_files import Inputs, as_sent

Tensors = list[Tensor]


@dataclass(eq=False)
class KnownAnswer:
    sent: Tensors
    # These are in port order, with their images decoded.
    decoded: Tensors
    # Code whose answers change from call to call has none.
    expected: Tensors | None


async def answer(servable: Servable, inputs: Tensors, models: Models | None = None) -> Tensors:
    """The outputs by name. Those of a stream's replies follow each other."""
    request = InferRequest("", inputs, models=models)
    if servable.is_streaming:
        return [tensor async for item in servable.stream(request) for tensor in sorted(item.outputs, key=name_of)]
    return sorted(await servable.infer(request), key=name_of)


def reference_of(subject: TunedModel, file: ModelLoadSpec) -> Reference | None:
    """A model that the reference's engine refuses has none."""
    with suppress(CorkageError):
        return Reference(file.path, file.selection.onnx_info, subject.settings, engine_options(subject.server))
    return None


async def prepare_samples(
    subject: TunedModel, as_given: Loaded, requests: Sequence[tuple[str, Inputs]], tolerance: float
) -> list[KnownAnswer]:
    """Each request comes with what to call it if it is refused."""
    reference, samples = reference_of(subject, as_given.file) if as_given.file else None, []
    for label, inputs in requests:
        try:
            sent = as_sent(inputs, as_given.replica.loaded.info.inputs)
            samples.append(await _sample(sent, as_given, reference, subject.server.max_request_bytes, tolerance))
        except CorkageError as error:
            raise CorkageError(f"{label}: {error}") from None
    return samples


async def _sample(
    sent: Tensors, as_given: Loaded, reference: Reference | None, max_bytes: int, tolerance: float
) -> KnownAnswer:
    """Expects the reference's answer. Where there is none, it expects that of the settings as given."""
    servable, decoded = as_given.replica.servable, sent
    expected, letterboxes = await answer(servable, sent, as_given.models), list[Tensor]()
    if servable.inputs and servable.kind is ServableKind.MODEL:
        decoded = in_port_order(sent, servable.inputs)
        # The servable has taken the request, which with an auto shape or in parts need not fit its ports.
        with suppress(InvalidRequest):
            preparer = InputPreparer(servable.inputs, as_given.replica.loaded.settings, max_bytes)
            decoded, letterboxes = await preparer.accept(sent)
    if worst_beyond(tolerance, compare_answers(expected, await answer(servable, sent, as_given.models))):
        return KnownAnswer(sent, decoded, None)
    if reference:
        ports = Ports(port for port in servable.outputs if port.name not in map(name_of, letterboxes))
        with suppress(CorkageError):
            expected = sorted([*map(as_served, reference.answer(decoded, ports), ports), *letterboxes], key=name_of)
    return KnownAnswer(sent, decoded, expected)
