"""Process one page group: render it, send its non-blank pages in one request, and validate each page's output."""

import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple

from longread.common.errors import InputError
from longread.common.result import Page, Usage
from longread.documents.page_data import RenderedPage
from longread.pipeline.context import PipelineContext
from longread.pipeline.output_parser import OutputParser, OutputSegment
from longread.pipeline.page_assignment import PageAssigner, PageAssignment
from longread.pipeline.page_finalization import needs_finalization
from longread.pipeline.page_result import build_empty_page_result, build_page_result
from longread.pipeline.requests import build_page_request
from longread.pipeline.text_only_result import build_text_only_page_result
from longread.validation.page_validation import PageValidation
from longread_backends.layout.geometry import Size
from longread_backends.protocol.errors import BackendError, format_redacted_traceback
from longread_backends.protocol.generation import GenerationChunk

logger = logging.getLogger(__name__)

_MAX_SEGMENTS_PER_PAGE = 3  # Abort generation once the segment count exceeds this multiple of the page count.
_VALIDATION_ERROR_REASON = "Longread's own checks failed on this page; the log has the cause."


class RetryPage(NamedTuple):
    """The event for a page that must be processed again in a group of its own."""

    page_number: int


class FirstTokenReceived:
    """The event for the first output chunk: prefill is complete, and the group's images have been freed."""


class FinalizePage(NamedTuple):
    """The event for a page that has output but needs `finalize_page`, which runs under a permit of its own."""

    page_number: int
    validation: PageValidation


type PageGroupEvent = FirstTokenReceived | Page | RetryPage | FinalizePage | Usage


async def process_page_group(
    context: PipelineContext, page_numbers: Sequence[int]
) -> AsyncGenerator[PageGroupEvent, None]:
    """Yield one `Page`, `FinalizePage` or `RetryPage` for each of `page_numbers`, even if a page or the backend fails.

    A group of one page never yields `RetryPage`. If the model is called, the last event is the request's `Usage`.
    """
    nonblank_pages: dict[int, RenderedPage] = {}
    async for page_result in _render_pages(context, page_numbers, nonblank_pages):
        yield page_result
    if len(nonblank_pages) == 1 < len(page_numbers):  # The single-page image mode has a higher resolution.
        yield RetryPage(*nonblank_pages)
    elif nonblank_pages:
        raw_max_tokens = context.raw_max_tokens_per_page
        request = build_page_request(
            context.processor,
            [*nonblank_pages.values()],
            use_draft=context.use_draft,
            max_tokens_per_page=raw_max_tokens,
            token_bans=() if raw_max_tokens else context.processor.get_token_bans(allow_leading_figure=True),
        )
        pages_without_images = {page_number: replace(page, images=()) for page_number, page in nonblank_pages.items()}
        output_handler = _GroupOutputHandler(context, pages_without_images, request.image_size)
        prompt_token_count = len(request.prompt_token_ids)
        chunks = context.generate(request)
        del request, nonblank_pages  # The images are then freed as soon as the backend has sent them.
        async with aclosing(chunks), aclosing(output_handler.iter_events(chunks)) as events:
            async for event in events:
                yield event
        yield output_handler.get_usage(prompt_token_count)


async def _render_pages(
    context: PipelineContext, page_numbers: Sequence[int], nonblank_pages: dict[int, RenderedPage]
) -> AsyncIterator[Page]:
    """Yield the results of blank and unrenderable pages, and store the others in `nonblank_pages` by page number."""
    image_processor = context.processor.get_image_processor(len(page_numbers))
    with context.services.metrics.time_stage("render"):
        pages = await context.services.worker_pool.render_pages(context.input_document, page_numbers, image_processor)
    for page_number, page in zip(page_numbers, pages, strict=True):
        if isinstance(page, InputError):
            yield Page(page_number, 0, 0, "failed", str(page))
        elif page.images:
            nonblank_pages[page_number] = page
        else:
            yield build_empty_page_result(page_number, page, None)


