"""Partitioning of pages into groups, the output length estimate, and the `pages_per_pass` option."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import UNLIMITED_OCR_DIRECTORY, recordings
from longread.common.errors import UsageError
from longread.documents.page_data import PageSummary
from longread.pipeline.page_grouping import estimate_output_tokens, parse_pages_per_pass, plan_page_groups
from tests.support import needs_recordings
from tests.support.pdfs import summarize_page

# Text, scanned, blank and huge pages.
SUMMARIES_BY_KIND = {
    "t": PageSummary(False, True, 500, 45),
    "s": PageSummary(),
    "b": PageSummary(is_blank=True),
    "h": PageSummary(False, True, 9000, 5000),
}


def plan_groups_by_kind(processor, page_kinds, pages_per_pass):
    """Return the string `page_kinds`, with a key of `SUMMARIES_BY_KIND` for each page, split into page groups."""

    async def summarize_pages(page_numbers):
        return [SUMMARIES_BY_KIND[page_kinds[page_number]] for page_number in page_numbers]

    async def collect_groups():
        page_numbers = range(len(page_kinds))
        return [group async for group in plan_page_groups(processor, page_numbers, pages_per_pass, summarize_pages)]

    groups = asyncio.run(collect_groups())
    assert [page_number for group in groups for page_number in group] == list(range(len(page_kinds)))
    return ["".join(page_kinds[page_number] for page_number in group) for group in groups]


@pytest.mark.parametrize(
    ("pages_per_pass", "expected_groups"),
    [
        ("auto", ["t" * 21, "t" * 9]),
        ("auto", ["ssss", "ssbss", "s"]),
        ("auto", ["bttbttb", "ss", "t", "h", "t"]),
        ("all", ["ttssssssst"]),
        (3, ["tst", "sbss", "t"]),
        (1, ["t", "b", "s"]),
    ],
)
def test_group_sizes_follow_page_kinds_and_pages_per_pass(unlimited_processor, pages_per_pass, expected_groups):
    assert plan_groups_by_kind(unlimited_processor, "".join(expected_groups), pages_per_pass) == expected_groups


def test_single_page_model_gets_one_page_per_group(granite_processor):
    assert plan_groups_by_kind(granite_processor, "tts", "all") == ["t", "t", "s"]


@given(st.text("tttttttsbh", min_size=1, max_size=200), st.sampled_from(["auto", "all", 2, 500]))
def test_multi_page_group_estimate_fits_max_model_len(unlimited_processor, page_kinds, pages_per_pass):
    for group in plan_groups_by_kind(unlimited_processor, page_kinds, pages_per_pass):
        token_counts = [273 + estimate_output_tokens(SUMMARIES_BY_KIND[kind]) for kind in group if kind != "b"]
        assert len(token_counts) <= 1 or 5 + sum(token_counts) <= unlimited_processor.max_model_len


@needs_recordings
@pytest.mark.parametrize("name", recordings.RECORDING_SOURCES)
def test_output_estimate_bounds_the_recorded_length(name):
    filename, page_numbers = recordings.RECORDING_SOURCES[name]
    path = UNLIMITED_OCR_DIRECTORY / "sources" / filename
    summaries = [summarize_page(path, page_number) for page_number in page_numbers]
    token_count = len(recordings.load_released_processor().tokenizer.encode(recordings.read_transcript(name)).ids)
    assert token_count <= sum(map(estimate_output_tokens, summaries)) <= 2.5 * token_count


def test_pages_per_pass_is_normalized_and_invalid_values_are_rejected():
    assert [parse_pages_per_pass(value) for value in (" All", "AUTO", "04 ", 7)] == ["all", "auto", 4, 7]
    for invalid_value in ("0", "-1", "2.5", "", "many", True):
        with pytest.raises(UsageError, match="auto, all, or a number"):
            parse_pages_per_pass(invalid_value)
