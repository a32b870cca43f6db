"""Runs a compiled model beside its reference, and gives the verdict."""

import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

from corkage.config.server_settings import ServerSettings
from corkage.devices.targets import family
from corkage.engines.openvino.precision import coarsest
from corkage.engines.selection import EngineSelection, compile_model
from corkage.errors import LoadError
from corkage.servables.loading import ModelLoadSpec, engine_options, make_servable
from corkage.servables.model import batch_policy
from corkage.tensors.tensor import Tensor
from corkage.verification.agreement import agreement_of
from corkage.verification.batches import BatchCheck, rows_in_doubt, rows_mix
from corkage.verification.judge import Finding, Judge, Run
from corkage.verification.processing import mixes_colors
from corkage.verification.reference import Reference
from corkage.verification.samples import Sample, can_make_up, made_up_samples
from corkage.verification.source_answers import source_answers
from corkage.verification.verdicts import BatchObjection, Verdict, Verification
from corkage_client.wire.datatypes import FLOATS

_THOROUGH_BELOW_BYTES = 2**20
_LONGEST_WAIT_FOR_KERNELS_SECONDS = 30


def is_the_reference(selection: EngineSelection) -> Verification:
    return Verification("unchecked", reason=f"{selection.engine.value} is the reference itself")


def bytes_on_disk(spec: ModelLoadSpec) -> int:
    return sum(file.stat().st_size for file in spec.files())


