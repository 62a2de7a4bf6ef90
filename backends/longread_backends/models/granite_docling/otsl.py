"""Parse OTSL, the DocTags table format, which has one tag per grid position in row-major order."""

from collections.abc import Sequence
from dataclasses import replace

from longread_backends.layout.blocks import TableCell

_COLUMN_HEADER_TAG = "<ched>"
_MERGE_LEFT_TAG = "<lcel>"
_MERGE_UP_TAG = "<ucel>"
_MERGE_BOTH_TAG = "<xcel>"
_ROW_END_TAG = "<nl>"
TABLE_TAGS = frozenset(
    {"<fcel>", "<ecel>", "<rhed>", _COLUMN_HEADER_TAG, _MERGE_LEFT_TAG, _MERGE_UP_TAG, _MERGE_BOTH_TAG, _ROW_END_TAG}
)
_SECTION_ROW_TAG = "<srow>"  # This is the only OTSL tag that the model generates as ordinary text tokens.


def parse_cells(tagged_texts: Sequence[tuple[str, str]]) -> tuple[TableCell, ...]:
    """Return the cells of a table, given as (tag, following text) pairs.

    Rows may differ in length. A merge tag that does not extend a cell to a rectangle becomes a cell of its own.
    """
    rows = _split_rows(tagged_texts)
    covered_positions: set[tuple[int, int]] = set()
    cells = []
    for row_index, row in enumerate(rows):
        for column_index, (tag, text) in enumerate(row):
            if (row_index, column_index) in covered_positions:
                continue
            cell = TableCell(text, row_index, column_index, header=tag == _COLUMN_HEADER_TAG)
            cell = _expand_cell_span(cell, rows, covered_positions)
            covered_positions.update(
                (row_index + i, column_index + j) for i in range(cell.rows) for j in range(cell.columns)
            )
            cells.append(cell)
    return tuple(cells)


def _split_rows(tagged_texts: Sequence[tuple[str, str]]) -> list[list[tuple[str, str]]]:
    """Group `tagged_texts` into non-empty rows. Text after `<nl>`, and each `<srow>` in a text, adds a cell."""
    rows: list[list[tuple[str, str]]] = [[]]
    for tag, following_text in tagged_texts:
        text, *section_texts = (part.strip() for part in following_text.split(_SECTION_ROW_TAG))
        if tag == _ROW_END_TAG:
            rows.append([])
        if tag != _ROW_END_TAG or text:
            rows[-1].append((tag, text))
        rows[-1] += [(_SECTION_ROW_TAG, section_text) for section_text in section_texts]
    return [row for row in rows if row]


def _expand_cell_span(
    cell: TableCell, rows: list[list[tuple[str, str]]], covered_positions: set[tuple[int, int]]
) -> TableCell:
    """Return `cell` extended rightward and then downward over the empty, uncovered merge tags in `rows`."""

    def can_merge(row_index: int, column_index: int, *merge_tags: str) -> bool:
        exists = row_index < len(rows) and column_index < len(rows[row_index])
        if not exists or (row_index, column_index) in covered_positions:
            return False
        tag, text = rows[row_index][column_index]
        return tag in merge_tags and not text

    colspan = rowspan = 1
    while can_merge(cell.row, cell.column + colspan, _MERGE_LEFT_TAG):
        colspan += 1
    while all(can_merge(cell.row + rowspan, cell.column + j, _MERGE_UP_TAG, _MERGE_BOTH_TAG) for j in range(colspan)):
        rowspan += 1
    return replace(cell, rows=rowspan, columns=colspan)
