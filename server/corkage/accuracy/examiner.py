"""Gives the reference's answer to a request as its client sent it, whether to a model or to a task."""

import copy
from collections.abc import Sequence
from dataclasses import replace

from corkage.config.server_settings import ServerSettings
from corkage.engines.interface import CompiledModel, Slot
from corkage.servables.descriptions import ServableInfo
from corkage.servables.inputs import InputPreparer
from corkage.servables.interface import InferRequest
from corkage.servables.loading import ModelLoadSpec, engine_options, make_servable
from corkage.servables.model import as_served
from corkage.serving.observers import Question
from corkage.tasks.labelling.pictures import PictureServable
from corkage.tensors.ports import Ports
from corkage.tensors.tensor import Tensor
from corkage.verification.reference import Reference
from corkage_client.wire.contents import JSON


class Examiner:
    def __init__(self, spec: ModelLoadSpec, info: ServableInfo, server: ServerSettings, cores: int) -> None:
        """`info` describes the servable whose answers are examined. Raises LoadError."""
        options = replace(engine_options(server), cores=cores, has_passing_shapes=spec.has_passing_shapes)
        self.reference = Reference(spec.path, spec.selection.onnx_info, spec.settings, options)
        self._fed: list[Tensor] = []
        self._task = make_servable(self._watched(self.reference.model), spec, server) if spec.recipe else None
        # A reply in JSON is made from the scores beside it, and may jump where those pass a threshold.
        self._outputs = Ports(port for port in info.outputs if not (self._task and port.holds == JSON))
        if not self._task:
            self._preparer = InputPreparer(info.accepted, spec.settings, server.max_request_bytes)
            letterboxes = self._preparer.with_letterboxes(Ports())
            self._outputs = Ports(port for port in info.outputs if not letterboxes.find(port.name))

    def comparable(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """Those of a served answer that the reference gives too, in its order."""
        by_name = {tensor.name: tensor for tensor in outputs}
        return [by_name[port.name] for port in self._outputs]

    def decoded(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """What `run` takes. A task on texts has no such tensors."""
        if isinstance(self._task, PictureServable):
            return self._task.decoded(inputs)
        return None if self._task else self._preparer.accept_now(inputs)

    def run(self, decoded: Sequence[Tensor]) -> list[Tensor]:
        if isinstance(self._task, PictureServable):
            return self._task.scores_of_decoded(decoded)
        return list(map(as_served, self.reference.answer(decoded, self._outputs), self._outputs))

    async def answer(self, question: Question, inputs: Sequence[Tensor]) -> list[Tensor]:
        if not self._task:
            return self.run(self._preparer.accept_now(inputs))
        if question.method:
            return await question.put_to(self._task)
        return self.comparable(await self._task.infer(InferRequest("", list(inputs), (), question.parameters)))

    async def model_inputs(self, question: Question, inputs: Sequence[Tensor]) -> list[Tensor]:
        """What the unmodified model is fed for a request. A task's request has to fit into one batch."""
        if not self._task:
            return self.reference.model_inputs(self._preparer.accept_now(inputs))
        await self.answer(question, inputs)
        return list(self._fed)

    def _watched(self, model: CompiledModel) -> CompiledModel:
        """The same model, which notes what it was last fed."""
        fed = self._fed

        def new_slot() -> Slot:
            def run(inputs: Sequence[Tensor]) -> list[Tensor]:
                fed[:] = inputs
                return slot(inputs)

            slot = model.new_slot()
            return run

        vars(watched := copy.copy(model))["new_slot"] = new_slot
        return watched
