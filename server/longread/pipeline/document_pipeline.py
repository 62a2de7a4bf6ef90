"""Run the page groups of one document concurrently, and deliver the finished pages to the caller."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import replace
from functools import partial
from typing import IO

from longread.common.formats import FormatName
from longread.common.result import Document, Page, Usage
from longread.documents.page_data import PageSummary
from longread.exporters.document_assembly import assemble_document
from longread.pipeline.context import PipelineContext
from longread.pipeline.page_finalization import finalize_page
from longread.pipeline.page_group import FinalizePage, FirstTokenReceived, RetryPage, process_page_group
from longread.pipeline.page_grouping import PagesPerPass, plan_page_groups
from longread.runtime.document_tasks import DocumentTaskGroup
from longread.scheduling.request_limiter import RequestPermit

# Page groups that may be started but not yet consumed. Above 1, so that one slow page does not idle the other permits.
_LOOKAHEAD_GROUPS_PER_PERMIT = 4


class DocumentPipeline:
    """The OCR of one document, which starts on construction. Iterate once to get the pages in requested order.

    Page groups run concurrently, a bounded number ahead of the caller. The owner must call `cancel_tasks` at the end.
    """

    def __init__(self, context: PipelineContext, page_numbers: Sequence[int], pages_per_pass: PagesPerPass) -> None:
        self.model_name = context.services.model.name
        self.page_count = len(page_numbers)
        self.usage = Usage()
        self._context = context
        self._services = context.services
        self._page_numbers = page_numbers
        self._start_time = time.perf_counter()
        self._finished_pages: asyncio.Queue[Page | BaseException] = asyncio.Queue()
        self._lookahead = asyncio.Semaphore(_LOOKAHEAD_GROUPS_PER_PERMIT * self._services.request_limiter.max_permits)
        self._group_last_page_numbers: set[int] = set()
        self._tasks = DocumentTaskGroup(self._services, self._finished_pages.put_nowait)
        # Completes when the last page group has acquired its permit.
        self.launch_task = self._tasks.spawn_task(self._launch_page_groups(pages_per_pass))

    async def __aiter__(self) -> AsyncIterator[Page]:
        buffered_pages: dict[int, Page] = {}
        for page_number in self._page_numbers:
            while page_number not in buffered_pages:
                page = await self._receive_page()
                buffered_pages[page.number] = page
            yield self._mark_consumed(buffered_pages.pop(page_number))
        await self._tasks.join_tasks()  # A page group reports its usage after its last page.

    async def iter_pages_as_completed(self) -> AsyncIterator[Page]:
        """Yield the pages in order of completion. Use this instead of iterating over the pipeline itself."""
        for _ in self._page_numbers:
            yield self._mark_consumed(await self._receive_page())
        await self._tasks.join_tasks()

    async def collect_document(self, on_page: Callable[[Page], object] = lambda _: None) -> Document:
        """Consume all pages in order, calling `on_page` for each, and return the assembled document."""
        pages = []
        async for page in self:
            pages.append(page)
            on_page(page)
        with self._services.metrics.time_stage("output"):
            return await self._services.offload(assemble_document, self.model_name, pages, self.usage)

    async def export(self, document: Document, format: FormatName) -> IO[bytes]:
        """Return a file with `document` in `format`, reusing the input document that this pipeline has open."""
        return await self._services.exporter.export(document, format, lambda: nullcontext(self._context.input_document))

    async def cancel_tasks(self) -> None:
        """Cancel all unfinished work and wait for it to end."""
        await self._tasks.cancel_tasks()

    async def _receive_page(self) -> Page:
        """Wait for the next finished page, or raise the exception of a failed task."""
        page_or_error = await self._finished_pages.get()
        if isinstance(page_or_error, BaseException):
            raise page_or_error
        return page_or_error

    def _mark_consumed(self, page: Page) -> Page:
        """Return `page`, after releasing a lookahead slot if it ends its group and timing it if it is the first."""
        if page.number in self._group_last_page_numbers:
            self._group_last_page_numbers.remove(page.number)
            self._lookahead.release()
        if page.number == self._page_numbers[0]:
            self._services.metrics.time_to_first_page.observe(time.perf_counter() - self._context.start_time)
        return page

    async def _launch_page_groups(self, pages_per_pass: PagesPerPass) -> None:
        """Start a task for each page group, once it has a lookahead slot and a request permit."""
        groups = plan_page_groups(self._context.processor, self._page_numbers, pages_per_pass, self._summarize_pages)
        async for page_numbers in groups:
            await self._lookahead.acquire()
            self._group_last_page_numbers.add(page_numbers[-1])
            await self._tasks.spawn_task_with_permit(partial(self._run_page_group, page_numbers))

    async def _summarize_pages(self, page_numbers: Sequence[int]) -> Sequence[PageSummary]:
        multi_page_config = self._context.processor.multi_page_config
        assert multi_page_config, "Pages are summarized only for a model with a multi_page_config."
        with self._services.metrics.time_stage("survey"):
            return await self._services.worker_pool.summarize_pages(
                self._context.input_document, page_numbers, multi_page_config.image_processor
            )

    async def _run_page_group(self, page_numbers: Sequence[int], permit: RequestPermit) -> None:
        """Process one page group and dispatch its events. Retries and finalizations wait for permits of their own."""
        async with aclosing(process_page_group(self._context, page_numbers)) as events:
            async for event in events:
                match event:
                    case FirstTokenReceived():
                        permit.release_staging_slot()
                    case Page():
                        self._publish_page(event)
                    case RetryPage(page_number):
                        retry = partial(self._run_page_group, [page_number])
                        self._tasks.spawn_task(self._tasks.spawn_task_with_permit(retry))
                    case FinalizePage():
                        finalization = partial(self._run_finalization, event)
                        self._tasks.spawn_task(self._tasks.spawn_task_with_permit(finalization))
                    case Usage():
                        self._add_usage(event)
        self._add_usage(Usage())  # Updates the elapsed time.

    async def _run_finalization(self, event: FinalizePage, permit: RequestPermit) -> None:
        """Finalize the page of `event` and publish its result."""

        def record_usage(usage: Usage) -> None:
            """Add a finished repair request's `usage`, and release the staging slot, which bounds images in memory."""
            permit.release_staging_slot()
            self._add_usage(usage)

        self._publish_page(await finalize_page(self._context, event.page_number, event.validation, record_usage))
        self._add_usage(Usage())  # Updates the elapsed time.

    def _publish_page(self, page: Page) -> None:
        """Release the quota of `page`, count it in the metrics and queue it for the caller."""
        self._context.reservation.release_page()
        self._services.metrics.finished_pages.labels(page.status).inc()
        self._finished_pages.put_nowait(page)

    def _add_usage(self, usage: Usage) -> None:
        """Add `usage` to the total, and set the total's `seconds` to the time since construction."""
        self.usage = replace(self.usage + usage, seconds=round(time.perf_counter() - self._start_time, 3))
