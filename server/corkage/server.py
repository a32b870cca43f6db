"""The server as a library."""

import asyncio
import atexit
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Self

import uvloop

from corkage.api.transport.sockets import reachable
from corkage.app import Application
from corkage.config.flags import settings_from_keywords

_LOOPBACK_AND_FREE_PORTS = {
    "rest_bind_address": "127.0.0.1",
    "grpc_bind_address": "127.0.0.1",
    "rest_port": 0,
    "port": 0,
}


class Server:
    """A server within this process, for tests and notebooks. Its keywords are the command line's flags.

        with corkage.Server(model_name="iris", model_path="iris.onnx") as server:
            Client(server.url).infer("iris", rows)

    It listens on loopback and on free ports unless told otherwise, and `port=None` or `rest_port=None` turns a
    protocol off. It runs on a thread of its own, so blocking clients can call it, even within `async with`.
    """

    def __init__(self, **flags: Any) -> None:
        """Raises ConfigError for a keyword that is unknown or has a wrong value."""
        plain = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in flags.items()}
        self._settings, self._model = settings_from_keywords(_LOOPBACK_AND_FREE_PORTS | plain)
        self._thread: threading.Thread | None = None
        self._urls: list[str] = []

    @property
    def url(self) -> str:
        """The address of the REST port, such as `http://127.0.0.1:41873`."""
        return self._url("http")

    @property
    def grpc_url(self) -> str:
        """The address of the gRPC port, such as `grpc://127.0.0.1:41874`."""
        return self._url("grpc")

    def start(self) -> Self:
        """Returns once the server is ready. Raises ConfigError, or LoadError if its one model cannot be loaded."""
        with self._starting() as ready:
            self._urls = ready.result()
        return self

    def stop(self) -> None:
        """Lets accepted requests finish, closes the ports and frees the models."""
        thread, self._thread, self._urls = self._thread, None, []
        if thread:
            atexit.unregister(self.stop)
            self._stop_requested.set_result(None)
            thread.join()

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        with self._starting() as ready:
            self._urls = await asyncio.wrap_future(ready)
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.stop)

    @contextmanager
    def _starting(self) -> Iterator[Future[list[str]]]:
        if self._thread:
            raise RuntimeError("The server is running already")
        ready: Future[list[str]] = Future()
        ready.set_running_or_notify_cancel()
        self._stop_requested: Future[None] = Future()
        self._thread = threading.Thread(target=self._run, args=[ready], name="corkage", daemon=True)
        self._thread.start()
        atexit.register(self.stop)
        try:
            yield ready
        except BaseException:
            self.stop()
            raise

    def _run(self, ready: Future[list[str]]) -> None:
        async def run() -> None:
            application = Application(self._settings, self._model)
            asyncio.wrap_future(self._stop_requested).add_done_callback(lambda _: application.stop())
            await application.run(lambda: ready.set_result(application.urls), waits_for_repairs=False)

        try:
            uvloop.run(run())
            if not ready.done():
                raise RuntimeError("The server was stopped before it was ready")
        except Exception as error:
            if ready.done():
                raise
            ready.set_exception(error)

    def _url(self, scheme: str) -> str:
        for url in self._urls:
            if url.startswith(scheme):
                return reachable(url)
        raise RuntimeError(f"The server {'has no such port' if self._urls else 'is not running'}")