class Verifier:
    """Checks one way to run a model.

    The steps are separate, so that a crash can be blamed on the reference, on the engine or on batches.
    """

    def __init__(self, spec: ModelLoadSpec, server: ServerSettings) -> None:
        """Compiles the model and warms it up, as the server would."""
        settings, selection = spec.settings, spec.selection
        self._spec, self._settings, self._selection, self._server = spec, settings, selection, server
        self._model = model = compile_model(spec.path, settings, selection, engine_options(server))
        # A task is verified as the model within it, whose inputs are tensors.
        self._servable = make_servable(model, spec._replace(recipe=None), server)
        self._run = model.new_slot()
        self._reference: Reference | None = None
        self._given: list[tuple[str, list[Tensor]]] = []
        self._samples: list[Sample] = []
        types = [model.precision, *(port.datatype for port in model.outputs if port.datatype in FLOATS)]
        # An ONNX file leaves open how its narrow types round. Another format's own engine decides that, and can serve.
        if selection.onnx_info or not selection.may_decline:
            types.append(model.rounding_type)
        if settings.precision and settings.precision.model.datatype in FLOATS:
            types.append(settings.precision.model.datatype)
        self._precision = coarsest([*types, "FP16"] if mixes_colors(settings) else types)
        self._judge = Judge(self._precision, takes_pixels=bool(settings.precision))

    @property
    def judged_in(self) -> str | None:
        """The precision whose tolerance live answers have to meet, if they can be compared at all."""
        has_reference = self._reference or self._selection.is_reference
        return self._precision if has_reference and not self._model.is_random else None

    async def ask_reference(self) -> Verdict | None:
        """Collects the reference's answers. Returns a verdict only if there turns out to be nothing to compare."""
        if self._settings.verify_inputs:
            # This import is slow because it brings in the client, so only loads with verify_inputs pay for it.
            from corkage.verification.request_files import given_requests

            self._given = await given_requests(self._settings, self._servable, self._server.max_request_bytes)
        if self._selection.is_reference:
            return Verdict(is_the_reference(self._selection))
        try:
            self._reference = Reference(
                self._spec.path, self._selection.onnx_info, self._settings, engine_options(self._server)
            )
        except LoadError as error:
            return Verdict(self._verification("unchecked", f"the reference refuses the model: {error}"))
        self._judge.can_round_otherwise = self._reference.can_round_otherwise
        if self._model.is_random:
            return self._without_comparison("the model has random operators")
        self._samples = self._answered_by(self._ask)
        if self._samples:
            return None
        cause = self._judge.refusals[0] if self._judge.refusals else "they would be too large"
        return self._without_comparison(f"no made-up input suits the model, so give verify_inputs: {cause}")

    def compare(self) -> Verdict:
        assert self._reference
        source, of_source = self._against_source()
        platform = self._model.platform
        if worst := self._judge.worst(of_source):
            return Verdict(
                self._verification("differs", f"{platform} and {source} disagree: {worst}", of_source, source)
            )
        self._judge.refusals.clear()
        findings = list(self._against_reference())
        if worst := self._judge.worst(findings):
            return Verdict(
                self._verification("differs", f"{platform} and {self._reference} disagree: {worst}", findings)
            )
        if of_source:
            return Verdict(self._verification("agrees", None, of_source + findings, source))
        if not findings and self._judge.refusals:
            # A refusal is not a wrong answer, so it only leaves the model unchecked.
            refusal = self._judge.refusals[0]
            return self._without_comparison(f"{platform} fails on inputs that the reference takes: {refusal}")
        if not findings:
            return self._without_comparison("no answer to a made-up input was steady enough to compare")
        if self._reference.is_independent:
            return Verdict(self._verification("agrees", None, findings))
        reason = f"{self._reference.lack}, though it matches {self._reference}"
        return Verdict(self._verification("unchecked", reason, findings))

    def check_batches(self) -> BatchObjection | None:
        policy = batch_policy(model := self._model, self._settings)
        assert policy
        if operator := model.scale_sharer:
            return rows_mix(f"its {operator} scales a whole batch by one number")
        if model.is_random:
            return rows_in_doubt("the model has random operators")
        # Here the model is its own truth.
        self._judge.can_round_otherwise = False
        samples = self._samples or self._answered_by(self._run)
        return BatchCheck(model.inputs, self._run, self._judge, model.table_rows).objection(samples, policy.padder)

    def _without_comparison(self, reason: str) -> Verdict:
        """A model that cannot be compared with its format's own engine goes to that engine, if it is free to."""
        may_move = self._selection.may_decline and self._reference and self._reference.is_free_to_serve
        return Verdict(self._verification("unchecked", reason), declined=reason if may_move else None)

    def _ask(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        assert self._reference
        return self._reference.answer(inputs, self._model.outputs)

    def _answered_by(self, run: Run) -> list[Sample]:
        """The owner's requests and made-up ones, each with the answer that `run` gives."""
        samples, inputs = [], self._model.inputs
        for label, given in self._given:
            if (expected := self._judge.attempt(run, given)) is None:
                raise LoadError(f"verify_inputs: the reference cannot run on {label}: {self._judge.refusals[-1]}")
            samples.append(Sample(label, given, expected))
        if odd := [port for port in inputs if not can_make_up(port)]:
            self._judge.refusals.append(f"none can be made up for {odd[0].name!r}, which is {odd[0].datatype}")
            return samples
        is_light = all(math.prod(map(abs, port.shape.sizes)) < 2**16 for port in inputs)
        return samples + made_up_samples(
            inputs,
            self._model.table_rows,
            partial(self._judge.attempt, run),
            thorough=bytes_on_disk(self._spec) < _THOROUGH_BELOW_BYTES and is_light,
            # Values that no real request has may overflow a narrow type.
            large_values=not self._judge.is_coarse or bool(self._settings.scale),
        )

    def _against_source(self) -> tuple[str | None, list[Finding]]:
        """No answer is excused as unsteady, since only the converted model could say so, and that is in doubt."""
        model, settings = self._model, self._settings
        is_preprocessed = set(settings.reshaping_settings) - {"shape", "batch_size"}
        if is_preprocessed or not (kept := source_answers(self._spec.path, model.inputs, model.outputs)):
            return None, []
        findings = []
        for sample in kept.samples:
            if (actual := self._judge.attempt(self._run, sample.inputs)) is None:
                raise LoadError(
                    f"it fails on {sample.label}, which {kept.framework} answered: {self._judge.refusals[-1]}"
                )
            pairs = ((each, actual[model.outputs[each.name].index]) for each in sample.expected)
            findings += [Finding(sample, agreement_of(*pair)) for pair in pairs]
        return kept.framework, findings

    def _against_reference(self) -> Iterator[Finding]:
        """Compares every sample, and each shape a second time, since a plugin may switch kernels for a known shape."""
        attempt = partial(self._judge.attempt, self._run)
        answered = [(each, actual) for each in self._samples if (actual := attempt(each.inputs))]
        if any(family(device) not in ("CPU", "CUDA") for device in self._selection.target.devices):
            _wait_for_kernels()
        by_shapes = {tuple(tensor.shape for tensor in each.inputs): each for each, _ in reversed(answered)}
        again = [(each, actual) for each in by_shapes.values() if (actual := attempt(each.inputs))]
        for sample, actual in answered + again:
            yield from self._judge.findings(sample, actual, self._ask)

    def _verification(
        self,
        status: Literal["agrees", "differs", "unchecked"],
        reason: str | None,
        findings: Sequence[Finding] = (),
        source: str | None = None,
    ) -> Verification:
        largest = max((each.agreement.worst.share for each in findings), default=math.inf)
        reference = source or (str(self._reference) if self._reference else None)
        return Verification(status, reference, float(f"{largest:.2g}") if math.isfinite(largest) else None, reason)


def _wait_for_kernels() -> None:
    """Waits for the process to go idle, since a GPU plugin compiles kernels in the background without notice."""
    deadline = time.monotonic() + _LONGEST_WAIT_FOR_KERNELS_SECONDS
    while time.monotonic() < deadline:
        worked = time.process_time()
        time.sleep(0.25)
        if time.process_time() - worked < 0.005:
            return
