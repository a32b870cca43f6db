"""Takes alike requests through one call, from their lease to their replies."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Self

from corkage.api.inference import Codec, encoded, receive_request, stream_inference
from corkage.api.transport.messages import Pieces
from corkage.core.service import Service
from corkage.errors import Overloaded
from corkage.runtime.byte_budget import ByteReservation
from corkage.scheduling.members import Apart, Outcome, share_of
from corkage.servables.interface import InferRequest, InferResponse
from corkage.serving.replica import Replica
from corkage.telemetry.calls import work_for
from corkage.tensors.tensor import bytes_of

_id_of = attrgetter("request_id")


class Group:
    """Requests that differ only in their values. A lone request is a group of one, and decodes itself."""

    _request: InferRequest | None = None
    _outcome: Outcome | None = None
    _task: asyncio.Task[None] | None = None
    _is_abandoned = False

    def __init__(self, service: Service, members: list[Codec]) -> None:
        self._service, self._members, self._codec = service, members, members[0]
        exchange = self._codec.exchange
        # The first member of several may leave early, and its reservation would end with it.
        self._memory = exchange.memory if len(members) == 1 else ByteReservation(exchange.admission.budget)
        self._call = service.call(self._codec.labels, self._memory)

    def decoded_by(self, codec: Codec, replica: Replica, request: InferRequest, started: float | None = None) -> Self:
        self._codec, self._request = codec, request
        self._call.take_over(replica, request.model_name, request.members, started)
        self._memory.add(sum(map(bytes_of, request.inputs)))
        for member in self._members:
            member.parsed = None
        return self

    def start(self) -> None:
        self._task = asyncio.create_task(self.run())

    async def run(self, task: asyncio.Task[None] | None = None) -> None:
        """`task` is the one that awaits this, unless the group was given its own by `start`."""
        members, task, self._task = self._members, task or self._task, None
        for place, member in enumerate(members):
            if member.exchange.disconnected:
                self._leave(place)
            member.exchange.on_leave = partial(self._leave, place)
        self._task = task
        if members[0].exchange.record:
            work_for([member.exchange.record for member in members if member.exchange.record])
        try:
            replies = await self._replies()
        except (Exception, asyncio.CancelledError) as error:
            for member in members:
                member.exchange.on_leave = None
                member.fail(error if isinstance(error, Exception) else Overloaded("The server is stopping"))
        else:
            for member, reply in zip(members, replies, strict=False):
                member.exchange.on_leave = None
                if isinstance(reply, Exception):
                    member.fail(reply)
                else:
                    member.send(reply)
        finally:
            self._task = None
            if len(members) > 1:
                self._memory.close()

    def _leave(self, place: int) -> None:
        """A member that leaves is only marked. The work is dropped once nobody waits for it."""
        if absences := self._call.absences:
            absences.add(place)
        if not absences or len(absences.places) == len(self._members):
            self._is_abandoned = True
            if self._task:
                self._task.cancel()

    async def _replies(self) -> Sequence[Pieces | Exception]:
        """There are none if the members have gone on as groups of their own."""
        codec, first = self._codec, self._members[0]
        with self._call as call:
            if self._is_abandoned:
                raise asyncio.CancelledError
            request, self._request = self._request or await receive_request(self._service, call, codec), None
            if codec.is_streaming and request.members == 1 and self._outcome is None:
                await stream_inference(call, codec, request, first.request_id, first.write)
                return [[]]
            try:
                response = await call.infer(request, self._outcome, ends_a_stream=codec.is_streaming)
            except Apart as apart:
                self._break_up(request, apart.outcomes)
                return ()
            del request
        return await encoded(codec.encoding_bytes(response), self._memory, self._encode, response)

    def _break_up(self, request: InferRequest, outcomes: Sequence[Outcome]) -> None:
        call = self._call
        assert call.replica
        for index, member in enumerate(self._members):
            member.exchange.on_leave = None
            alone = Group(self._service, [member])
            alone._outcome = outcomes[index] if outcomes else None
            alone.decoded_by(self._codec, call.replica, request.of_members(index, 1), call.started).start()
        call.hand_over()

    def _encode(self, response: InferResponse) -> Sequence[Pieces | Exception]:
        ids = list(map(_id_of, self._members))
        try:
            return self._codec.encode(response, ids)
        except Exception:
            if len(ids) == 1:
                raise
        # One member's answer may be at fault, as when it has NaN where classes are to be ranked.
        replies: list[Pieces | Exception] = []
        for index, request_id in enumerate(ids):
            try:
                own = replace(response, outputs=share_of(response.outputs, len(ids), index))
                replies.append(self._codec.encode_member(own, index, request_id))
            except Exception as error:
                replies.append(error)
        return replies
