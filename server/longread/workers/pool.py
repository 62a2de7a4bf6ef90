"""The pool of render worker processes, which start on demand and are replaced after a timeout or a crash."""

import asyncio
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

from longread.common.errors import InputError
from longread.documents.input_document import InputDocument
from longread.documents.page_data import PageSummary, RenderedPage
from longread.workers.messages import CountPages, ReleaseDocument, RenderPage, RenderWorkerRequest, SummarizePage
from longread_backends.ipc.worker_process import WorkerProcess
from longread_backends.models.image_processor import ImageProcessor

_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    # Otherwise glibc and Pillow return each page's bitmaps to the system, and the next page faults them in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),  # bytes; A4 at 300 dpi takes 26 MB
    "MALLOC_TOP_PAD_": str(2**26),
    "PILLOW_BLOCKS_MAX": "3",
}
# How long a worker may continue a cancelled request before it is killed. Starting a replacement takes longer.
_CANCELLATION_GRACE_SECONDS = 0.5
_MAX_CACHED_PAGE_COUNT = 64  # pages that `summarize_pages` has rendered and `render_pages` has not yet returned
_MAX_ATTEMPT_COUNT = 2  # A worker may die for reasons unrelated to the request, such as memory exhaustion.


class RenderPool:
    """Runs requests in at most `worker_count` processes, each attempt limited to `timeout_seconds`."""

    def __init__(self, worker_count: int, timeout_seconds: float) -> None:
        self._worker_count = worker_count
        self._timeout_seconds = timeout_seconds
        self._worker_permits = asyncio.Semaphore(worker_count)
        self._idle_workers: list[WorkerProcess] = []
        self._workers_by_task: dict[asyncio.Task[Any], WorkerProcess | None] = {}  # None until the task has a worker
        # The key is (document id, page number).
        self._page_cache: dict[tuple[UUID, int], tuple[ImageProcessor, RenderedPage]] = {}

    async def count_pages(self, input_document: InputDocument) -> int:
        """Return the document's page count. Raise InputError if it cannot be opened or has no pages."""
        page_count: int = await self.execute_request(CountPages(input_document))
        return page_count

    async def summarize_pages(
        self, input_document: InputDocument, page_numbers: Sequence[int], image_processor: ImageProcessor
    ) -> list[PageSummary]:
        """Return a summary for each of `page_numbers`, and cache the pages that this renders for `render_pages`.

        A page that fails gets the default summary; `render_pages` reports its error.
        """
        summaries = []
        responses = await self.execute_requests(
            SummarizePage(input_document, page_number, image_processor) for page_number in page_numbers
        )
        for page_number, response in zip(page_numbers, responses, strict=True):
            summary, page = (PageSummary(), None) if isinstance(response, InputError) else response
            if page and len(self._page_cache) < _MAX_CACHED_PAGE_COUNT:
                self._page_cache[input_document.id, page_number] = image_processor, page
            summaries.append(summary)
        return summaries

    async def render_pages(
        self, input_document: InputDocument, page_numbers: Sequence[int], image_processor: ImageProcessor
    ) -> list[RenderedPage | InputError]:
        """Return the rendered page or its error for each of `page_numbers`.

        Their cache entries are removed, and are used if they were rendered for the same `image_processor`.
        """
        cache_entries = {
            page_number: self._page_cache.pop((input_document.id, page_number), None) for page_number in page_numbers
        }
        pages = {
            page_number: entry[1]
            for page_number, entry in cache_entries.items()
            if entry and entry[0] == image_processor
        }
        missing_page_numbers = [page_number for page_number in page_numbers if page_number not in pages]
        responses = await self.execute_requests(
            RenderPage(input_document, page_number, image_processor) for page_number in missing_page_numbers
        )
        pages |= zip(missing_page_numbers, responses, strict=True)
        return [pages[page_number] for page_number in page_numbers]

    def release_document(self, input_document: InputDocument) -> None:
        """Drop the cached pages of `input_document`, and tell every worker to close it."""
        self._page_cache = {key: entry for key, entry in self._page_cache.items() if key[0] != input_document.id}
        for worker in filter(None, [*self._idle_workers, *self._workers_by_task.values()]):
            worker.send_message(ReleaseDocument(input_document.id))

    async def aclose(self) -> None:
        """Cancel the running requests and kill all workers."""
        for task in self._workers_by_task:
            task.cancel()
        await asyncio.gather(*self._workers_by_task, return_exceptions=True)
        while self._idle_workers:
            await self._idle_workers.pop().kill_process_group()

    async def execute_requests(self, requests: Iterable[RenderWorkerRequest]) -> list[Any]:
        """Return the response or the InputError for each of `requests`, in order.

        At most `worker_count` + 1 are submitted at a time, so that the requests of other documents are interleaved.
        """
        submission_permits = asyncio.Semaphore(self._worker_count + 1)

        async def submit_with_permit(request: RenderWorkerRequest) -> Any:
            async with submission_permits:
                return await self._submit_request(request)

        return await asyncio.gather(*map(submit_with_permit, requests))

    async def execute_request(self, request: RenderWorkerRequest) -> Any:
        """Return the response to `request`. Raise InputError if it fails, times out or crashes its workers."""
        response = await self._submit_request(request)
        if isinstance(response, InputError):
            raise response
        return response

    async def _submit_request(self, request: RenderWorkerRequest) -> Any:
        """Wait for a worker permit, and return the response to `request` or an InputError.

        If the caller is cancelled, the request has `_CANCELLATION_GRACE_SECONDS` to finish and so keep its worker.
        """
        await self._worker_permits.acquire()
        task = asyncio.create_task(self._send_with_retry(request))
        self._workers_by_task[task] = None
        task.add_done_callback(self._release_permit)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            asyncio.get_running_loop().call_later(_CANCELLATION_GRACE_SECONDS, task.cancel)
            raise

    def _release_permit(self, task: asyncio.Task[Any]) -> None:
        del self._workers_by_task[task]
        self._worker_permits.release()

    async def _send_with_retry(self, request: RenderWorkerRequest) -> Any:
        """Return the response to `request`, retrying if the worker dies. A timeout or a last crash is an InputError."""
        try:
            for _ in range(_MAX_ATTEMPT_COUNT):
                with suppress(EOFError):
                    return await self._send_request(request)
        except TimeoutError:
            return InputError(f"Rendering did not finish in {self._timeout_seconds:g} seconds.")
        return InputError("Rendering crashed; the file may be damaged.")

    async def _send_request(self, request: RenderWorkerRequest) -> Any:
        """Return one worker's response to `request`. Raise EOFError if it dies, and TimeoutError if it is too slow."""
        worker = await self._acquire_worker()
        task = asyncio.current_task()
        assert task
        self._workers_by_task[task] = worker
        try:
            async with asyncio.timeout(self._timeout_seconds):
                worker.send_message(request)
                response = await worker.receive_message()
        except BaseException:  # This includes cancellation, or the next request would receive this response.
            await worker.kill_process_group()
            raise
        self._idle_workers.append(worker)
        return response

    async def _acquire_worker(self) -> WorkerProcess:
        """Return a live idle worker, or start a new one and send it the timeout."""
        while self._idle_workers:
            worker = self._idle_workers.pop()
            if worker.is_alive:
                return worker
            await worker.kill_process_group()
        worker = await WorkerProcess.start("longread.workers.process", _WORKER_ENVIRONMENT)
        worker.send_message(self._timeout_seconds)
        return worker
