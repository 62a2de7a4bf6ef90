"""The geometry of repair regions: merging, splitting, the crop canvas, and the position in the reading order."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from statistics import median

import numpy as np
from numpy.typing import NDArray

from longread_backends.layout.blocks import NON_BODY_BLOCK_TYPES, Block
from longread_backends.layout.geometry import (
    BoundingBox,
    compute_intersection_areas,
    compute_overlap_ratio,
    expand_box,
    intersect_boxes,
)

_MAX_MERGE_GAP = 0.04  # In fractions of the page height.
_MAX_MERGE_CANDIDATE_COUNT = 12  # A box is compared only with this many of the latest regions.
_SIGNIFICANT_OVERLAP_RATIO = 0.1  # Of a valid block's area, or of the smaller of two boxes.
_MAX_SPLIT_CENTER_OFFSET = 0.3  # In fractions of the region's extent.
_MIN_COLUMN_WIDTH = 0.15  # Of a prose column, in fractions of the page width.
_LINE_CORE_INSET = 0.2  # Of a line's height; ignored at its top and bottom when gaps between lines are searched.
_ORDER_OVERLAP_TOLERANCE = 0.003  # In page fractions; boxes shrink by this before their order is compared.
_MAX_CROP_MAGNIFICATION = 1.5  # A crop that is stretched over the whole canvas is recognized worse and costs more.
_MAX_CANVAS_FILL_RATIO = 0.9  # Of the canvas's width and height.
_MAX_CANVAS_TOP_MARGIN = 0.1  # Of the canvas's height.


def merge_boxes_into_regions(
    boxes: Iterable[BoundingBox], valid_block_boxes: Sequence[BoundingBox]
) -> list[BoundingBox]:
    """Return the enclosing boxes of vertically close `boxes` that overlap or have no valid block between them."""
    closed_regions: list[BoundingBox] = []
    open_regions: list[BoundingBox] = []
    valid_edges = np.array(valid_block_boxes).reshape(-1, 4)
    for box in sorted(boxes, key=lambda box: box.top):
        closed_regions += (region for region in open_regions if region.bottom < box.top - _MAX_MERGE_GAP)
        open_regions = [region for region in open_regions if region.bottom >= box.top - _MAX_MERGE_GAP]
        while (neighbor := _find_mergeable_region(box, open_regions, valid_edges)) is not None:
            open_regions.remove(neighbor)
            box = BoundingBox.enclosing_bbox([box, neighbor])
        open_regions.append(box)
    return closed_regions + open_regions


def bisect_region(region: BoundingBox, text_boxes: Sequence[BoundingBox], *, is_table: bool) -> list[BoundingBox]:
    """Return the two halves of `region` in reading order, or an empty list if `text_boxes` leave no suitable gap.

    The split is at a wide gap near the center: between prose columns unless `is_table`, or else between lines.
    """
    boxes = [box for box in text_boxes if region.contains_center(box)]
    x = None if is_table else _find_split_position([(box.left, box.right) for box in boxes], region.left, region.right)
    if x is not None:
        left_widths = [box.right - box.left for box in boxes if box.left < x]
        right_widths = [box.right - box.left for box in boxes if box.left >= x]
        if median(left_widths) > _MIN_COLUMN_WIDTH and median(right_widths) > _MIN_COLUMN_WIDTH:
            return [region._replace(right=x), region._replace(left=x)]
    y = _find_split_position([_get_line_core(box) for box in boxes], region.top, region.bottom)
    return [] if y is None else [region._replace(bottom=y), region._replace(top=y)]


def find_insertion_index(box: BoundingBox, blocks: Sequence[Block]) -> int:
    """Return the index in `blocks` at which a block with `box` belongs in the reading order.

    It is after every body block above it or to its left, and before the next one below it or to its right. If there
    is no such block, it is before the next footer, or at the end.
    """
    body_boxes = [
        (index, block.box) for index, block in enumerate(blocks) if block.box and block.type not in NON_BODY_BLOCK_TYPES
    ]
    previous_index = max((index for index, body_box in body_boxes if _is_before(body_box, box)), default=-1)
    footer_indices = (index for index, block in enumerate(blocks) if index > previous_index and block.type == "footer")
    next_indices = (index for index, body_box in body_boxes if index > previous_index and _is_before(box, body_box))
    return next(next_indices, next(footer_indices, len(blocks)))


def compute_crop_canvas(crop_box: BoundingBox) -> BoundingBox:
    """Return the canvas that the model sees for `crop_box`. It has the page's aspect ratio and may extend beyond it."""
    side_length = max(
        1 / _MAX_CROP_MAGNIFICATION,
        (crop_box.right - crop_box.left) / _MAX_CANVAS_FILL_RATIO,
        (crop_box.bottom - crop_box.top) / _MAX_CANVAS_FILL_RATIO,
    )
    left = (crop_box.left + crop_box.right - side_length) / 2
    top = crop_box.top - min(_MAX_CANVAS_TOP_MARGIN * side_length, (side_length - crop_box.bottom + crop_box.top) / 2)
    return BoundingBox(left, top, left + side_length, top + side_length)


