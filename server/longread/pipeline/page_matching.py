"""Measure how well generated blocks match a page, by its text layer and its foreground mask."""

from collections import Counter
from collections.abc import Sequence, Set
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from longread.documents.foreground import ForegroundMask, get_box_slices, rasterize_boxes
from longread.documents.page_data import RenderedPage
from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import FULL_PAGE_BOX, BoundingBox, compute_containment_matrix, expand_box
from longread_backends.layout.text_lines import is_vertical_line, to_plain_text
from longread_backends.layout.text_normalization import collect_ngrams, split_words
from longread_backends.layout.thresholds import BLOCK_BOX_TOLERANCE, MAX_MISSED_WORD_RATIO, NEGLIGIBLE_WORD_COUNT

_MIN_CHARACTER_RECALL = 0.85  # Of the text layer's words outside figures and formulas, weighted by word length.
_MIN_FOREGROUND_COVERAGE = 0.9  # The ratio of foreground cells that the blocks of a complete page cover.
# Lower, because the text layer verifies the text, and the remaining foreground may be rules and ornaments.
_MIN_FOREGROUND_COVERAGE_WITH_TEXT_LAYER = 0.7
_MAX_BLOCK_OVERLAP_RATIO = 0.15  # Of the area that the blocks cover.
_MAX_EMPTY_BOX_FOREGROUND_RATIO = 0.2  # A box with more foreground than this contains visible content.
_UNTRANSCRIBED_BLOCK_TYPES = frozenset({"figure", "formula"})


def compute_dice_similarity(first: Set[str], second: Set[str]) -> float:
    """Return the Dice coefficient of two sets, from 0 to 1. It is 0 if both are empty."""
    return 2 * len(first & second) / (len(first) + len(second) or 1)


def extract_block_words(blocks: Sequence[Block]) -> list[str]:
    """Return the normalized words of `blocks` in order, including their list markers."""
    return split_words("\n ".join(f"{block.marker or ''} {block.text}" for block in blocks))


