"""Partition a document's pages into groups, each of which is sent to the model in one request."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Literal

from longread.common.errors import UsageError
from longread.documents.page_data import PageSummary
from longread_backends.models.processor import ModelProcessor

type PagesPerPass = int | Literal["auto", "all"]
type PageSummarizer = Callable[[Sequence[int]], Awaitable[Sequence[PageSummary]]]

# In "auto" mode. Long groups without a trusted text layer fail in ways that the foreground mask cannot detect.
_MAX_SCANNED_PAGES_PER_GROUP = 4
_MAX_INSTRUCTION_TOKENS = 64
_SUMMARY_BATCH_PAGE_COUNT = 16
_MAX_PAGES_PER_PASS_DIGITS = 9

# The linear estimate of a page's output length.
_BASE_OUTPUT_TOKENS = 150
_OUTPUT_TOKENS_PER_WORD = 1.5
_OUTPUT_TOKENS_PER_LINE = 8
_MIN_SCANNED_PAGE_OUTPUT_TOKENS = 1200  # For a page without a trusted text layer.


def parse_pages_per_pass(value: int | str) -> PagesPerPass:
    """Parse "auto", "all" or a positive integer, ignoring case and outer whitespace. Raise `UsageError` otherwise."""
    text = str(value).strip().lower()
    if text in ("auto", "all"):
        return "auto" if text == "auto" else "all"
    if not (text.isdecimal() and len(text) <= _MAX_PAGES_PER_PASS_DIGITS and int(text)):
        raise UsageError("The pages per pass must be auto, all, or a number from 1.")
    return int(text)


def estimate_output_tokens(page_summary: PageSummary) -> int:
    """Return a high estimate of a page's output length. If it is too low, the pages that do not fit are retried."""
    word_tokens = int(_OUTPUT_TOKENS_PER_WORD * page_summary.word_count)
    estimate = _BASE_OUTPUT_TOKENS + word_tokens + _OUTPUT_TOKENS_PER_LINE * page_summary.line_count
    return estimate if page_summary.is_text_layer_trusted else max(estimate, _MIN_SCANNED_PAGE_OUTPUT_TOKENS)


async def plan_page_groups(
    processor: ModelProcessor,
    page_numbers: Sequence[int],
    pages_per_pass: PagesPerPass,
    summarize_pages: PageSummarizer,
) -> AsyncIterator[list[int]]:
    """Yield consecutive slices of `page_numbers`, each with at most `pages_per_pass` non-blank pages.

    A group ends before its prompt and estimated output would exceed `max_model_len`. In "auto" mode, pages with and
    without a trusted text layer never share a group, and groups of the latter are short.
    """
    if processor.multi_page_config is None or pages_per_pass == 1 or len(page_numbers) <= 1:
        for page_number in page_numbers:
            yield [page_number]
        return
    group: list[int] = []
    nonblank_count = 0
    group_tokens = _MAX_INSTRUCTION_TOKENS
    is_group_trusted = False
    async for page_number, summary in _iter_page_summaries(page_numbers, summarize_pages):
        if not summary.is_blank:
            page_tokens = processor.multi_page_config.prompt_tokens_per_page + estimate_output_tokens(summary)
            is_auto_boundary = pages_per_pass == "auto" and (
                summary.is_text_layer_trusted != is_group_trusted
                or (nonblank_count == _MAX_SCANNED_PAGES_PER_GROUP and not is_group_trusted)
            )
            is_full = nonblank_count == pages_per_pass or group_tokens + page_tokens > processor.max_model_len
            if nonblank_count and (is_auto_boundary or is_full):
                yield group
                group = []
                nonblank_count = 0
                group_tokens = _MAX_INSTRUCTION_TOKENS
            nonblank_count += 1
            group_tokens += page_tokens
            is_group_trusted = summary.is_text_layer_trusted
        group.append(page_number)
    yield group


async def _iter_page_summaries(
    page_numbers: Sequence[int], summarize_pages: PageSummarizer
) -> AsyncIterator[tuple[int, PageSummary]]:
    """Yield each page number with its summary, calling `summarize_pages` lazily in batches."""
    for start in range(0, len(page_numbers), _SUMMARY_BATCH_PAGE_COUNT):
        batch = page_numbers[start : start + _SUMMARY_BATCH_PAGE_COUNT]
        for page_number, summary in zip(batch, await summarize_pages(batch), strict=True):
            yield page_number, summary