def _find_mergeable_region(
    box: BoundingBox, regions: Sequence[BoundingBox], valid_edges: NDArray[np.float64]
) -> BoundingBox | None:
    """Return the latest of the last few `regions` that `box` can merge with, or None."""
    candidates = reversed(regions[-_MAX_MERGE_CANDIDATE_COUNT:])
    return next((region for region in candidates if _can_merge(region, box, valid_edges)), None)


def _can_merge(first: BoundingBox, second: BoundingBox, valid_edges: NDArray[np.float64]) -> bool:
    """Return whether two boxes overlap, or their enclosing box adds little of any box in `valid_edges` [box, 4]."""
    if compute_overlap_ratio(first, second) > _SIGNIFICANT_OVERLAP_RATIO:
        return True
    merged_box = BoundingBox.enclosing_bbox([first, second])
    merged_overlap, first_overlap, second_overlap = compute_intersection_areas([merged_box, first, second], valid_edges)
    valid_areas = (valid_edges[:, 2:] - valid_edges[:, :2]).prod(1)
    return bool((merged_overlap - first_overlap - second_overlap <= _SIGNIFICANT_OVERLAP_RATIO * valid_areas).all())


def _get_line_core(box: BoundingBox) -> tuple[float, float]:
    """Return the top and bottom of `box`, each inset by `_LINE_CORE_INSET` of its height."""
    return (
        (1 - _LINE_CORE_INSET) * box.top + _LINE_CORE_INSET * box.bottom,
        _LINE_CORE_INSET * box.top + (1 - _LINE_CORE_INSET) * box.bottom,
    )


def _find_split_position(intervals: Sequence[tuple[float, float]], start: float, end: float) -> float | None:
    """Return the center of the best gap in `intervals`, by width and nearness to the middle of the range, or None."""
    sorted_intervals = sorted(intervals)
    covered_ends = accumulate((interval_end for _, interval_end in sorted_intervals), max)
    scored_gaps = []
    for gap_start, (gap_end, _) in zip(covered_ends, sorted_intervals[1:], strict=False):
        width = gap_end - gap_start
        if width > 0:
            center = (gap_start + gap_end) / 2
            center_offset = abs((center - start) / (end - start) - 0.5)
            scored_gaps.append((width * (_MAX_SPLIT_CENTER_OFFSET - center_offset), center))
    best_score, best_center = max(scored_gaps, default=(0, 0))
    return best_center if best_score > 0 else None


def _is_before(first: BoundingBox, second: BoundingBox) -> bool:
    """Return whether `first` is above `second` in the same column, or to its left in the same row."""
    overlap = intersect_boxes(
        expand_box(first, -_ORDER_OVERLAP_TOLERANCE), expand_box(second, -_ORDER_OVERLAP_TOLERANCE)
    )
    if overlap.left < overlap.right:
        return first.top + first.bottom < second.top + second.bottom
    return overlap.top < overlap.bottom and first.left < second.left
