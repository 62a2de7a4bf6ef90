"""Assign each raster block its lines in the page image. Points are complex numbers, in upright page widths."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, count, pairwise

import numpy as np

from longread.documents.page_data import RenderedPage
from longread.documents.raster import LineExtent
from longread.exporters.glyph_widths import estimate_glyph_width
from longread.exporters.line_alignment.line_breaking import Float64Array, break_text_into_lines
from longread.exporters.line_alignment.table_rows import align_table_rows
from longread.exporters.mathml import strip_latex_markup
from longread_backends.layout.blocks import Block, build_text_grid
from longread_backends.layout.geometry import FULL_PAGE_BOX, BoundingBox, compute_area, compute_containment_matrix
from longread_backends.layout.words import RIGHT_TO_LEFT_PATTERN

_MIN_TEXT_LAYER_LETTER_RATIO = 0.25  # a block with fewer of its letters in the text layer is raster text
_FULL_CONTAINMENT_RATIO = 0.85  # of a line's length; more counts the same, since a box is seldom exact
_MIN_OVERHANG_LINE_HEIGHTS = 2  # by which a line must extend past one block to belong to another too
_MAX_OVERHANG_RATIO = 0.4  # caps that, as a ratio of the line's length
_LINE_SAMPLE_COUNT = 40  # points along a line that are tested against each box
_MAX_ROW_OFFSET_LINE_HEIGHTS = 0.6  # between the centers of two lines in one row
_LINE_PITCH_EM = 1.2  # assumed where no line was detected
_MIN_BOX_SIDE = 1e-3  # in page widths

AlignedLines = list[tuple[str, LineExtent]]


def find_raster_blocks(page: RenderedPage, blocks: Sequence[Block]) -> list[bool]:
    """Return, for each block, whether the model wrote it and most of its text is absent from the text layer."""
    words = page.detected_text.words
    containment = compute_containment_matrix(
        (block.box or FULL_PAGE_BOX for block in blocks), (word.box for word in words)
    )
    letter_counts = containment @ np.array([len(word.text) for word in words])
    return [
        block.source == "model"
        and letter_count < _MIN_TEXT_LAYER_LETTER_RATIO * sum(map(str.isalnum, block.text))
        and not (letter_count and block.type == "formula")
        for block, letter_count in zip(blocks, letter_counts.tolist(), strict=True)
    ]


def align_block_lines(page: RenderedPage, blocks: Sequence[Block]) -> list[AlignedLines]:
    """Return the text and the extent of each line of each raster block, and an empty list for any other block."""
    boxes = [_scale_to_page_widths(block.box or FULL_PAGE_BOX, page.aspect_ratio) for block in blocks]
    raster_flags = find_raster_blocks(page, blocks)
    indices_by_area = sorted(compress(count(), raster_flags), key=lambda index: compute_area(boxes[index]))
    raster_boxes = {index: boxes[index] for index in indices_by_area}
    extents_by_block: list[list[LineExtent]] = [[] for _ in blocks]
    for extent in page.detected_text.line_extents:
        for index, part in _split_extent_among_boxes(extent, raster_boxes):
            extents_by_block[index].append(part)
    return [
        (_convert_model_lines(block, page.aspect_ratio) or _align_block_text(block, box, extents)) if is_raster else []
        for block, box, extents, is_raster in zip(blocks, boxes, extents_by_block, raster_flags, strict=True)
    ]


def _convert_model_lines(block: Block, aspect_ratio: float) -> AlignedLines:
    """Return `block.lines`, which a model that boxes each line provides, as texts and extents."""
    lines = []
    for line in block.lines or ():
        top_left, top_right, _, bottom_left = (complex(x, y * aspect_ratio) for x, y in line.corners)
        lines.append((line.text, LineExtent(top_left, top_right - top_left, bottom_left - top_left, ())))
    return lines


def _scale_to_page_widths(box: BoundingBox, aspect_ratio: float) -> BoundingBox:
    return BoundingBox(box.left, box.top * aspect_ratio, box.right, box.bottom * aspect_ratio)


def _split_extent_among_boxes(extent: LineExtent, boxes: Mapping[int, BoundingBox]) -> Iterator[tuple[int, LineExtent]]:
    """Yield the key of each box that owns a part of the line `extent`, with that part.

    The line goes to the first of the boxes that contain most of it, and in part to those beside that box.
    """
    offsets = (np.arange(_LINE_SAMPLE_COUNT) + 0.5) / _LINE_SAMPLE_COUNT
    start_point = extent.origin + extent.height_vector / 2
    points = start_point + offsets * extent.length_vector
    tolerance = abs(extent.height_vector) / 4
    min_y, max_y = sorted([start_point.imag, (start_point + extent.length_vector).imag])
    inside_masks = {
        index: (left <= points.real)
        & (points.real <= right)
        & (top - tolerance <= points.imag)
        & (points.imag <= bottom + tolerance)
        for index, (left, top, right, bottom) in boxes.items()
        if top - tolerance <= max_y and min_y <= bottom + tolerance
    }
    min_ratio = min(_MAX_OVERHANG_RATIO, _MIN_OVERHANG_LINE_HEIGHTS * abs(extent.height_vector / extent.length_vector))
    offsets_by_box: dict[int, Float64Array] = {}
    for index in sorted(inside_masks, key=lambda index: -min(inside_masks[index].mean(), _FULL_CONTAINMENT_RATIO)):
        if inside_masks[index].mean() > min_ratio and all(
            _are_side_by_side(boxes[index], boxes[other]) for other in offsets_by_box
        ):
            offsets_by_box[index] = offsets[inside_masks[index]]
    indices = sorted(offsets_by_box, key=lambda index: offsets_by_box[index].mean())
    cuts = [0, *((offsets_by_box[a].max() + offsets_by_box[b].min()) / 2 for a, b in pairwise(indices)), 1]
    for index, (start, end) in zip(indices, pairwise(cuts), strict=False):
        if start < end:
            yield index, _slice_extent(extent, start, end)


def _are_side_by_side(first: BoundingBox, second: BoundingBox) -> bool:
    """Return whether the boxes overlap horizontally by less than a quarter of the narrower one's width."""
    overlap = min(first.right, second.right) - max(first.left, second.left)
    return 4 * overlap < min(box.right - box.left for box in (first, second))