class PageMatcher:
    """Compares candidate blocks with one rendered page. All boxes are in fractions of the upright page."""

    def __init__(self, page: RenderedPage) -> None:
        self.is_text_layer_trusted = page.is_text_layer_trusted
        self._text_layer = page.text_layer
        self._foreground_mask = page.foreground_mask
        self.text_layer_ngrams = collect_ngrams(split_words(to_plain_text(page.text_layer)))

    def get_comparable_ngrams(self, blocks: Sequence[Block]) -> Set[str]:
        """Return the text layer's n-grams outside the figures and formulas of `blocks`, which are not transcribed."""
        boxes = [
            expand_box(block.box, BLOCK_BOX_TOLERANCE)
            for block in blocks
            if block.box and block.type in _UNTRANSCRIBED_BLOCK_TYPES
        ]
        outside_lines = [*compress(self._text_layer, ~np.ravel(self._compute_line_containment(boxes).any(0)))]
        if len(outside_lines) == len(self._text_layer):
            return self.text_layer_ngrams
        return collect_ngrams(split_words(to_plain_text(outside_lines)))

    def score_foreground_match(self, blocks: Sequence[Block]) -> float:
        """Return, from 0 to 1, the foreground coverage of `blocks` times the foreground ratio of their text boxes."""
        text_mask = rasterize_boxes(
            block.box for block in blocks if block.box and block.type not in ("figure", "table")
        )
        mask = self._foreground_mask
        dilated_mask = mask | np.roll(mask, 1, 0) | np.roll(mask, -1, 0)  # Includes the gaps between lines.
        precision = _compute_covered_ratio(text_mask, dilated_mask) if text_mask.any() else 1
        return self._compute_foreground_coverage(blocks) * precision

    def is_complete_match(self, blocks: Sequence[Block]) -> bool:
        """Return whether `blocks` cover the page's content without overlapping, as the blocks of two pages would."""
        block_counts = np.zeros(self._foreground_mask.shape, int)
        for block in blocks:
            if block.box and block.type != "figure":
                block_counts[get_box_slices(block.box, len(block_counts), margin=-1)] += 1
        if (block_counts > 1).sum() > _MAX_BLOCK_OVERLAP_RATIO * (block_counts > 0).sum():
            return False
        coverage = self._compute_foreground_coverage(blocks)
        if not self.is_text_layer_trusted:
            return coverage >= _MIN_FOREGROUND_COVERAGE
        return coverage >= _MIN_FOREGROUND_COVERAGE_WITH_TEXT_LAYER and self._covers_text_layer(blocks)

    def find_unexpected_ngrams(self, blocks: Sequence[Block]) -> set[str]:
        """Return the n-grams of `blocks` that a trusted text layer lacks, ignoring blocks over raster content."""
        if not self.is_text_layer_trusted:
            return set()
        boxes = [expand_box(block.box or FULL_PAGE_BOX, BLOCK_BOX_TOLERANCE) for block in blocks]
        has_lines_by_block = np.ravel(self._compute_line_containment(boxes).any(1))
        comparable_blocks = [
            block
            for block, box, has_lines in zip(blocks, boxes, has_lines_by_block, strict=True)
            if has_lines or not block.box or self._is_box_empty(box)
        ]
        return collect_ngrams(extract_block_words(comparable_blocks)) - self.text_layer_ngrams

    def _is_box_empty(self, box: BoundingBox) -> bool:
        return _compute_covered_ratio(rasterize_boxes([box]), self._foreground_mask) <= _MAX_EMPTY_BOX_FOREGROUND_RATIO

    def _compute_line_containment(self, boxes: Sequence[BoundingBox]) -> NDArray[np.bool]:
        """Return a [box, line] matrix of whether each box contains the center of each text layer line."""
        return compute_containment_matrix(boxes, (line.box for line in self._text_layer))

    def _compute_foreground_coverage(self, blocks: Sequence[Block]) -> float:
        """Return the ratio of foreground cells that are within one cell of a block's box."""
        block_mask = rasterize_boxes((block.box for block in blocks if block.box), margin_cells=1)
        return _compute_covered_ratio(self._foreground_mask, block_mask)

    def _covers_text_layer(self, blocks: Sequence[Block]) -> bool:
        """Return whether the text and the boxes of `blocks` account for nearly all words of the text layer.

        Lines in figures and formulas are exempt, as are vertical lines, which the model seldom transcribes.
        """
        boxes = [expand_box(block.box, BLOCK_BOX_TOLERANCE) for block in blocks if block.box]
        is_untranscribed = np.array([block.type in _UNTRANSCRIBED_BLOCK_TYPES for block in blocks if block.box], bool)
        containment = self._compute_line_containment(boxes)
        is_exempt = containment[is_untranscribed].any(0)
        is_required = ~is_exempt & ~np.array([*map(is_vertical_line, self._text_layer)], bool)
        uncovered_lines = compress(self._text_layer, is_required & ~containment.any(0))
        uncovered_word_count = sum(len(split_words(line.text)) for line in uncovered_lines)
        reference_words = Counter(split_words(to_plain_text(compress(self._text_layer, is_required))))
        matched_words = reference_words & Counter(extract_block_words(blocks))
        return (
            _count_characters(matched_words) >= _MIN_CHARACTER_RECALL * _count_characters(reference_words)
            and uncovered_word_count <= NEGLIGIBLE_WORD_COUNT + MAX_MISSED_WORD_RATIO * reference_words.total()
        )


def _count_characters(word_counts: Counter[str]) -> int:
    return len("".join(word_counts.elements()))


def _compute_covered_ratio(mask: ForegroundMask, covering_mask: ForegroundMask) -> float:
    """Return the ratio of the set cells of `mask` that are also set in `covering_mask`, or 0 if there are none."""
    return int((mask & covering_mask).sum()) / max(1, int(mask.sum()))
