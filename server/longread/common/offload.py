"""Run CPU-bound functions off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context


class ThreadOffloader:
    """Runs functions on a single thread, since each further thread would contend with the event loop for the GIL."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "longread")

    async def __call__[T, *Arguments](self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        context = copy_context()  # for the request's id in the log
        return await asyncio.get_running_loop().run_in_executor(
            self._executor, lambda: context.run(function, *arguments)
        )

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
