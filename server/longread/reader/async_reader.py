"""The asynchronous reader, which the CLI, the Python API and the HTTP routes all call."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Container
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from longread.chat.generation import AttachedDocument, ChatGeneration
from longread.chat.request import ChatInput
from longread.common.metrics import Metrics
from longread.common.offload import ThreadOffloader
from longread.common.settings import Settings
from longread.common.spooling import FileInput, spool_to_disk
from longread.common.temp_directories import remove_stale_temp_directories
from longread.documents.input_document import InputDocument
from longread.documents.page_range import PageRange, PageSelection
from longread.pipeline import page_grouping
from longread.pipeline.context import PipelineContext
from longread.pipeline.document_pipeline import DocumentPipeline
from longread.runtime import model_resolution
from longread.runtime.export import DocumentExporter
from longread.runtime.services import LoadedModel, Services
from longread.sample.verification import require_verified_model
from longread.scheduling.page_quota import PageQuota
from longread.scheduling.request_limiter import RequestLimiter
from longread.workers.pool import RenderPool
from longread_backends.host_resources import get_usable_cpu_count
from longread_backends.protocol.backend import BackendStats

_RENDER_AHEAD_PERMIT_COUNT = 2  # page groups beyond those that the backend can run at once
_MIN_RENDER_WORKERS = 2
_MAX_RENDER_WORKERS = 16


class AsyncReader:
    """Owns the model, the worker pool and the metrics. The model is loaded on first use."""

    def __init__(
        self,
        settings: Settings,
        find_model: Callable[[Settings], LoadedModel] = model_resolution.find_model,
        page_quota: PageQuota | None = None,
    ) -> None:
        remove_stale_temp_directories()
        self.page_quota = page_quota or PageQuota()
        self.metrics = Metrics()
        self.offload = ThreadOffloader()
        self._find_model = partial(find_model, settings)
        worker_count = min(_MAX_RENDER_WORKERS, max(_MIN_RENDER_WORKERS, get_usable_cpu_count() // 2))
        self.worker_pool = RenderPool(worker_count, settings.render_seconds)
        self.exporter = DocumentExporter(self.worker_pool, self.offload)
        self._load_task: asyncio.Task[Services] | None = None
        self._model: LoadedModel | None = None
        self._services: Services | None = None  # once the model is loaded and, if need be, verified

    @property
    def is_ready(self) -> bool:
        return self._services is not None and self._services.model.backend.is_healthy()

    @property
    def is_backend_down(self) -> bool:
        """Whether the backend has been ready and is now unhealthy."""
        return self._services is not None and not self.is_ready

    async def wait_until_ready(self) -> None:
        while not self.is_ready:  # noqa: ASYNC110 - a backend has no event for it
            await asyncio.sleep(0.25)

    def get_backend_stats(self) -> BackendStats:
        return self._model.backend.get_stats() if self._model else BackendStats()

    async def load_model(self) -> Services:
        """Load the model once, or again after a failure. Cancelling one caller does not cancel it for the others."""
        if self._load_task is None or (self._load_task.done() and self._load_task.exception()):
            self._load_task = asyncio.create_task(self._start_services())
        return await asyncio.shield(self._load_task)

    @asynccontextmanager
    async def open_pipeline(
        self,
        file: FileInput,
        *,
        pages: PageSelection | PageRange = None,
        password: str | None = None,
        pages_per_pass: int | str = "auto",
        draft: bool = True,
        figures: bool = False,
        raw_max_tokens_per_page: int | None = None,
        owner: str = "",
        skip_page_numbers: Container[int] = (),
        page_quota: PageQuota | None = None,
    ) -> AsyncIterator[DocumentPipeline]:
        """Start reading `file`, and yield its pipeline. Leaving the context cancels the unfinished pages.

        An invalid file is rejected before the model is awaited. `raw_max_tokens_per_page` returns the unrepaired
        output, limited to that length. `owner` salts the prefix cache. `skip_page_numbers` are pages that an earlier
        run finished. `page_quota` replaces the reader's, for work that has its own queue.
        """
        page_range = pages if isinstance(pages, PageRange) else PageRange.from_selection(pages)
        page_group_size = page_grouping.parse_pages_per_pass(pages_per_pass)
        start_time = time.perf_counter()
        async with AsyncExitStack() as stack:
            reservation = stack.enter_context((page_quota or self.page_quota).open_reservation())
            input_document, page_count = await self._open_and_count_pages(file, password, stack)
            page_numbers = [
                number for number in page_range.resolve_page_numbers(page_count) if number not in skip_page_numbers
            ]
            reservation.reserve_pages(len(page_numbers))
            context = PipelineContext(
                await self.load_model(),
                input_document,
                reservation,
                owner,
                draft,
                figures,
                raw_max_tokens_per_page,
                start_time,
            )
            pipeline = DocumentPipeline(context, page_numbers, page_group_size)
            stack.push_async_callback(pipeline.cancel_tasks)
            yield pipeline

    @asynccontextmanager
    async def open_chat(
        self, chat_input: ChatInput, *, pages: PageSelection = None, password: str | None = None
    ) -> AsyncIterator[ChatGeneration]:
        """Start a raw, unvalidated completion of `chat_input`. `pages` and `password` apply to each attached file."""

        async def attach_file(file: FileInput) -> AttachedDocument:
            input_document, page_count = await self._open_and_count_pages(file, password, stack)
            return input_document, page_range.resolve_page_numbers(page_count)

        page_range = PageRange.from_selection(pages)
        async with AsyncExitStack() as stack:
            reservation = stack.enter_context(self.page_quota.open_reservation())
            attachments_by_message = [
                [await attach_file(file) for file in message.files] for message in chat_input.messages
            ]
            generation = ChatGeneration(await self.load_model(), chat_input, attachments_by_message, reservation)
            stack.push_async_callback(generation.cancel_tasks)
            yield generation

    async def aclose(self) -> None:
        if self._load_task:
            self._load_task.cancel()
            await asyncio.gather(self._load_task, return_exceptions=True)
        if self._model:
            await self._model.backend.aclose()
        await self.worker_pool.aclose()
        self.offload.close()

    @asynccontextmanager
    async def open_input_document(self, file: FileInput, password: str | None) -> AsyncIterator[InputDocument]:
        """Yield `file` as a document that workers can open by path. On exit the workers close it."""
        async with AsyncExitStack() as stack:
            input_document = InputDocument(
                await spool_to_disk(file, stack), None if password is None else str(password)
            )
            stack.callback(self.worker_pool.release_document, input_document)
            yield input_document

    async def _open_and_count_pages(
        self, file: FileInput, password: str | None, stack: AsyncExitStack
    ) -> tuple[InputDocument, int]:
        """Return `file` as an input document that lasts until `stack` closes, and its page count."""
        with self.metrics.time_stage("open"):
            input_document = await stack.enter_async_context(self.open_input_document(file, password))
            return input_document, await self.worker_pool.count_pages(input_document)

    async def _start_services(self) -> Services:
        """Resolve the model, start its backend, and verify it on the built-in sample if it needs that."""
        # On the loop's own thread, so that Ctrl-C stops a download. A server resolves its model before it listens.
        self._model = model = self._find_model()
        self.metrics.model_info.info({"model_name": model.name})
        request_limiter = RequestLimiter(await model.backend.start() + _RENDER_AHEAD_PERMIT_COUNT)
        services = Services(model, request_limiter, self.worker_pool, self.offload, self.metrics, self.exporter)
        if model.needs_verification:
            try:
                await require_verified_model(services)
            except Exception:
                await model.backend.aclose()  # the next `load_model` starts another
                self._model = None
                raise
        self._services = services
        return services
