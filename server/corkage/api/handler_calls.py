"""The calls that handlers make to other models. They pass through the core as a client's do."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from corkage.api.kserve.parameters import wanted_output
from corkage.api.transport.http.statuses import status_of
from corkage.core.service import Service
from corkage.errors import InferenceFailed
from corkage.runtime.children.channel import Message
from corkage.servables.graphs.description import ModelCall
from corkage.servables.interface import InferRequest
from corkage.servables.python import protocol
from corkage.telemetry.counters import CallLabels
from corkage.tensors.parameters import Parameters, timeout_in
from corkage.tensors.tensor import Tensor

_INFER, _METADATA = (CallLabels("KServe", "Handler", method) for method in ("ModelInfer", "ModelMetadata"))


class HandlerCalls:
    def __init__(self, service: Service) -> None:
        self._service = service
        # This counts the calls under way, by the names of the caller and of the model that it waits for.
        self._waits: Counter[tuple[str, str]] = Counter()

    async def answer(self, caller: str, question: Message) -> Message:
        kind, name, version, *details = question.content
        try:
            if kind == protocol.METADATA:
                return Message((protocol.METADATA, await self._metadata(name, version)))
            if self._waits_for(name, caller):
                raise InferenceFailed(
                    f"Calls form a cycle - {caller!r} calls {name!r}, which would wait for {caller!r}"
                )
            self._waits[caller, name] += 1
            try:
                return await self._infer(name, version, list(question.tensors), *details)
            finally:
                self._waits -= Counter([(caller, name)])
        except Exception as raised:
            # A handler may pass on what it is told, so it is told no more than its own caller would be.
            error = self._service.disclosure.error(raised)
            return Message((protocol.REFUSED, status_of(error), f"{error}; model: {name}", error.code))

    async def _metadata(self, name: str, version: str) -> dict[str, Any]:
        _, metadata = await self._service.model_metadata(name, version, _METADATA, for_handler=True)
        return metadata

    async def _infer(
        self,
        name: str,
        version: str,
        inputs: list[Tensor],
        wanted: list[tuple[str, int]],
        parameters: Parameters,
        request_id: str,
    ) -> Message:
        outputs = [wanted_output(output, {"classification": top_k}) for output, top_k in wanted]
        request = InferRequest(name, inputs, outputs, parameters)
        with self._service.call_from_handler(_INFER) as call:
            call.name, call.version = name, version
            await call.acquire(timeout_in(parameters), for_handler=True)
            response = await call.infer(request)
        content = protocol.OUTPUTS, response.model_version, request_id, dict(response.parameters or {})
        return Message(content, response.outputs)

    def _waits_for(self, name: str, awaited: str) -> bool:
        """Whether a call to `name` might need one of the slots of `awaited`, directly or through other models."""
        reached = [name]
        for each in reached:
            reached += {*self._called_by(each)}.difference(reached)
        return awaited in reached

    def _called_by(self, name: str) -> Iterator[str]:
        yield from (called for caller, called in self._waits if caller == name)
        record = self._service.registry.records.get(name)
        for loaded in record.versions.values() if record else ():
            nodes = loaded.info.graph.topology.nodes if loaded.info.graph else ()
            yield from (node.call.name for node in nodes if isinstance(node.call, ModelCall))
