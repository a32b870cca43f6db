"""Traces and the access log, for REST."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from corkage.telemetry.calls import Call, are_observed, observed


def with_observation(app: ASGIApp, *, access_log: bool) -> ASGIApp:
    async def observe(scope: Scope, receive: Receive, send: Send) -> None:
        async def note_status(message: Message) -> None:
            call.status = message.get("status", call.status)
            await send(message)

        call = Call((scope["client"] or "-")[0], scope["method"], scope["raw_path"].decode("latin-1"))
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        with observed(call, headers, access_log=access_log):
            await app(scope, receive, note_status)

    return observe if are_observed(access_log=access_log) else app
