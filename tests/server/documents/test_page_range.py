"""Parsing and resolving page ranges."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longread.common.errors import PageRangeError, UsageError
from longread.documents.page_range import PageRange


@pytest.mark.parametrize(
    "selection", ["1-3,7", " 1 - 3 , 7 ", "7;1–3", "1..3 7", "1,2,3,7,", "1-2,2-3,7-", "１-３，７", [7, 1, 2, 3]]
)
def test_equivalent_selections_resolve_to_same_pages(selection):
    assert PageRange.from_selection(selection).resolve_page_numbers(7) == [1, 2, 3, 7]


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [("0", "count from 1"), ("3-1", "backwards"), ("-2", "not like"), ("1-2-3", "not like")],
)
def test_invalid_range_raises_usage_error_with_cause(text, expected_message):
    with pytest.raises(UsageError, match=expected_message):
        PageRange.from_selection(text)


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 9)), min_size=1))
def test_range_resolves_to_union_of_intervals(intervals):
    text = ",".join(f"{first}-{first + extra_page_count}" for first, extra_page_count in intervals)
    expected_page_numbers = {
        first + offset for first, extra_page_count in intervals for offset in range(extra_page_count + 1)
    }
    assert PageRange.from_selection(text).resolve_page_numbers(40) == sorted(expected_page_numbers)


@given(st.text("0123456789-,. ²x", max_size=14))
def test_arbitrary_text_resolves_to_existing_pages_or_raises_user_error(text):
    with contextlib.suppress(UsageError, PageRangeError):
        page_numbers = PageRange.from_selection(text).resolve_page_numbers(50)
        assert page_numbers
        assert set(page_numbers) <= set(range(1, 51))
