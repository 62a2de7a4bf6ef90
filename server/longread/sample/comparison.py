"""Run OCR on the sample without repair, and compare the output with the words of its text layer."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from pathlib import Path

from longread.common.metrics import Metrics
from longread.common.result import Document
from longread.documents.input_document import InputDocument
from longread.pipeline.context import PipelineContext
from longread.pipeline.document_pipeline import DocumentPipeline
from longread.pipeline.page_grouping import PagesPerPass
from longread.pipeline.page_matching import extract_block_words
from longread.runtime.services import Services
from longread.scheduling.page_quota import PageQuota
from longread.workers.messages import RenderRawPage
from longread_backends.layout.text_lines import to_plain_text
from longread_backends.layout.text_normalization import split_words
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationChunk, GenerationRequest

_SAMPLE_PATH = Path(__file__).with_name("sample.pdf")
_PAGE_NUMBERS = (1, 2)
_MAX_TOKENS_PER_PAGE = 2000  # Several times what a page needs; incorrect weights may never emit a stop token.
_MIN_WORD_AGREEMENT = 0.95  # Below 1, since a formula has several valid transcriptions.


@dataclass(frozen=True)
class SampleComparison:
    """The OCR result of the sample in one grouping mode, and its agreement with the text layer."""

    mode: str  # For messages, such as "page by page".
    document: Document
    word_agreements: Sequence[float]  # For each page, from 0 to 1.

    def describe_failure(self) -> str | None:
        """Return the first reason why the output is wrong, as a clause, or None if it is right."""
        usage = self.document.usage
        for page, agreement in zip(self.document.pages, self.word_agreements, strict=True):
            if agreement < _MIN_WORD_AGREEMENT:
                counts = f"{agreement:.1%} of the words of page {page.number} agree, and {_MIN_WORD_AGREEMENT:.0%} must"
                return f"read {self.mode}, {counts}"
        if usage.reread_pages:
            return f"read {self.mode}, {usage.reread_pages} of its pages were read again alone"
        if usage.completion_tokens >= _MAX_TOKENS_PER_PAGE * len(_PAGE_NUMBERS):
            return f"read {self.mode}, the model did not stop within {_MAX_TOKENS_PER_PAGE} tokens a page"
        return None


@dataclass(frozen=True)
class _ErrorRecordingServices(Services):
    """Services that record backend errors, which the result would hide because a failed page group is retried."""

    backend_errors: list[BackendError] = field(default_factory=list)

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[GenerationChunk, None]:
        try:
            async with aclosing(super().generate(request)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except BackendError as error:
            self.backend_errors.append(error)
            raise


async def compare_with_sample(services: Services) -> AsyncIterator[SampleComparison]:
    """Yield a comparison for single pages and, if the model takes page groups, one for its other image mode.

    Raises BackendError if a request or a page fails, which says nothing about the model's accuracy.
    """
    input_document = InputDocument(_SAMPLE_PATH, None)
    modes: dict[str, PagesPerPass] = {"page by page": 1}
    if services.model.processor.multi_page_config:
        modes["in one pass"] = "all"
    try:
        expected_words_by_page = [
            await _extract_expected_words(services, input_document, page_number) for page_number in _PAGE_NUMBERS
        ]
        for mode, pages_per_pass in modes.items():
            document = await _recognize_sample(services, input_document, pages_per_pass)
            agreements = [
                SequenceMatcher(None, expected_words, extract_block_words(page.blocks), autojunk=False).ratio()
                for page, expected_words in zip(document.pages, expected_words_by_page, strict=True)
            ]
            yield SampleComparison(mode, document, agreements)
    finally:
        services.worker_pool.release_document(input_document)


async def _extract_expected_words(services: Services, input_document: InputDocument, page_number: int) -> list[str]:
    rendered_page = await services.worker_pool.execute_request(
        RenderRawPage(input_document, page_number, services.model.processor.image_processor)
    )
    return split_words(to_plain_text(rendered_page.text_layer))


async def _recognize_sample(
    services: Services, input_document: InputDocument, pages_per_pass: PagesPerPass
) -> Document:
    """Return the sample's result without repair. Raise `BackendError` if any request or page fails."""
    # Separate metrics keep the sample out of the server's traffic counters.
    recording_services = _ErrorRecordingServices(**vars(replace(services, metrics=Metrics())))
    with PageQuota().open_reservation() as reservation:
        reservation.reserve_pages(len(_PAGE_NUMBERS))
        context = PipelineContext(
            recording_services,
            input_document,
            reservation,
            owner="",
            use_draft=True,
            embed_figures=False,
            raw_max_tokens_per_page=_MAX_TOKENS_PER_PAGE,
            start_time=time.perf_counter(),
        )
        pipeline = DocumentPipeline(context, _PAGE_NUMBERS, pages_per_pass)
        try:
            document = await pipeline.collect_document()
        finally:
            await pipeline.cancel_tasks()
    page_failures = [page.reason for page in document.pages if page.status == "failed"]
    failures = [*recording_services.backend_errors, *page_failures]
    if failures:
        raise BackendError(f"The built-in sample could not be read. {failures[0]}")
    return document
