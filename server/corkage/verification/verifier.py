"""Runs a compiled model beside its reference, and gives the verdict."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corkage.config.model_settings import ModelSettings
from corkage.devices.targets import family
from corkage.engines.interface import CompiledModel, EngineOptions
from corkage.engines.inventory import find_target
from corkage.engines.openvino.precision import coarsest
from corkage.engines.selection import Engine, EngineSelection
from corkage.errors import CorkageError, Declined, LoadError
from corkage.scheduling.padding import Padder
from corkage.scheduling.rows import count_rows, split_rows
from corkage.servables.interface import Servable
from corkage.servables.model import batch_policy
from corkage.tensors.shapes import format_shape
from corkage.tensors.tensor import Tensor
from corkage.verification.comparison import TOLERANCES, Difference, difference
from corkage.verification.processing import mixes_colors
from corkage.verification.reference import Reference, reference_name
from corkage.verification.samples import Sample, can_make_up, made_up_samples
from corkage.verification.verdicts import Verification
from corkage_client.wire.datatypes import FLOATS, Array

Run = Callable[[Sequence[Tensor]], list[Tensor]]

_THOROUGH_BELOW_BYTES = 2**20
# Inputs are nudged by these fractions, in FP32 and in coarser types, to see whether an answer depends on rounding.
_NUDGE, _COARSE_NUDGE, _NUDGES = 1e-5, 2e-2, 4
_LONGEST_WAIT_FOR_KERNELS_SECONDS = 30


class _Finding(NamedTuple):
    """The difference that one output showed on one sample."""

    sample: Sample
    output: str
    difference: Difference


class Verifier:
    """Compares one compiled model with its reference.

    `ask_reference` and `compare` are separate steps, so that a crash can be blamed on the reference or on the engine.
    """

    def __init__(
        self,
        path: Path,
        settings: ModelSettings,
        selection: EngineSelection,
        options: EngineOptions,
        model: CompiledModel,
    ) -> None:
        self._path, self._settings, self._selection, self._options, self._model = (
            path,
            settings,
            selection,
            options,
            model,
        )
        self._run: Run = model.new_slot()
        self._reference = self._run
        self._is_reference = selection.engine is Engine.CPU_PROVIDER
        self._samples: list[Sample] = []
        self._refusals: list[str] = []
        types = [model.precision, model.weights_type, *(p.datatype for p in model.outputs if p.datatype in FLOATS)]
        if settings.precision and settings.precision.model.datatype in FLOATS:
            types.append(settings.precision.model.datatype)
        self._tolerance = TOLERANCES[coarsest([*types, "FP16"] if mixes_colors(settings) else types)]
        self._is_coarse = self._tolerance > TOLERANCES["FP32"]

    def ask_reference(self, servable: Servable, max_request_bytes: int) -> Verification | None:
        """Collects the reference's answers. Returns a verdict only if there turns out to be nothing to compare."""
        given = _given_requests(self._settings, servable, max_request_bytes)
        if self._model.is_random:
            return self._verdict("unchecked", "the model has random operators")
        if not self._is_reference:
            try:
                reference = Reference(self._path, self._selection.onnx_info, self._settings, self._options)
            except LoadError as error:
                return self._verdict("unchecked", f"the reference refuses the model: {error}")
            outputs = self._model.outputs
            self._reference = lambda inputs: reference.answer(inputs, outputs)
        for label, inputs in given:
            if (expected := self._expected(inputs)) is None:
                raise LoadError(f"verify_inputs: the reference cannot run on {label}: {self._refusals[-1]}")
            self._samples.append(Sample(label, inputs, expected))
        if odd := [port for port in self._model.inputs if not can_make_up(port)]:
            self._refusals.append(f"none can be made up for {odd[0].name!r}, which is {odd[0].datatype}")
        else:
            self._samples += self._made_up()
        if self._samples:
            return None
        cause = self._refusals[0] if self._refusals else "they would be too large"
        return self._verdict("unchecked", f"no made-up input suits the model, so give verify_inputs: {cause}")

    def compare(self) -> Verification:
        """Runs the samples and gives the verdict. Raises Declined if the engine is wrong and the next may take over."""
        self._refusals.clear()
        findings = [] if self._is_reference else list(self._against_reference())
        if worst := self._worst(findings):
            problem = f"{self._model.platform} and {reference_name(self._selection.onnx_info)} disagree: {_told(worst)}"
        elif not findings and self._refusals:
            problem = f"{self._model.platform} fails on inputs that the reference takes: {self._refusals[0]}"
        else:
            return self._with_batches_checked(findings)
        if self._selection.may_decline:
            raise Declined(problem)
        # A refusal is not a wrong answer, so it only leaves the model unchecked.
        return self._verdict("differs" if worst else "unchecked", problem, findings)

    def _with_batches_checked(self, findings: list[_Finding]) -> Verification:
        # Each check comes with the doubt that it settles, and with what a difference means.
        checks = []
        if policy := batch_policy(self._model, self._settings):
            mixed = "a row's answer depends on its neighbours, so dynamic_batching mixes callers' data"
            checks.append((self._against_rows_alone(), "its rows are independent", mixed))
            if policy.padder:
                changed = "padding changes the answers"
                checks.append((self._against_unpadded(policy.padder), "padding leaves the answers alone", changed))
        doubts = []
        for check, claim, problem in checks:
            try:
                own = list(check)
            except CorkageError as error:
                return self._verdict("differs", str(error), findings)
            findings += own
            if worst := self._worst(own):
                return self._verdict("differs", f"{problem}: {_told(worst)}", findings)
            doubts += [] if own else [f"whether {claim}"]
        if not findings:
            return self._verdict("unchecked", "no answer to a made-up input was steady enough to compare")
        return self._verdict("agrees", f"{' and '.join(doubts)} could not be checked" if doubts else None, findings)

    def _made_up(self) -> list[Sample]:
        onnx_info = self._selection.onnx_info
        weights = self._path.with_suffix(".bin")
        size = onnx_info.total_bytes if onnx_info else (weights if weights.exists() else self._path).stat().st_size
        is_light = all(math.prod(map(abs, port.shape.sizes)) < 2**16 for port in self._model.inputs)
        return made_up_samples(
            self._model.inputs,
            self._model.table_rows,
            self._expected,
            thorough=size < _THOROUGH_BELOW_BYTES and is_light and self._path.suffix in (".onnx", ".xml", ".tflite"),
            # Values that no real request has may overflow a narrow type.
            large_values=not self._is_coarse or bool(self._settings.scale),
        )

    def _expected(self, inputs: list[Tensor]) -> list[Tensor] | None:
        return self._attempt(self._reference, inputs)

    def _attempt(self, run: Run, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        try:
            return run(inputs)
        except CorkageError as error:
            self._refusals.append(str(error))
            return None

    def _against_reference(self) -> Iterator[_Finding]:
        """Compares every sample, and each shape a second time, since a plugin may switch kernels for a known shape."""
        answered = [(each, actual) for each in self._samples if (actual := self._attempt(self._run, each.inputs))]
        if any(family(device) != "CPU" for device in find_target(self._settings.target_device).devices):
            _wait_for_kernels()
        by_shapes = {tuple(tensor.shape for tensor in each.inputs): each for each, _ in reversed(answered)}
        again = [(each, actual) for each in by_shapes.values() if (actual := self._attempt(self._run, each.inputs))]
        for sample, actual in answered + again:
            yield from self._findings(sample, actual, self._reference)

    def _against_rows_alone(self) -> Iterator[_Finding]:
        for sample in [each for each in self._samples if _rows(each) > 1][:4]:
            rows = [1] * _rows(sample)
            if (together := self._attempt(self._run, sample.inputs)) is None:
                continue
            for row, share in zip(split_rows(sample.inputs, rows), split_rows(together, rows), strict=True):
                if self._fits(row) and (alone := self._attempt(self._run, row)):
                    yield from self._findings(Sample(sample.label, row, alone), share, self._run)

    def _against_unpadded(self, padder: Padder) -> Iterator[_Finding]:
        for sample in self._samples[:8]:
            length, _ = padder.measure(sample.inputs)
            # The second length is for a model that takes nothing as long as the first.
            for longer in (2 * length + 5, length + 1) if length else ():
                padded = padder.pad(sample.inputs, longer)
                if self._fits(padded) and (outputs := self._attempt(self._run, padded)):
                    if alone := self._attempt(self._run, sample.inputs):
                        trimmed = padder.trim(outputs, length, longer)
                        yield from self._findings(sample._replace(expected=alone), trimmed, self._run)
                    break

    def _fits(self, inputs: Sequence[Tensor]) -> bool:
        return all(port.shape.accepts(inputs[port.index].shape) for port in self._model.inputs)

    def _findings(self, sample: Sample, actual: list[Tensor], truth: Run) -> Iterator[_Finding]:
        """Compares each output, except one that moves about as far when the inputs are nudged, as a near tie does."""
        nudged: list[list[Tensor]] | None = None
        for index, (expected, given) in enumerate(zip(sample.expected, actual, strict=True)):
            found = difference(expected, given)
            if found.share > self._tolerance:
                # Coarse rounding may well flip a class, by more than any nudge shows.
                if self._is_coarse and expected.datatype not in FLOATS and expected.shape == given.shape:
                    continue
                if nudged is None:
                    attempts = (self._attempt(truth, inputs) for inputs in self._nudged(sample.inputs))
                    nudged = list(filter(None, attempts))
                if any(difference(expected, each[index]).share >= found.share / 4 for each in nudged):
                    continue
            yield _Finding(sample, expected.name, found)

    def _nudged(self, inputs: list[Tensor]) -> Iterator[list[Tensor]]:
        random, share = np.random.default_rng(0), _COARSE_NUDGE if self._is_coarse else _NUDGE

        def nudge(tensor: Tensor) -> Tensor:
            values: Array
            if tensor.datatype in FLOATS:
                values = tensor.array * random.normal(1, share, tensor.shape)
            elif tensor.datatype == "UINT8" and self._settings.precision:
                # These are pixels, of which a few change by one step.
                values = tensor.array ^ (random.random(tensor.shape) < 100 * share)
            else:
                return tensor
            return Tensor.wrap(tensor.name, tensor.datatype, np.asarray(values).astype(tensor.array.dtype))

        for _ in range(_NUDGES):
            yield list(map(nudge, inputs))

    def _worst(self, findings: list[_Finding]) -> _Finding | None:
        worst = max(findings, key=lambda each: each.difference.share, default=None)
        return worst if worst and worst.difference.share > self._tolerance else None

    def _verdict(self, status: str, reason: str | None, findings: Sequence[_Finding] = ()) -> Verification:
        largest = max((each.difference.share for each in findings), default=math.inf)
        reference = "each row alone" if self._is_reference else reference_name(self._selection.onnx_info)
        return Verification(status, reference, float(f"{largest:.2g}") if math.isfinite(largest) else None, reason)


def _told(finding: _Finding) -> str:
    shapes = ", ".join(f"{tensor.name} {format_shape(tensor.shape)}" for tensor in finding.sample.inputs)
    return f"on {finding.sample.label} ({shapes}), the output {finding.output!r} {finding.difference.text}"


def _rows(sample: Sample) -> int:
    try:
        return count_rows(sample.inputs)
    except CorkageError:
        return 0


def _given_requests(settings: ModelSettings, servable: Servable, max_bytes: int) -> list[tuple[str, list[Tensor]]]:
    if not settings.verify_inputs:
        return []
    # This import is slow because it brings in the client, so only loads with verify_inputs pay for it.
    from corkage.request_files import accepted_by, metadata_of, read_requests

    try:
        requests = read_requests(settings.verify_inputs, [], metadata_of(settings.name, servable), lambda _: None)
        return [(label, asyncio.run(accepted_by(servable, each, settings, max_bytes))) for label, each in requests]
    except CorkageError as error:
        raise LoadError(f"verify_inputs: {error}") from None


def _wait_for_kernels() -> None:
    """Waits for the process to go idle, since a GPU plugin compiles kernels in the background without notice."""
    deadline = time.monotonic() + _LONGEST_WAIT_FOR_KERNELS_SECONDS
    while time.monotonic() < deadline:
        worked = time.process_time()
        time.sleep(0.25)
        if time.process_time() - worked < 0.005:
            return
