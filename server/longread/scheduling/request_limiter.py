"""Limit the page groups that are being rendered or generated, over all documents."""

import asyncio

_MAX_STAGED_REQUESTS = 12  # page groups whose pixels are in memory, from rendering until their first token


class RequestPermit:
    """The right to run one model request. Until its first token it also holds a staging slot, which bounds memory."""

    def __init__(self, running_semaphore: asyncio.Semaphore, staging_semaphore: asyncio.Semaphore) -> None:
        self._running_semaphore = running_semaphore
        self._staging_semaphore = staging_semaphore
        self._is_staging_slot_released = False

    def release_staging_slot(self) -> None:
        """Release the staging slot, unless that is already done."""
        if not self._is_staging_slot_released:
            self._is_staging_slot_released = True
            self._staging_semaphore.release()

    def release_permit(self) -> None:
        self.release_staging_slot()
        self._running_semaphore.release()


class RequestLimiter:
    """Grants permits in FIFO order.

    A document waits for one permit at a time, so documents are served round-robin, and a short one does not wait for a
    long one to end.
    """

    def __init__(self, max_permits: int) -> None:
        self.max_permits = max_permits
        self._running_semaphore = asyncio.Semaphore(max_permits)
        self._staging_semaphore = asyncio.Semaphore(_MAX_STAGED_REQUESTS)

    async def acquire_permit(self) -> RequestPermit:
        """Wait for a running slot and then a staging slot, and return the permit that holds both."""
        await self._running_semaphore.acquire()
        try:
            await self._staging_semaphore.acquire()
        except asyncio.CancelledError:
            self._running_semaphore.release()
            raise
        return RequestPermit(self._running_semaphore, self._staging_semaphore)
