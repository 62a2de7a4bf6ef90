"""Assign the output segments of a page group to its pages by content, since the model's page count is often wrong."""

from collections.abc import Iterator, Sequence, Set
from typing import NamedTuple

from longread.documents.page_data import RenderedPage
from longread.pipeline.output_parser import OutputSegment
from longread.pipeline.page_matching import PageMatcher, compute_dice_similarity, extract_block_words
from longread.validation.output_checks import is_malformed_output
from longread_backends.layout.text_normalization import collect_ngrams

# A page's index in its group, and its segment. None means that the page must be retried alone.
type PageAssignment = tuple[int, OutputSegment | None]

# Dice similarities of word n-grams.
_MIN_PAGE_SIMILARITY = 0.5  # Between a segment and the text layer of its page.
_DUPLICATE_SEGMENT_SIMILARITY = 0.9  # Between two segments that are one page generated twice.
_NEAR_DUPLICATE_PAGE_SIMILARITY = 0.8  # Between the text layers of two nearly identical pages.

_MIN_DISTINCTIVE_NGRAM_RATIO = 0.5  # Of the n-grams that distinguish a page from a near duplicate; must be generated.
_FOREGROUND_SCORE_MARGIN = 0.15  # A page's foreground score must lead all others by this much to be unambiguous.
# A segment may contain n-grams that only an adjacent page has: up to this ratio of its n-grams, plus this count.
_MAX_NEIGHBOR_NGRAM_RATIO = 0.03
_NEIGHBOR_NGRAM_ALLOWANCE = 4


class _SegmentMatch(NamedTuple):
    """A segment, its word n-grams and the indices of the pages that it may belong to."""

    segment: OutputSegment
    ngrams: Set[str]
    candidate_indices: Sequence[int]


