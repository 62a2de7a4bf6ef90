"""Decide which orientation and which regions of a page to send to the model again, within a request budget."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from longread.repair.regions import bisect_region, merge_boxes_into_regions
from longread.repair.text_layer_fallback import apply_text_layer_fallback, is_misclassified_figure
from longread.validation.issues import ValidationIssue
from longread.validation.output_checks import count_block_words
from longread.validation.page_validation import PageValidation
from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import (
    BoundingBox,
    compute_area,
    compute_containment_matrix,
    expand_box,
    intersect_boxes,
)
from longread_backends.layout.text_lines import is_vertical_line

MAX_REPAIR_REQUESTS_PER_PAGE = 8  # Crop requests, over all rounds.

_MAX_CANDIDATE_REGION_COUNT = 2 * MAX_REPAIR_REQUESTS_PER_PAGE  # For each round.
_ROTATION_RETRY_ISSUE_RATIO = 0.5  # Above this `issue_weight_ratio`, the fallback orientation is tried.
_CROP_PADDING = 0.005  # In page fractions; added around a region before it is cropped.
_MIN_RETRY_WEIGHT = 15  # In words. A region of less weight is copied from the text layer, where that is possible.
# Minor mismatches are fixed by copying if that takes fewer words, about two lines. A retry would add a third to the
# page's latency.
_MINOR_MISMATCH_COPY_WORD_LIMIT = 30
_MINOR_MISMATCH_AGREEMENT_RATIO = 0.8  # Above this agreement with the text layer, a prose mismatch is minor.
_MAX_RETRIED_TABLE_WORD_COUNT = 900  # A larger table is copied from the text layer, where that is possible.
_CROP_WORD_LIMIT = 200  # Beyond this many words in a crop, a model miscounts rows.
_CROP_AREA_LIMIT = 0.45  # In fractions of the page area. A larger crop would hardly be magnified.
_SAME_REGION_OVERLAP_RATIO = 0.7  # Of the larger region's area.


class RegionRetry(NamedTuple):
    """A region whose blocks are to be replaced, and the crops to recognize for it, one request each."""

    region: BoundingBox
    crop_boxes: Sequence[BoundingBox]  # They partition `region`, in reading order.


def plan_rotation_retry(validation: PageValidation) -> int | None:
    """Return the page's fallback orientation in quarter turns if it has one and is mostly invalid; otherwise None."""
    quarter_turns = validation.page.orientation.fallback_quarter_turns
    if quarter_turns is not None and validation.issue_weight_ratio > _ROTATION_RETRY_ISSUE_RATIO:
        return quarter_turns
    return None


