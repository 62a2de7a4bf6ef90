"""Infer a table's grid from the text lines inside its bounding box."""

import unicodedata
from collections.abc import Sequence
from itertools import pairwise

from longread_backends.layout.text_lines import (
    TextLine,
    TextSpan,
    compute_enclosing_box,
    get_line_height,
    is_on_same_row,
)

type CellLines = list[TextLine]

_MAX_CELL_COUNT = 10_000  # more than a model can generate
# A table is drawn row by row if it has more than one same-row pair of consecutive lines per this many stacked pairs.
_MAX_STACKED_PAIRS_PER_ROW_PAIR = 4
# The distance between the tops of two stacked lines, in heights of the upper one.
_MIN_STACKED_PITCH_RATIO = 0.5
_MAX_STACKED_PITCH_RATIO = 1.6


def infer_table_grid(lines: Sequence[TextLine]) -> list[list[CellLines]]:
    """Return the lines of each cell, indexed by row and column, or [] if the grid exceeds `_MAX_CELL_COUNT` cells.

    The row with the most cells defines the columns. Every cell goes to the column that it overlaps most.
    """
    rows: list[list[CellLines]] = []
    for cell in sorted(_group_lines_into_cells(lines), key=lambda cell: cell[0].box.top):
        if rows and is_on_same_row(TextLine((), compute_enclosing_box(rows[-1][0])), cell[0]):
            rows[-1].append(cell)
        else:
            rows.append([cell])
    column_boxes = sorted(map(compute_enclosing_box, sorted(rows, key=len)[-1])) if rows else []
    if len(rows) * len(column_boxes) > _MAX_CELL_COUNT:
        return []
    grid: list[list[CellLines]] = []
    for row in rows:
        grid.append([[] for _ in column_boxes])
        for cell in sorted(row, key=compute_enclosing_box):
            left, _, right, _ = compute_enclosing_box(cell)
            overlaps = [min(right, column_box.right) - max(left, column_box.left) for column_box in column_boxes]
            grid[-1][overlaps.index(max(overlaps))] += cell
    return grid


def _group_lines_into_cells(lines: Sequence[TextLine]) -> list[CellLines]:
    """Group `lines`, in content stream order, into cells.

    In a table that is drawn row by row, a line directly below the previous one continues its cell. A lone currency
    symbol is merged with the next line on its row, because financial statements set it apart from the amount.
    """
    stacked_flags = [_is_directly_below(line, previous_line) for previous_line, line in pairwise(lines)]
    row_pair_count = sum(is_on_same_row(previous_line, line) for previous_line, line in pairwise(lines))
    is_row_major = row_pair_count > sum(stacked_flags) / _MAX_STACKED_PAIRS_PER_ROW_PAIR
    cells: list[CellLines] = []
    for line, is_stacked in zip(lines, [False, *stacked_flags], strict=False):
        if cells and _is_currency_symbol(cells[-1][-1]) and is_on_same_row(cells[-1][-1], line):
            symbol_line = cells[-1][-1]
            amount_span = TextSpan(symbol_line.text.strip() + line.text.strip())
            cells[-1][-1] = TextLine((amount_span,), compute_enclosing_box([symbol_line, line]))
        elif is_row_major and is_stacked:
            cells[-1].append(line)
        else:
            cells.append([line])
    return cells


def _is_directly_below(line: TextLine, upper_line: TextLine) -> bool:
    """Return whether `line` starts about one line height below `upper_line` and overlaps it horizontally."""
    height = get_line_height(upper_line)
    pitch = line.box.top - upper_line.box.top
    is_adjacent = _MIN_STACKED_PITCH_RATIO * height < pitch < _MAX_STACKED_PITCH_RATIO * height
    return is_adjacent and line.box.left < upper_line.box.right and upper_line.box.left < line.box.right


def _is_currency_symbol(line: TextLine) -> bool:
    text = line.text.strip()
    return len(text) == 1 and unicodedata.category(text) == "Sc"
