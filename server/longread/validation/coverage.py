"""Validate blocks against raster evidence: the page's foreground mask and the text lines detected in its pixels."""

from collections.abc import Iterator, Sequence

import numpy as np

from longread.documents.foreground import ForegroundMask, compute_mask_box, erode_mask, rasterize_boxes
from longread.documents.page_data import RenderedPage
from longread.documents.raster import DetectedLine
from longread.validation.issues import ValidationIssue
from longread.validation.output_checks import count_block_words
from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import BoundingBox, compute_area, compute_containment_matrix, expand_box
from longread_backends.layout.thresholds import MAX_MISSED_WORD_RATIO, NEGLIGIBLE_WORD_COUNT

# In page fractions, around a block's box. A detected line's box is looser than a text layer word's, so with
# BLOCK_BOX_TOLERANCE more lines would count as missed, and cost repair requests.
_DETECTED_LINE_TOLERANCE = 0.008
_LINE_HEIGHTS_PER_WORD = 2.5  # The assumed width of a word.
_MISSING_TEXT_WEIGHT = 2  # The issue weight of a missing word, relative to that of a suspect word.
_MAX_UNCOVERED_FOREGROUND_RATIO = 0.3  # Of the foreground, on a page without a trusted text layer.
_MAX_UNEXPLAINED_AREA = 0.004  # Foreground outside all words and blocks, in fractions of the page area.
_LARGE_FIGURE_AREA = 0.25  # In fractions of the page area. Such a figure may be an embedded scan.

# A block with more than this many detected words needs this many characters for each line height of line length.
_LENGTH_CHECK_WORD_COUNT = 3 * NEGLIGIBLE_WORD_COUNT
_MIN_CHARACTERS_PER_LINE_HEIGHT = 0.6  # Of a block's detected line length; with fewer, text is missing.

# A figure is really text if it has more than this many words, and they cover more than this ratio of its area.
_MAX_FIGURE_WORD_COUNT = 25
_MAX_FIGURE_TEXT_AREA_RATIO = 0.25
# If text accounts for more than this ratio of a figure's foreground, a lower word count applies.
_TEXT_ONLY_FOREGROUND_RATIO = 0.9
_MAX_TEXT_ONLY_FIGURE_WORD_COUNT = _MAX_FIGURE_WORD_COUNT / 2


def find_coverage_issues(page: RenderedPage, blocks: Sequence[Block]) -> Iterator[ValidationIssue]:
    """Yield issues for blocks over empty areas, blocks that lack their box's text, and page content in no block."""
    lines = page.detected_text.lines
    yield from _find_blocks_over_background(page, blocks)
    block_mask = rasterize_boxes((block.box for block in blocks if block.box), margin_cells=1)
    uncovered_mask = erode_mask(page.foreground_mask & ~block_mask)
    if lines is None:
        yield from _check_unsearched_foreground(page, blocks, uncovered_mask)
        return
    # A block copied from the text layer does not account for raster text in its box, unless it is a figure.
    boxes_by_index = {
        index: expand_box(block.box, _DETECTED_LINE_TOLERANCE)
        for index, block in enumerate(blocks)
        if block.box and (block.source == "model" or not block.text)
    }
    boxes_by_index |= {index: block.box for index, block in enumerate(blocks) if block.box and block.type == "figure"}
    containment = compute_containment_matrix(boxes_by_index.values(), (line.box for line in lines))
    for block_index, contains_line in zip(boxes_by_index, containment, strict=True):
        block_lines = [lines[line_index] for line_index in np.flatnonzero(contains_line)]
        if issue := _check_block_text(page, block_index, blocks[block_index], block_lines):
            yield issue
    missed_lines = [
        line
        for line, is_covered in zip(lines, np.ravel(containment.any(0)), strict=True)
        if not is_covered and not line.is_vertical
    ]
    yield from _check_uncovered_content(page, lines, missed_lines, uncovered_mask)


def is_text_region(
    foreground_mask: ForegroundMask, figure_box: BoundingBox, word_count: float, text_boxes: Sequence[BoundingBox]
) -> bool:
    """Return whether `word_count` words in `text_boxes` are too much text to be the labels of a figure.

    They are if they fill much of `figure_box`, or account for nearly all of its foreground.
    """
    figure_foreground = foreground_mask & rasterize_boxes([figure_box])
    text_foreground = figure_foreground & rasterize_boxes(text_boxes, margin_cells=1)
    figure_area = compute_area(figure_box)
    if text_foreground.sum() > _TEXT_ONLY_FOREGROUND_RATIO * figure_foreground.sum():
        is_large = figure_area > _LARGE_FIGURE_AREA
        return word_count > (NEGLIGIBLE_WORD_COUNT if is_large else _MAX_TEXT_ONLY_FIGURE_WORD_COUNT)
    return (
        word_count > _MAX_FIGURE_WORD_COUNT
        and sum(map(compute_area, text_boxes)) > _MAX_FIGURE_TEXT_AREA_RATIO * figure_area
    )