class PageAssigner:
    """A streaming matcher that emits exactly one assignment for each page of a group, in page order.

    A segment that matches a text layer, or the foreground of only one page, is an anchor. It is emitted only when the
    next segment shows that it was not generated twice. Ambiguous segments are assigned in order, if all of them pass
    verification and their count equals that of the pages between their anchors.
    """

    def __init__(self, pages: Sequence[RenderedPage]) -> None:
        self._matchers = [PageMatcher(page) for page in pages]
        self._next_page_index = 0  # The first page after the latest anchor.
        self._pending_anchor: _SegmentMatch | None = None  # For page `_next_page_index - 1`, until it is emitted.
        self._ambiguous_matches: list[_SegmentMatch] = []
        self._previous_segment_ngrams: list[Set[str]] = []

    def add_segment(self, segment: OutputSegment) -> Iterator[PageAssignment]:
        """Yield the assignments that the next `segment` makes final. The work is done during iteration."""
        ngrams = collect_ngrams(extract_block_words(segment.blocks))
        text_matches = self._match_by_text_layer(segment, ngrams)
        matches = text_matches or self._match_by_foreground(segment)
        candidates = [index for index in matches if index >= self._next_page_index]
        duplicate_flags = [
            compute_dice_similarity(ngrams, previous_ngrams) >= _DUPLICATE_SEGMENT_SIMILARITY
            for previous_ngrams in self._previous_segment_ngrams
        ]
        self._previous_segment_ngrams.append(ngrams)
        is_repeat = (not candidates) if text_matches else any(duplicate_flags[-1:])
        yield from self._emit_anchor(is_duplicated=is_repeat and self._next_page_index - 1 in matches)
        if not text_matches and any(duplicate_flags):
            candidates = []
        if candidates and (text_matches or len(matches) == 1):  # Pages with identical text are interchangeable.
            yield from self._emit_pages_before(candidates[0])
            self._pending_anchor = _SegmentMatch(segment, ngrams, candidates[:1])
            self._next_page_index = candidates[0] + 1
        elif not text_matches:
            self._ambiguous_matches.append(_SegmentMatch(segment, ngrams, candidates))

    def assign_remaining_pages(self) -> Iterator[PageAssignment]:
        """Yield an assignment for each page that has none yet. Call this once, after the last segment."""
        yield from self._emit_anchor(is_duplicated=False)
        yield from self._emit_pages_before(len(self._matchers))

    def _match_by_text_layer(self, segment: OutputSegment, ngrams: Set[str]) -> list[int]:
        """Return the index of the page whose text layer is most similar to `ngrams`, and of any with identical text.

        The list is empty if no page is similar enough, or if `segment` lacks what distinguishes the best page from a
        near duplicate, such as the same form with other values.
        """
        ngrams_by_page = {
            index: matcher.get_comparable_ngrams(segment.blocks)
            for index, matcher in enumerate(self._matchers)
            if len(ngrams & matcher.text_layer_ngrams) > _MIN_PAGE_SIMILARITY / 2 * len(ngrams)
        }
        scores = {index: compute_dice_similarity(ngrams, page_ngrams) for index, page_ngrams in ngrams_by_page.items()}
        if max(scores.values(), default=0) < _MIN_PAGE_SIMILARITY:
            return []
        best_ngrams = ngrams_by_page[max(scores, key=scores.__getitem__)]
        for page_ngrams in ngrams_by_page.values():
            if compute_dice_similarity(best_ngrams, page_ngrams) >= _NEAR_DUPLICATE_PAGE_SIMILARITY:
                distinctive_ngrams = best_ngrams - page_ngrams
                if len(distinctive_ngrams & ngrams) < _MIN_DISTINCTIVE_NGRAM_RATIO * len(distinctive_ngrams):
                    return []
        return [index for index, page_ngrams in ngrams_by_page.items() if page_ngrams == best_ngrams]

    def _match_by_foreground(self, segment: OutputSegment) -> list[int]:
        """Return the indices of the pages without a trusted text layer whose foreground score is near the best."""
        scores = {
            index: matcher.score_foreground_match(segment.blocks)
            for index, matcher in enumerate(self._matchers)
            if not matcher.is_text_layer_trusted
        }
        best_score = max(scores.values(), default=0)
        return [index for index, score in scores.items() if score > max(0, best_score - _FOREGROUND_SCORE_MARGIN)]

    def _emit_anchor(self, *, is_duplicated: bool) -> Iterator[PageAssignment]:
        """Yield the assignment of the pending anchor, if any. Its page is retried if `is_duplicated`."""
        if anchor := self._pending_anchor:
            self._pending_anchor = None
            page_index = self._next_page_index - 1
            yield page_index, None if is_duplicated else self._verify_match(anchor, page_index)

    def _emit_pages_before(self, end_index: int) -> Iterator[PageAssignment]:
        """Assign the ambiguous segments in order to the pages from the latest anchor to `end_index`, or none at all."""
        page_indices = range(self._next_page_index, end_index)
        matches = self._ambiguous_matches
        self._ambiguous_matches = []
        segments = [
            self._verify_match(match, index)
            for index, match in zip(page_indices, matches, strict=False)
            if index in match.candidate_indices
        ]
        # One invalid segment may fill the position of a missing page, and so hide that the others are shifted.
        is_aligned = len(page_indices) == len(matches) == len(segments) and all(segments)
        yield from zip(page_indices, segments if is_aligned else [None] * len(page_indices), strict=True)

    def _verify_match(self, match: _SegmentMatch, page_index: int) -> OutputSegment | None:
        """Return the segment if it is well formed, covers the page and has no adjacent page's text; otherwise None."""
        segment = match.segment
        matcher = self._matchers[page_index]
        nearby_matchers = self._matchers[max(0, page_index - 1) : page_index + 2]
        unexpected_ngrams = matcher.find_unexpected_ngrams(segment.blocks)
        neighbor_ngram_count = max(len(unexpected_ngrams & nearby.text_layer_ngrams) for nearby in nearby_matchers)
        is_merged = neighbor_ngram_count > _NEIGHBOR_NGRAM_ALLOWANCE + _MAX_NEIGHBOR_NGRAM_RATIO * len(match.ngrams)
        is_well_formed = (
            segment.finish_reason == "stop"
            and not segment.no_repeat_altered_boxes
            and not is_malformed_output(segment.blocks)
        )
        return segment if is_well_formed and not is_merged and matcher.is_complete_match(segment.blocks) else None
