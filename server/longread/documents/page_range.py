"""Parse and resolve page ranges such as `1-3,7`, `2 - 4; 9` and `5-`."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from longread.common.errors import PageRangeError, UsageError

type PageSelection = str | int | Iterable[int] | None

_DASH_PATTERN = re.compile(r"\s*(?:[-‐‑‒–—−]|\.\.)\s*")
_ITEM_PATTERN = re.compile(r"[^\s,;，、]+")
_INTERVAL_PATTERN = re.compile(r"(\d{1,9})(-(\d{1,9})?)?")


@dataclass(frozen=True)
class PageRange:
    """A selection of pages that is independent of any document's length."""

    intervals: tuple[tuple[int, int | None], ...]  # inclusive (first, last); None is the document's last page
    index_base: int = 1  # the caller's number for the first page
    is_clipped: bool = False  # whether pages past the end are ignored, provided that at least one page remains

    @classmethod
    def from_selection(cls, pages: PageSelection, index_base: int = 1) -> Self:
        """Parse a range string, a page number or an iterable of page numbers. None, "" and "all" select every page.

        Raise UsageError if `pages` is malformed, an empty iterable, below `index_base`, or has a descending interval.
        """
        text = str(pages)
        if isinstance(pages, Iterable) and not isinstance(pages, str):
            text = "".join(f"{page_number}," for page_number in pages) or "[]"
        if pages is None or text.strip().lower() in ("", "all"):
            return cls(((index_base, None),), index_base)
        matches = [_INTERVAL_PATTERN.fullmatch(item) for item in _ITEM_PATTERN.findall(_DASH_PATTERN.sub("-", text))]
        if not matches or not all(matches):
            raise UsageError(f"The page range {text[:80]!r} is not like 1-3,7 or 5-.")
        intervals = [_parse_interval(match) for match in matches if match]
        for first, last in intervals:
            if first < index_base:
                raise UsageError("Pages count from 1, so there is no page 0.")
            if last is not None and last < first:
                raise UsageError(f"The page range {first}-{last} runs backwards.")
        return cls(tuple(intervals), index_base)

    def with_clipping(self) -> Self:
        """Return a copy that ignores pages past the end of a document."""
        return replace(self, is_clipped=True)

    def resolve_page_numbers(self, page_count: int) -> list[int]:
        """Return the selected 1-based page numbers of a document with `page_count` pages, sorted and unique.

        Raise PageRangeError for a page past the end, unless `is_clipped` is set and another page remains.
        """
        page_numbers: list[int] = []
        offset = 1 - self.index_base
        last_page = page_count - offset  # in the caller's numbering
        intervals = sorted((first, max(first, last_page) if last is None else last) for first, last in self.intervals)
        for first, last in intervals:
            can_clip = self.is_clipped and (page_numbers or first <= last_page)
            if last > last_page and not can_clip:
                raise PageRangeError(f"There is no page {last}; the last is page {last_page}.")
            next_page_number = page_numbers[-1] + 1 if page_numbers else 1
            page_numbers += range(max(first + offset, next_page_number), min(last, last_page) + offset + 1)
        return page_numbers


def _parse_interval(match: re.Match[str]) -> tuple[int, int | None]:
    """Return (first, last) for a match of `_INTERVAL_PATTERN`. `last` is None for an open interval such as "5-"."""
    first = int(match[1])
    if match[3]:
        return first, int(match[3])
    return first, None if match[2] else first
