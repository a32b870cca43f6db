"""Cancels the work of a client that has disconnected.

ASGI tells of a disconnection only to a task that waits for it, and most requests are answered sooner than such a task
could be started. So one timer looks at what is still unanswered, and starts a watcher for just those.
"""

import asyncio
from typing import Any

from starlette.types import Receive

_SWEEP_SECONDS = 0.01

Task = asyncio.Task[Any]


class Departures:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._fresh: dict[Task, Receive] = {}
        self._seen_once: dict[Task, Receive] = {}
        self._watchers: dict[Task, Task] = {}
        self._sweeping = False

    def watch(self, receive: Receive) -> Task:
        """From now until `forget`, the current task is cancelled if its client leaves."""
        task = asyncio.current_task(self._loop)
        assert task
        self._fresh[task] = receive
        if not self._sweeping:
            self._sweeping = True
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)
        return task

    def forget(self, task: Task) -> bool:
        """Tells whether the client has left."""
        if self._fresh.pop(task, None) or self._seen_once.pop(task, None):
            return False
        return not self._watchers.pop(task).cancel()

    def _sweep(self) -> None:
        for task, receive in self._seen_once.items():
            self._watchers[task] = asyncio.create_task(_cancel_on_disconnect(task, receive))
        self._seen_once, self._fresh = self._fresh, {}
        self._sweeping = bool(self._seen_once)
        if self._sweeping:
            self._loop.call_later(_SWEEP_SECONDS, self._sweep)


async def _cancel_on_disconnect(task: Task, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    task.cancel()