class RepairPlanner:
    """Plans the region retries of one page. It records the crops of earlier rounds, and never repeats one."""

    def __init__(self) -> None:
        self._attempted_crops: list[BoundingBox] = []

    def plan_region_retries(self, validation: PageValidation) -> list[RegionRetry]:
        """Return the retries of the next round, highest issue weight first, and charge them to the page's budget."""
        chart_indices = {issue.block_index for issue in validation.issues if _is_figure_label_issue(validation, issue)}
        issues = [
            issue for issue in validation.issues if not issue.is_spurious and issue.block_index not in chart_indices
        ]
        invalid_indices = validation.invalid_block_indices - chart_indices
        valid_boxes = [
            block.box for index, block in enumerate(validation.blocks) if block.box and index not in invalid_indices
        ]
        ranked_regions = _rank_regions(issues, valid_boxes)
        has_minor_mismatch = any(_is_minor_mismatch(validation, issue) for issue in issues)
        fallback_blocks = apply_text_layer_fallback(validation).blocks if has_minor_mismatch else ()
        retries = []
        for weight, box in ranked_regions[:_MAX_CANDIDATE_REGION_COUNT]:
            region = expand_box(box, _CROP_PADDING)
            region_issues = (issue for issue in issues if any(map(region.contains_center, issue.boxes)))
            are_all_minor = all(_is_minor_mismatch(validation, issue) for issue in region_issues)
            if are_all_minor and _count_copied_words(fallback_blocks, region) < _MINOR_MISMATCH_COPY_WORD_LIMIT:
                continue
            crop_boxes = self._plan_crops(validation, region, weight)
            if crop_boxes and len(self._attempted_crops) + len(crop_boxes) <= MAX_REPAIR_REQUESTS_PER_PAGE:
                retries.append(RegionRetry(region, crop_boxes))
                self._attempted_crops += crop_boxes
        return retries

    def _plan_crops(self, validation: PageValidation, region: BoundingBox, weight: float) -> list[BoundingBox]:
        """Return the crops for `region`, whose issues have `weight`, or an empty list if it is not worth a retry.

        A region that is large, has many words or was attempted before is split into halves or quarters.
        """
        detected_text = validation.page.detected_text
        block_types = {block.type for block in validation.blocks if block.box and region.contains_center(block.box)}
        is_table = "table" in block_types
        word_count = sum(region.contains_center(word.box) for word in detected_text.words)
        can_copy = word_count > 0 and "formula" not in block_types
        if can_copy and (weight < _MIN_RETRY_WEIGHT or (is_table and word_count > _MAX_RETRIED_TABLE_WORD_COUNT)):
            return []
        lines = [line for line in validation.page.text_layer if word_count and region.contains_center(line.box)]
        if lines and all(map(is_vertical_line, lines)):  # Models hallucinate on a crop of a margin.
            return []
        was_attempted = self._was_attempted(region)
        if was_attempted and can_copy and not is_table:
            return []
        if compute_area(region) < _CROP_AREA_LIMIT and word_count < _CROP_WORD_LIMIT and not was_attempted:
            return [region]
        text_boxes = [line.box for line in lines] + [line.box for line in detected_text.lines or ()]
        crops = bisect_region(region, text_boxes, is_table=is_table) or [region]
        if word_count > 2 * _CROP_WORD_LIMIT:
            crops = [crop for half in crops for crop in bisect_region(half, text_boxes, is_table=is_table) or [half]]
        return [] if any(map(self._was_attempted, crops)) else crops

    def _was_attempted(self, region: BoundingBox) -> bool:
        """Return whether an earlier crop was nearly the same as `region`."""
        return any(
            compute_area(intersect_boxes(region, crop))
            > _SAME_REGION_OVERLAP_RATIO * max(compute_area(region), compute_area(crop))
            for crop in self._attempted_crops
        )


def _rank_regions(
    issues: Sequence[ValidationIssue], valid_boxes: Sequence[BoundingBox]
) -> list[tuple[float, BoundingBox]]:
    """Merge the boxes of `issues` into regions, and return (weight, region) pairs in descending order.

    An issue's weight is divided equally among its boxes.
    """
    issue_boxes = [box for issue in issues for box in issue.boxes]
    box_weights = [issue.weight / len(issue.boxes) for issue in issues for _ in issue.boxes]
    regions = merge_boxes_into_regions(issue_boxes, valid_boxes)
    region_weights = compute_containment_matrix(regions, issue_boxes) @ np.array(box_weights)
    return sorted(zip(region_weights.tolist(), regions, strict=True), reverse=True)


def _is_minor_mismatch(validation: PageValidation, issue: ValidationIssue) -> bool:
    """Return whether `issue` is a prose block that decoded normally but differs from the text layer in a few words."""
    comparison = validation.text_layer_comparison
    if issue.block_index is None or comparison is None:
        return False
    block = validation.blocks[issue.block_index]
    return (
        block not in validation.decoding_warnings
        and block.type not in ("table", "figure", "formula", "code")
        and comparison.has_mismatch(issue.block_index)
        and comparison.compute_agreement_ratio(issue.block_index) > _MINOR_MISMATCH_AGREEMENT_RATIO
    )


def _count_copied_words(blocks: Sequence[Block], region: BoundingBox) -> int:
    """Return the word count of those `blocks` in `region` whose source is the text layer."""
    return sum(
        count_block_words(block)
        for block in blocks
        if block.source == "text_layer" and block.box and region.contains_center(block.box)
    )


def _is_figure_label_issue(validation: PageValidation, issue: ValidationIssue) -> bool:
    """Return whether `issue` is a real figure that lacks its labels, which no model transcribes at any scale."""
    comparison = validation.text_layer_comparison
    if issue.block_index is None or comparison is None:
        return False
    block = validation.blocks[issue.block_index]
    return (
        block.type == "figure"
        and comparison.has_mismatch(issue.block_index)
        and not is_misclassified_figure(validation.page, block, comparison.words_by_block[issue.block_index])
    )
