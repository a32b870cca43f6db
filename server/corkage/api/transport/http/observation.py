"""Traces and the access log, for REST."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corkage.api.transport.admission import Admission
from corkage.telemetry.calls import CallRecord


def with_observation(app: ASGIApp, admission: Admission) -> ASGIApp:
    async def observe(scope: Scope, receive: Receive, send: Send) -> None:
        async def note_status(message: Message) -> None:
            call.status = message.get("status", call.status)
            await send(message)

        call = CallRecord((scope["client"] or "-")[0], scope["method"], scope["raw_path"].decode("latin-1"))
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        with admission.observe(call, headers):
            await app(scope, receive, note_status)

    return observe
