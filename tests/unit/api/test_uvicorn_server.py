"""What `uvicorn_server` relies on in uvicorn's internals.

If one of these fails after an upgrade of uvicorn, that module needs porting.
"""

import asyncio
import inspect
import random
import re
import socket
from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

import corkage
from corkage.api.transport.admission import Admission
from corkage.api.transport.http import uvicorn_server
from corkage.api.transport.http.exchange import HttpResponse
from corkage.api.transport.http.router import Route, Router, in_a_task
from corkage.config.server_settings import ServerSettings
from corkage.errors import InvalidRequest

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
async def connected():
    """Gives the server, a connection to it, a queue of what the held routes have come to, and their release."""
    events, release = asyncio.Queue(), asyncio.Event()

    async def echo(exchange):
        await exchange.respond(HttpResponse(200, [], [bytes(await exchange.read(exchange.admission.tensor_limit))]))

    async def hold(exchange):
        events.put_nowait("started")
        try:
            await release.wait()
        except asyncio.CancelledError:
            events.put_nowait("cancelled")
            raise
        events.put_nowait("finished")
        await echo(exchange)

    def refuse(_):
        raise InvalidRequest("no")

    routes = [Route(re.compile("/echo"), in_a_task(echo)), Route(re.compile("/cancel"), in_a_task(hold))]
    routes += [Route(re.compile("/keep"), lambda exchange: exchange.run(hold, to_its_end=True))]
    routes += [Route(re.compile("/refuse"), refuse)]
    admission = Admission(ServerSettings())
    router, listener = Router(routes, None, admission, re.compile("")), socket.create_server(("127.0.0.1", 0))
    server = uvicorn_server.HttpServer(router, [listener], admission)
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
    "name",
    ["on_message_begin", "on_header", "on_headers_complete", "on_body", "on_message_complete", "on_response_complete"],
)
def test_an_overridden_method_still_exists_with_the_same_arguments(name):
    ours, theirs = (inspect.signature(getattr(each, name)) for each in (uvicorn_server._Connection, HttpToolsProtocol))
    assert list(ours.parameters) == list(theirs.parameters)


def test_our_cycle_has_every_attribute_that_uvicorn_reads_from_one():
    sources = [inspect.getsource(getattr(RequestResponseCycle, name)) for name in ("send", "receive")]
    used = {*re.findall(r"self\.(\w+)", "".join(sources))}
    used |= {*re.findall(r"self\.cycle\.(\w+)", inspect.getsource(HttpToolsProtocol))}
    assert {"response_complete", "default_headers"} <= used
    # The first is set for each request, and the second is read only for uvicorn's own access log.
    assert used - {*dir(uvicorn_server._Cycle)} == {"body", "access_logger"}


@pytest.mark.parametrize("size", [0, 2, 2**14, 2**16 + 1, 2**21 + 1])
@pytest.mark.parametrize(
    ("path", "header", "version"),
    [
        ("/echo", "x: y", "1.1"),
        ("/echo/?a=1", "content-encoding: identity", "1.1"),
        ("/echo", "connection: close", "1.1"),
        ("/echo", "x: y", "1.0"),
    ],
)
async def test_a_body_of_any_size_comes_back(size, path, header, version):
    async with connected() as (_, reader, writer, *_):
        writer.write(request(path, header, body=(body := random.Random(size).randbytes(size)), version=version))
        head, content = await reply(reader)
        assert content == body
        assert (b"connection: close" in head) == ("close" in header or version == "1.0")


async def test_requests_behind_an_unanswered_one_wait_their_turn():
    async with connected() as (_, reader, writer, events, release):
        writer.write(request("/keep", body=b"first") + request("/refuse") * 1200 + request(body=b"last"))
        assert await events.get() == "started"
        release.set()
        assert [(await reply(reader))[1] for _ in range(1202)] == [b"first", *[b'{"error":"no"}'] * 1200, b"last"]


@pytest.mark.parametrize(("path", "ending"), [("/cancel", "cancelled"), ("/keep", "finished")])
async def test_a_route_is_cancelled_when_its_client_leaves_unless_it_says_otherwise(path, ending):
    async with connected() as (server, _, writer, events, release):
        writer.write(request(path))
        assert await events.get() == "started"
        writer.close()
        while server._state.connections:
            await asyncio.sleep(0)
        release.set()
        assert await events.get() == ending


async def test_draining_and_stopping_let_a_running_request_finish_and_then_close():
    async with connected() as (server, reader, writer, events, release):
        writer.write(request("/cancel"))
        assert await events.get() == "started"
        server.drain()
        stopping = asyncio.create_task(server.stop())
        await asyncio.sleep(0)
        release.set()
        assert b"connection: close" in (await reply(reader))[0]
        assert await reader.read() == b""
        await stopping