class _GroupOutputHandler:
    """Converts the output stream of one page group into page events, and counts its usage."""

    def __init__(
        self, context: PipelineContext, pages_by_number: dict[int, RenderedPage], image_size: Size | None
    ) -> None:
        self._context = context
        self._page_numbers = [*pages_by_number]
        self._pages = [*pages_by_number.values()]
        self._parser = OutputParser(context.processor, len(self._pages), image_size)
        self._assigner = PageAssigner(self._pages) if len(self._pages) > 1 else None
        self._forward_pass_count = 0  # Estimated as the chunk count until the backend reports it.
        self._segment_count = 0
        self._peak_kv_tokens = 0
        self._retry_count = 0

    async def iter_events(self, chunks: AsyncIterator[GenerationChunk]) -> AsyncGenerator[PageGroupEvent, None]:
        """Consume `chunks` and yield each page's event as soon as it is known.

        After a `BackendError`, a single page fails, while the unassigned pages of a larger group are retried.
        """
        try:
            async for chunk in chunks:
                if not self._forward_pass_count:
                    yield FirstTokenReceived()
                self._forward_pass_count += 1
                if chunk.finish_info:
                    self._forward_pass_count = chunk.finish_info.forward_passes
                    self._peak_kv_tokens = chunk.finish_info.peak_kv_tokens
                for segment in self._parser.parse_chunk(chunk):
                    self._segment_count += 1
                    assignments = self._assigner.add_segment(segment) if self._assigner else [(0, segment)]
                    for event in await self._offload_validation(assignments):
                        yield event
                if self._segment_count > _MAX_SEGMENTS_PER_PAGE * len(self._pages):
                    break
        except BackendError as error:
            if self._assigner is None:
                yield build_empty_page_result(self._page_numbers[0], self._pages[0], str(error))
        if self._assigner:
            for event in await self._offload_validation(self._assigner.assign_remaining_pages()):
                yield event

    def get_usage(self, prompt_token_count: int) -> Usage:
        """Return the usage so far. `prompt_token_count` is included only if the backend has produced output."""
        return Usage(
            prompt_tokens=prompt_token_count if self._forward_pass_count > 0 else 0,
            completion_tokens=len(self._parser.output_token_ids),
            forward_passes=self._forward_pass_count,
            peak_kv_tokens=self._peak_kv_tokens,
            reread_pages=self._retry_count,
        )

    async def _offload_validation(self, assignments: Iterable[PageAssignment]) -> list[PageGroupEvent]:
        """Return an event for each of `assignments`. The iterable is lazy, so assignment also runs off the loop."""

        def collect_events() -> list[PageGroupEvent]:
            with self._context.services.metrics.time_stage("check"):
                return [*self._validate_assignments(assignments)]

        return await self._context.services.offload(collect_events)

    def _validate_assignments(self, assignments: Iterable[PageAssignment]) -> Iterator[PageGroupEvent]:
        for index, segment in assignments:
            page_number = self._page_numbers[index]
            if segment is None:
                self._retry_count += 1
                yield RetryPage(page_number)
            else:
                yield self._validate_page(page_number, self._pages[index], segment)

    def _validate_page(self, page_number: int, page: RenderedPage, segment: OutputSegment) -> Page | FinalizePage:
        """Return the result of `page`, or `FinalizePage` if it needs more work. An exception fails only this page."""
        try:
            if not self._context.processor.supports_bboxes:
                return build_text_only_page_result(page_number, page, segment.blocks, segment.decoding_warnings)
            validation = PageValidation(page, segment.blocks, segment.decoding_warnings)
            if needs_finalization(self._context, validation):
                return FinalizePage(page_number, validation)
            return build_page_result(page_number, validation)
        except Exception as error:
            logger.error("Validation of page %d failed\n%s", page_number, format_redacted_traceback(error))
            return build_empty_page_result(page_number, page, _VALIDATION_ERROR_REASON)
