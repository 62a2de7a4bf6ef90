"""The tasks that work on one document."""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from longread.runtime.services import Services
from longread.scheduling.request_limiter import RequestPermit


class DocumentTaskGroup:
    """Owns a document's tasks, and passes any exception of theirs to `on_error`."""

    def __init__(self, services: Services, on_error: Callable[[BaseException], None]) -> None:
        self._services = services
        self._on_error = on_error
        self._permit_lock = asyncio.Lock()  # so that a document waits for one permit at a time
        self._tasks: set[asyncio.Task[None]] = set()

    def spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._handle_task_done)
        return task

    async def spawn_task_with_permit(
        self, coroutine_function: Callable[[RequestPermit], Coroutine[Any, Any, None]]
    ) -> None:
        """Wait for a request permit, and spawn `coroutine_function(permit)`, which holds it until it ends."""
        async with self._permit_lock:
            with self._services.metrics.time_stage("wait"):
                permit = await self._services.request_limiter.acquire_permit()
        self.spawn_task(coroutine_function(permit)).add_done_callback(lambda _: permit.release_permit())

    async def join_tasks(self) -> None:
        await asyncio.gather(*self._tasks)

    async def cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)