def _find_blocks_over_background(page: RenderedPage, blocks: Sequence[Block]) -> Iterator[ValidationIssue]:
    """Yield an issue for each block with text whose box has no foreground, detected line or text layer word.

    Lines and words count because faint text is absent from the foreground mask.
    """
    content_mask = page.foreground_mask | rasterize_boxes(line.box for line in page.detected_text.lines or ())
    for index, block in enumerate(blocks):
        box = block.box
        if not (block.text and box and compute_area(box)):
            continue
        has_raster_content = (content_mask & rasterize_boxes([box], margin_cells=1)).any()
        if not has_raster_content and not any(box.contains_center(word.box) for word in page.detected_text.words):
            yield ValidationIssue(
                "The model wrote text where the page is empty.", count_block_words(block), (), index, is_spurious=True
            )


def _check_unsearched_foreground(
    page: RenderedPage, blocks: Sequence[Block], uncovered_mask: ForegroundMask
) -> Iterator[ValidationIssue]:
    """Yield an issue if large figures or unexplained foreground may contain text. Only line detection can clear it."""
    word_mask = rasterize_boxes((word.box for word in page.detected_text.words), margin_cells=1)
    unexplained_mask = uncovered_mask & ~word_mask
    figure_area = sum(compute_area(block.box) for block in blocks if block.box and block.type == "figure")
    if unexplained_mask.mean() > _MAX_UNEXPLAINED_AREA or figure_area > _LARGE_FIGURE_AREA:
        yield ValidationIssue("The page has pictures that could not be searched for text.", 1)


def _check_uncovered_content(
    page: RenderedPage,
    lines: Sequence[DetectedLine],
    missed_lines: Sequence[DetectedLine],
    uncovered_mask: ForegroundMask,
) -> Iterator[ValidationIssue]:
    """Yield an issue if too many of `lines` are `missed_lines`, or else if too much of a scan is in no block."""
    missed_word_count = _estimate_word_count(missed_lines)
    raster_word_count = _estimate_word_count(lines)
    page_word_count = raster_word_count + len(page.detected_text.words)
    if missed_word_count > NEGLIGIBLE_WORD_COUNT + MAX_MISSED_WORD_RATIO * page_word_count:
        reason = f"{len(missed_lines)} of the page's lines are in no block."
        boxes = tuple(line.box for line in missed_lines)
        yield ValidationIssue(reason, _MISSING_TEXT_WEIGHT * missed_word_count, boxes)
    elif not page.is_text_layer_trusted:
        uncovered_ratio = uncovered_mask.sum() / max(1, int(erode_mask(page.foreground_mask).sum()))
        if uncovered_ratio > _MAX_UNCOVERED_FOREGROUND_RATIO:
            reason = f"{uncovered_ratio:.0%} of the page's ink is in no block."
            yield ValidationIssue(reason, uncovered_ratio * raster_word_count + 1, (compute_mask_box(uncovered_mask),))


def _check_block_text(
    page: RenderedPage, block_index: int, block: Block, lines: Sequence[DetectedLine]
) -> ValidationIssue | None:
    """Return an issue if `block` is a figure over text, or has far fewer characters than the `lines` in its box."""
    assert block.box, f"Block {block_index} has no box."
    word_count = _estimate_word_count(lines)
    weight = _MISSING_TEXT_WEIGHT * word_count
    if block.type == "figure":
        # A small figure on a digital page, such as a screenshot, may contain any amount of text.
        is_inset = page.is_text_layer_trusted and compute_area(block.box) < _LARGE_FIGURE_AREA
        if not is_inset and is_text_region(page.foreground_mask, block.box, word_count, [line.box for line in lines]):
            return ValidationIssue("The model took text for a picture.", weight, (block.box,), block_index)
        return None
    character_count = len("".join(block.text.split()))
    total_line_length = sum(line.aspect_ratio for line in lines)
    if word_count > _LENGTH_CHECK_WORD_COUNT and character_count < _MIN_CHARACTERS_PER_LINE_HEIGHT * total_line_length:
        reason = "A block has much less text than is printed in its box."
        return ValidationIssue(reason, weight, (block.box,), block_index)
    return None


def _estimate_word_count(lines: Sequence[DetectedLine]) -> float:
    return sum(line.aspect_ratio for line in lines) / _LINE_HEIGHTS_PER_WORD