def _slice_extent(extent: LineExtent, start: float, end: float) -> LineExtent:
    """Return the part of `extent` between the ratios `start` and `end` of its length, without a gap at either end."""
    start = next((right for left, right in extent.gaps if left <= start <= right < end), start)
    end = next((left for left, right in extent.gaps if start < left <= end <= right), end)
    inner_gaps = (gap for gap in extent.gaps if start < gap[0] and gap[1] < end)
    gaps = tuple(((left - start) / (end - start), (right - start) / (end - start)) for left, right in inner_gaps)
    return LineExtent(
        extent.origin + start * extent.length_vector, (end - start) * extent.length_vector, extent.height_vector, gaps
    )


def _align_block_text(block: Block, box: BoundingBox, extents: Sequence[LineExtent]) -> AlignedLines:
    """Distribute the text of `block` over the detected lines `extents`, or over `box` if there are none."""
    if block.cells:
        texts = ["\t".join(filter(None, map(strip_latex_markup, row))) for row in build_text_grid(block.cells)]
    else:
        texts = [strip_latex_markup(f"{block.marker or ''} {block.text}", is_formula=block.type == "formula")]
    texts = [text for text in texts if text]
    full_text = " ".join(texts)
    if not full_text:
        return []
    is_right_to_left = 2 * len(RIGHT_TO_LEFT_PATTERN.findall(full_text)) > sum(map(str.isalpha, full_text))
    rows = _group_extents_into_rows(extents or _estimate_line_extents(full_text, box), is_right_to_left)
    if block.cells:
        parts = list(align_table_rows(texts, rows, is_right_to_left))
    else:
        parts = [(full_text, [extent for row in rows for extent in row])]
    lines: AlignedLines = []
    for text, part_extents in parts:
        reading_extents = [*map(_mirror_gaps, part_extents)] if is_right_to_left else part_extents
        lines += zip(break_text_into_lines(text, reading_extents), part_extents, strict=True)
    return [(text, extent) for text, extent in lines if text]


def _mirror_gaps(extent: LineExtent) -> LineExtent:
    return extent._replace(gaps=tuple((1 - right, 1 - left) for left, right in reversed(extent.gaps)))


def _group_extents_into_rows(extents: Sequence[LineExtent], is_right_to_left: bool) -> list[list[LineExtent]]:
    """Return the lines by row, in reading order, at any skew. Vertical lines follow each other from right to left.

    A line perpendicular to the majority is dropped, since the detector can take a column of numbers for a line.
    """
    is_horizontal = sum(abs(extent.length_vector.real) - abs(extent.length_vector.imag) for extent in extents) > 0
    extents = [
        extent
        for extent in extents
        if (abs(extent.length_vector.real) > abs(extent.length_vector.imag)) == is_horizontal
    ]
    direction = sum(extent.length_vector * abs(extent.length_vector) for extent in extents)
    deskewed_centers = {
        extent: (extent.origin + (extent.length_vector + extent.height_vector) / 2) * abs(direction) / direction
        for extent in extents
    }
    rows: list[list[LineExtent]] = []
    for extent in sorted(extents, key=lambda extent: deskewed_centers[extent].imag):
        max_offset = _MAX_ROW_OFFSET_LINE_HEIGHTS * abs(extent.height_vector)
        if rows and deskewed_centers[extent].imag - deskewed_centers[rows[-1][0]].imag < max_offset:
            rows[-1].append(extent)
        else:
            rows.append([extent])
    return [sorted(row, key=lambda extent: deskewed_centers[extent].real, reverse=is_right_to_left) for row in rows]


def _estimate_line_extents(text: str, box: BoundingBox) -> list[LineExtent]:
    """Return as many evenly spaced lines as `text` needs to fill `box`, with at least one word for each."""
    width = max(_MIN_BOX_SIDE, box.right - box.left)
    height = max(_MIN_BOX_SIDE, box.bottom - box.top)
    text_width_em = sum(map(estimate_glyph_width, text))
    line_count = min(1 + text.count(" "), max(1, round(math.sqrt(text_width_em * height / width / _LINE_PITCH_EM))))
    return [
        LineExtent(complex(box.left, box.top + height * index / line_count), width, 1j * height / line_count, ())
        for index in range(line_count)
    ]
