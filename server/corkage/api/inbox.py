"""Sorts the inference requests that arrive in one turn of the event loop into groups."""

import asyncio
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress

from corkage.api.group import Group
from corkage.api.inference import Codec
from corkage.api.polling import Polling
from corkage.core.inference import most_members
from corkage.core.service import Service
from corkage.scheduling.members import Apart, can_be_shared
from corkage.servables.interface import InferRequest
from corkage.serving.replica import Replica
from corkage.tensors.decoding import DecodeBudget
from corkage.tensors.tensor import bytes_of

# This bounds the time of a turn, and the parsed bodies that exist at once.
_MOST_IN_A_TURN = 128


class Inbox:
    """Whatever stands in the way of a group leaves its members as groups of one, which each meet their own fate."""

    def __init__(self, service: Service) -> None:
        self._service, self._loop = service, asyncio.get_running_loop()
        self._arrivals: list[Codec] = []
        self._polling = Polling(has_spare_core=service.settings.cores_per_worker > 1)

    def add(self, member: Codec) -> None:
        """The request will be answered through its codec or its exchange, even if its client leaves."""
        if not self._arrivals:
            self._polling.note_arrival()
            self._draining = self._loop.create_task(self._drain())
        self._arrivals.append(member)

    async def _drain(self) -> None:
        """The first group goes on in this task, which spares a lone request a turn of the loop."""
        task, arrivals, self._arrivals = self._draining, self._arrivals, []
        if len(arrivals) == 1:
            await Group(self._service, arrivals).run(task)
            if task is self._draining:
                self._polling.note_idle()
            return
        arrivals, self._arrivals = arrivals[:_MOST_IN_A_TURN], arrivals[_MOST_IN_A_TURN:]
        first, *others = self._groups(arrivals)
        while others:
            others.pop(0).start()
        if self._arrivals:
            self._draining = self._loop.create_task(self._drain())
        del arrivals
        await first.run(task)

    def _groups(self, arrivals: list[Codec]) -> Iterator[Group]:
        alike: defaultdict[Hashable, list[Codec]] = defaultdict(list)
        budget = DecodeBudget(self._service.settings.max_request_bytes)
        for member in arrivals:
            try:
                alike[_kind_of(member, budget)].append(member)
            except Exception:
                # It will meet the same fault in its own call, which reports and counts it.
                alike[member].append(member)
        for members in alike.values():
            groups = None
            if len(members) > 1:
                with suppress(Exception):
                    groups = self._together(members)
            yield from groups or [Group(self._service, [member]) for member in members]

    def _together(self, members: list[Codec]) -> list[Group]:
        registry, name, version = self._service.registry, members[0].model_name, members[0].model_version
        by_replica: defaultdict[Replica | None, list[Codec]] = defaultdict(list)
        if registry.has_weights(name):
            for member in members:
                by_replica[registry.at_hand(name, version)].append(member)
        else:
            by_replica[registry.at_hand(name, version)] = members
        joined = [(replica, own, *self._join(replica, own)) for replica, own in by_replica.items()]
        groups = []
        for replica, own, request, most in joined:
            assert replica
            for start in range(0, len(own), most):
                part = own[start : start + most]
                groups.append(
                    Group(self._service, part).decoded_by(own[0], replica, request.of_members(start, len(part)))
                )
        return groups

    def _join(self, replica: Replica | None, members: list[Codec]) -> tuple[InferRequest, int]:
        """The members as one request, and how many of them may run as one."""
        if not replica or not (ports := replica.loaded.info.inputs).are_typed:
            raise Apart
        first = members[0]
        request = first.decode(first.parsed, ports, DecodeBudget(self._service.settings.max_request_bytes))
        if request.shared or not can_be_shared(request.inputs):
            raise Apart
        budget = first.exchange.admission.budget
        # Only a request that is alone may pass the limit.
        if budget.held + len(members) * sum(map(bytes_of, request.inputs)) > budget.limit:
            raise Apart
        most = most_members(request, replica.servable, is_streaming=first.is_streaming)
        if most == 1 and any(each.datatype == "BYTES" for each in request.inputs):
            raise Apart
        request.inputs = first.join(request.inputs, [member.parsed for member in members], ports)
        request.members = len(members)
        return request, most


def _kind_of(member: Codec, budget: DecodeBudget) -> Hashable:
    """This is the member itself if it has to stay alone."""
    if (body := member.exchange.short_body()) is None:
        return member
    member.parsed = member.parse(body, budget)
    signature, version = member.signature(member.parsed), member.model_version
    # A label is a kind of string, and may be spelled like a version's number.
    return (member.labels, member.model_name, version, type(version), signature) if signature else member
