"""Limit how many documents of a queue or a directory are open at once."""

import asyncio
from collections.abc import Callable

_SLOT_COUNT = 8


class DocumentLimiter:
    """A document holds its slot until its last page group has a request permit.

    So a few long documents are open at a time, or as many short ones as fill the engine.
    """

    def __init__(self) -> None:
        self._semaphore = asyncio.Semaphore(_SLOT_COUNT)

    async def acquire_slot(self) -> Callable[[], None]:
        """Wait for a free slot, and return an idempotent function that releases it."""
        await self._semaphore.acquire()
        is_released = False

        def release_slot() -> None:
            nonlocal is_released
            if not is_released:
                is_released = True
                self._semaphore.release()

        return release_slot
