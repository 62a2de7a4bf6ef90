"""Assign the detected lines to the rows of a table, whose cells may wrap."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

from longread.documents.raster import LineExtent
from longread.exporters.glyph_widths import estimate_glyph_width
from longread.exporters.line_alignment.line_breaking import measure_foreground_length

_MAX_LINES_PER_TABLE_ROW = 12  # bounds the search, unless the mean per row is higher
_WRAPPED_LINE_COST_EM = 0.5  # for each line of a table row after its first
_UNDETECTED_ROW_COST_EM = 3  # for a table row with no line
_MIN_CELL_OVERLAP_LINE_HEIGHTS = 0.5  # horizontal, between two lines of one cell


def align_table_rows(
    row_texts: Sequence[str], line_extent_rows: Sequence[Sequence[LineExtent]], is_right_to_left: bool
) -> Iterator[tuple[str, list[LineExtent]]]:
    """Yield the text of each table row with its line extents, cell by cell. A row with no line joins the next."""
    pending_texts: list[str] = []
    for text, (first, stop) in zip(row_texts, _assign_line_ranges(row_texts, line_extent_rows), strict=True):
        pending_texts.append(text)
        if first < stop:
            yield "\t".join(pending_texts), _sort_by_cell(line_extent_rows[first:stop], is_right_to_left)
            pending_texts = []


def _assign_line_ranges(
    texts: Sequence[str], line_extent_rows: Sequence[Sequence[LineExtent]]
) -> list[tuple[int, int]]:
    """Return the (start, stop) in `line_extent_rows` for each of `texts`, by dynamic programming over their widths.

    The ranges are consecutive, and the last is never empty.
    """
    text_widths = [sum(map(estimate_glyph_width, text.replace("\t", ""))) for text in texts]
    cumulative_widths = [0, *accumulate(sum(map(measure_foreground_length, row)) for row in line_extent_rows)]
    cumulative_widths = [value * sum(text_widths) / cumulative_widths[-1] for value in cumulative_widths]
    max_line_count = max(_MAX_LINES_PER_TABLE_ROW, math.ceil(len(line_extent_rows) / len(texts)))
    best_by_row: list[dict[int, tuple[float, int]]] = [{0: (0, 0)}]  # stop: (cost, start)
    for index, text_width in enumerate(text_widths, 1):
        best_by_stop: dict[int, tuple[float, int]] = {}
        best_by_row.append(best_by_stop)
        for first, (cost, _) in best_by_row[-2].items():
            min_stop = first + 1 if index == len(text_widths) else first
            for stop in range(min_stop, min(first + max_line_count, len(line_extent_rows)) + 1):
                row_cost = abs(cumulative_widths[stop] - cumulative_widths[first] - text_width) + (
                    _WRAPPED_LINE_COST_EM * (stop - first - 1) if first < stop else _UNDETECTED_ROW_COST_EM
                )
                best_by_stop[stop] = min(best_by_stop.get(stop, (math.inf, 0)), (cost + row_cost, first))
    ranges = []
    stop = len(line_extent_rows)
    for best_by_stop in reversed(best_by_row[1:]):
        first = best_by_stop[stop][1]
        ranges.append((first, stop))
        stop = first
    return ranges[::-1]


def _sort_by_cell(rows: Sequence[Sequence[LineExtent]], is_right_to_left: bool) -> list[LineExtent]:
    """Return the lines of one table row, grouped into cells by their horizontal overlap, in reading order."""
    if len(rows) == 1:
        return [*rows[0]]
    original_indices = {extent: index for index, extent in enumerate(extent for row in rows for extent in row)}
    cells: list[list[LineExtent]] = []
    right = -math.inf
    for extent in sorted(original_indices, key=lambda extent: extent.origin.real):
        if extent.origin.real > right - _MIN_CELL_OVERLAP_LINE_HEIGHTS * abs(extent.height_vector):
            cells.append([])
        cells[-1].append(extent)
        right = max(right, (extent.origin + extent.length_vector).real)
    return [
        extent
        for cell in cells[:: -1 if is_right_to_left else 1]
        for extent in sorted(cell, key=original_indices.__getitem__)
    ]
