"""What `uvicorn_server` relies on in uvicorn's internals, and when it takes the fast path.

If one of these fails after an upgrade of uvicorn, that module needs porting.
"""

import asyncio
import inspect
import re
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

import corkage
from corkage.api.transport.admission import Admission
from corkage.api.transport.http import uvicorn_server
from corkage.api.transport.http.exchange import AsgiExchange, HttpResponse
from corkage.api.transport.http.router import Route, Router
from corkage.config.server_settings import ServerSettings

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def request(path="/echo", *headers, body=b"hi", version="1.1"):
    lines = [f"POST {path} HTTP/{version}", "host: h", f"content-length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


async def reply(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    return head, await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))


@asynccontextmanager
async def connected(*, is_wrapped=False):
    """Gives the server, a connection to it, a queue of what the held routes have come to, and their release."""
    events, release = asyncio.Queue(), asyncio.Event()

    async def echo(exchange):
        await exchange.read(exchange.admission.tensor_limit)
        await exchange.respond(HttpResponse(200, [], [b"asgi" if isinstance(exchange, AsgiExchange) else b"fast"]))

    async def hold(exchange):
        events.put_nowait("started")
        try:
            await release.wait()
        except asyncio.CancelledError:
            events.put_nowait("cancelled")
            raise
        events.put_nowait("finished")
        await echo(exchange)

    async def wrapped(scope, receive, send):
        await router(scope, receive, send)

    routes = [Route(re.compile("/echo"), echo, True), Route(re.compile("/events"), echo, True, is_streaming=True)]
    routes += [Route(re.compile("/cancel"), hold, True), Route(re.compile("/keep"), hold, False)]
    admission = Admission(ServerSettings())
    router, listener = Router(routes, None, admission, re.compile("")), socket.create_server(("127.0.0.1", 0))
    server = uvicorn_server.HttpServer(wrapped if is_wrapped else router, [listener], admission)
    await server.start()
    reader, writer = await asyncio.open_connection(*listener.getsockname())
    try:
        async with asyncio.timeout(20):
            yield server, reader, writer, events, release
    finally:
        release.set()
        writer.close()
        await server.stop()
    assert admission.budget.held == 0


def test_no_other_module_imports_uvicorn():
    files = Path(corkage.__file__).parent.rglob("*.py")
    importers = [file.name for file in files if re.search(r"(?m)^\s*(from|import) uvicorn\b", file.read_text())]
    assert importers == ["uvicorn_server.py"]


@pytest.mark.parametrize(
    "name", ["_start_asgi_task", "on_response_complete", "on_headers_complete", "on_message_complete", "shutdown"]
)
def test_an_overridden_method_still_exists_with_the_same_arguments(name):
    ours, theirs = (inspect.signature(getattr(each, name)) for each in (uvicorn_server._Connection, HttpToolsProtocol))
    assert list(ours.parameters) == list(theirs.parameters)


def test_the_fast_path_has_every_attribute_that_uvicorn_reads_from_a_cycle():
    used = set(re.findall(r"(?:self\.|existing_)cycle\.(\w+)", inspect.getsource(HttpToolsProtocol)))
    assert "response_complete" in used
    assert used - {*dir(uvicorn_server._FastExchange), *uvicorn_server._FastExchange.__annotations__} == set()


@pytest.mark.parametrize(
    ("sent", "path"),
    [
        (request(), b"fast"),
        (request("/echo/"), b"fast"),
        (request("/echo?a=1"), b"asgi"),
        (request("/events"), b"asgi"),
        (request(body=bytes(2**16 + 1)), b"asgi"),
        (request("/echo", "connection: close"), b"asgi"),
        (request("/echo", "content-encoding: identity"), b"asgi"),
        (request(version="1.0"), b"asgi"),
    ],
    ids=lambda value: value[:40].decode(),
)
async def test_only_a_small_ordinary_request_takes_the_fast_path(sent, path):
    async with connected() as (_, reader, writer, *_):
        writer.write(sent)
        assert (await reply(reader))[1] == path


async def test_a_request_behind_an_unanswered_one_waits_its_turn():
    async with connected() as (_, reader, writer, events, release):
        writer.write(request("/keep") + request())
        assert await events.get() == "started"
        release.set()
        assert [(await reply(reader))[1] for _ in range(2)] == [b"fast", b"asgi"]


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["fast", "asgi"])
@pytest.mark.parametrize(("path", "ending"), [("/cancel", "cancelled"), ("/keep", "finished")])
async def test_a_route_is_cancelled_when_its_client_leaves_only_if_it_says_so(is_wrapped, path, ending):
    async with connected(is_wrapped=is_wrapped) as (server, _, writer, events, release):
        writer.write(request(path))
        assert await events.get() == "started"
        writer.close()
        while server._state.connections:
            await asyncio.sleep(0)
        release.set()
        assert await events.get() == ending


@pytest.mark.parametrize("is_wrapped", [False, True], ids=["fast", "asgi"])
async def test_draining_and_stopping_let_a_running_request_finish_and_then_close(is_wrapped):
    async with connected(is_wrapped=is_wrapped) as (server, reader, writer, events, release):
        writer.write(request("/cancel"))
        assert await events.get() == "started"
        server.drain()
        stopping = asyncio.create_task(server.stop())
        await asyncio.sleep(0)
        release.set()
        assert b"connection: close" in (await reply(reader))[0]
        assert await reader.read() == b""
        await stopping
