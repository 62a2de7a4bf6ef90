"""Export a job's results: the document in any output format, and each page as an image or as HTML."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO

from longread.common.errors import InputError
from longread.common.formats import FormatName
from longread.common.result import Page
from longread.documents.input_document import InputDocument
from longread.exporters.document_assembly import assemble_document
from longread.exporters.html import render_page_html
from longread.exporters.json import parse_page_json
from longread.jobs.file_cache import JobFileCache
from longread.jobs.job import Job
from longread.jobs.store import ORIGINAL_FILE_KEY, JobStore
from longread.reader.async_reader import AsyncReader
from longread.workers.messages import RenderPreview
from longread_backends.models.image_processor import scale_to_longest_edge

_PREVIEW_LONGEST_EDGE_PIXELS = 1600


@dataclass(frozen=True)
class JobResultExporter:
    """Builds results from a job's stored pages. `password` is used only where the original file must be opened."""

    job_store: JobStore
    file_cache: JobFileCache
    reader: AsyncReader

    async def export_document(self, job: Job, format: FormatName, password: str | None) -> IO[bytes]:
        """Return a file with the finished pages of `job` in `format`. The caller closes it.

        If the job is done and has a stored export in `format`, return that.
        """
        if job.status == "done" and await self.job_store.has_file(job.id, format):
            async with self.file_cache.acquire_file(job.id, format, delay_eviction=False) as path:
                return path.open("rb")
        serialized_pages = [page_json async for _, page_json in self.job_store.iter_page_events(job.id)]
        pages = await self.reader.offload(
            lambda: sorted(map(parse_page_json, serialized_pages), key=lambda page: page.number)
        )
        document = await self.reader.offload(assemble_document, job.model or "", pages, job.usage)
        return await self.reader.exporter.export(document, format, partial(self._open_original, job, password))

    async def render_page_image(self, job: Job, page_number: int, password: str | None) -> bytes:
        """Return the finished page `page_number` of `job` as a JPEG. Raise `InputError` if the page has no size."""
        page = await self._load_page(job, page_number)
        if not page.width:
            raise InputError(page.reason)
        async with self._open_original(job, password) as input_document:
            image_size = scale_to_longest_edge(page.width, page.height, _PREVIEW_LONGEST_EDGE_PIXELS)
            image: bytes = await self.reader.worker_pool.execute_request(
                RenderPreview(input_document, page_number, image_size)
            )
        return image

    async def render_page_html(self, job: Job, page_number: int, password: str | None) -> str:
        """Return the finished page `page_number` of `job` as an HTML fragment with its figure images embedded."""
        open_original = partial(self._open_original, job, password)
        stored_page = await self._load_page(job, page_number)
        (page,) = await self.reader.exporter.embed_figure_images([stored_page], open_original)
        return await self.reader.offload(render_page_html, page)

    async def _load_page(self, job: Job, page_number: int) -> Page:
        """Return the stored page `page_number` of `job`, or raise `NotFoundError` if it is not finished."""
        return parse_page_json(await self.job_store.get_page_json(job.id, page_number))

    @asynccontextmanager
    async def _open_original(self, job: Job, password: str | None) -> AsyncIterator[InputDocument]:
        """Yield the uploaded file of `job`, opened with `password` from the file cache."""
        async with (
            self.file_cache.acquire_file(job.id, ORIGINAL_FILE_KEY, delay_eviction=True) as path,
            self.reader.open_input_document(path, password) as input_document,
        ):
            yield input_document
