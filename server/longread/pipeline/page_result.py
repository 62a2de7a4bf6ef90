"""Build the public `Page` result from a page's final validation."""

from collections.abc import Iterator
from dataclasses import replace

from longread.common.result import Page
from longread.documents.page_data import RenderedPage
from longread.exporters.line_alignment.block_lines import AlignedLines, align_block_lines
from longread.exporters.markdown import to_markdown
from longread.validation.issues import ValidationIssue
from longread.validation.output_checks import count_block_words, reclassify_header_footer
from longread.validation.page_validation import PageValidation
from longread_backends.layout.blocks import Block, RasterTextLine
from longread_backends.layout.geometry import FULL_PAGE_BOX, BoundingBox, rotate_box
from longread_backends.layout.thresholds import HEADER_FOOTER_MARGIN

_MAX_REASON_COUNT = 3  # A page's `reason` lists only its heaviest issues.
# A model that saw the whole page may label a header or a footer further from the edge than geometry alone would.
_LABELED_HEADER_FOOTER_MARGIN = 2 * HEADER_FOOTER_MARGIN
_BLANK_PAGE_FOREGROUND_RATIO = 0.002  # On a page without text, less foreground than this is noise.
_INVALID_BLOCK_CONFIDENCE_FACTOR = 0.5  # Multiplies the confidence of a block that failed a check.


def build_empty_page_result(page_number: int, rendered_page: RenderedPage, failure_reason: str | None) -> Page:
    """Return a page without blocks, with status "failed" if there is a `failure_reason` and "blank" otherwise."""
    return Page(
        page_number,
        round(rendered_page.width, 2),
        round(rendered_page.height, 2),
        "failed" if failure_reason else "blank",
        failure_reason,
    )


def build_page_result(page_number: int, validation: PageValidation) -> Page:
    """Return the page's status, confidence, Markdown and blocks, with coordinates on the page as it is displayed."""
    rendered_page = validation.page
    blank_result = build_empty_page_result(page_number, rendered_page, None)
    has_output = any(block.text for block in validation.blocks)
    has_text = has_output or rendered_page.text_layer or rendered_page.detected_text.lines
    if not has_text and rendered_page.foreground_mask.mean() < _BLANK_PAGE_FOREGROUND_RATIO:
        return blank_result
    blocks = [reclassify_header_footer(block, _LABELED_HEADER_FOOTER_MARGIN) for block in _score_blocks(validation)]
    word_count = validation.total_issue_weight + validation.valid_word_count
    weighted_confidence = sum(count_block_words(block) * (block.confidence or 0) for block in blocks)
    confidence = min(1, weighted_confidence / (word_count or 1))
    return replace(
        blank_result,
        status="suspect" if validation.issues else "ok",
        reason=" ".join(_format_reasons(validation)) or None,
        checked=validation.applied_checks,
        confidence=round(confidence, 3),
        markdown=to_markdown(blocks),
        blocks=tuple(
            replace(
                block,
                box=block.box and _to_display_box(block.box, rendered_page),
                lines=_to_display_lines(aligned_lines, rendered_page) or None,
            )
            for block, aligned_lines in zip(blocks, align_block_lines(rendered_page, blocks), strict=True)
        ),
        rotation=90 * rendered_page.orientation.quarter_turns,
    )


def _score_blocks(validation: PageValidation) -> Iterator[Block]:
    """Yield each block with the mean of its model confidence and text layer agreement, reduced if it has an issue."""
    comparison = validation.text_layer_comparison
    for index, block in enumerate(validation.blocks):
        scores = [] if block.confidence is None else [block.confidence]
        if comparison and (validation.is_covered_by_text_layer(index) or not scores):
            scores.append(comparison.compute_agreement_ratio(index))
        confidence = sum(scores) / len(scores)
        if index in validation.invalid_block_indices:
            confidence *= _INVALID_BLOCK_CONFIDENCE_FACTOR
        yield replace(block, confidence=round(confidence, 3))


def _format_reasons(validation: PageValidation) -> Iterator[str]:
    """Yield the distinct reasons of the highest-weight issues first, each with its position on the displayed page."""
    worst_issue_by_reason = {issue.reason: issue for issue in sorted(validation.issues, key=lambda issue: issue.weight)}
    for issue in sorted(worst_issue_by_reason.values(), key=lambda issue: -issue.weight)[:_MAX_REASON_COUNT]:
        left, top, *_ = _to_display_box(_get_issue_box(validation, issue) or FULL_PAGE_BOX, validation.page)
        yield f"{issue.reason[:-1]} (from x={left:.0f}, y={top:.0f})."


def _get_issue_box(validation: PageValidation, issue: ValidationIssue) -> BoundingBox | None:
    """Return the first box of `issue`, or else the box of its block, or None."""
    if issue.boxes:
        return issue.boxes[0]
    return None if issue.block_index is None else validation.blocks[issue.block_index].box


def _to_display_box(box: BoundingBox, page: RenderedPage) -> BoundingBox:
    """Convert `box` from fractions of the upright page to the units of the displayed page: points or pixels."""
    edges = zip(rotate_box(box, -page.orientation.quarter_turns), (page.width, page.height) * 2, strict=True)
    return BoundingBox(*(round(edge * side_length, 1) for edge, side_length in edges))


def _to_display_lines(aligned_lines: AlignedLines, page: RenderedPage) -> tuple[RasterTextLine, ...]:
    """Convert each line's extent, in widths of the upright page, to its four corners on the displayed page."""

    def to_display_point(point: complex) -> tuple[float, float]:
        x, y = point.real, point.imag / page.aspect_ratio
        return _to_display_box(BoundingBox(x, y, x, y), page)[:2]

    lines = []
    for text, extent in aligned_lines:
        offsets = (0, extent.length_vector, extent.length_vector + extent.height_vector, extent.height_vector)
        lines.append(RasterTextLine(text, tuple(to_display_point(extent.origin + offset) for offset in offsets)))
    return tuple(lines)
