"""The model-independent blocks that model output is parsed into, and operations on list items and tables."""

import re
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.thresholds import MAX_HEADER_ROW_COUNT

type BlockType = Literal[
    "title",
    "heading",
    "text",
    "list_item",
    "checkbox",
    "table",
    "formula",
    "code",
    "figure",
    "caption",
    "footnote",
    "header",
    "footer",
    "margin",
]

NON_BODY_BLOCK_TYPES = frozenset({"header", "footer", "margin"})

# Matches a leading bullet or item number. Group 1 is the number with its punctuation, such as "3.".
LIST_MARKER_PATTERN = re.compile(r"(?:(\d{1,9}[.)])\s+|[-*–—]\s+(?![\s\d])|[•·‣◦▪■□●○►▶➢✓❖\uf000-\uf0ff]\s*)(?=\S)")
# Matches a number, a date, a price or a percentage.
NUMERIC_VALUE_PATTERN = re.compile(r"[^\w\s]{0,2} ?\d[\d.,/:-]*[^\w\s]{0,2}")
_YEAR_PATTERN = re.compile(r"(19|20)\d\d")
# Matches a section number such as "2.1". Group 1 holds the components after the first.
_SECTION_NUMBER_PATTERN = re.compile(r"(?:\d{1,2}|[A-Z](?=\.))((?:\.\d{1,2})*)\.?\s")


@dataclass(frozen=True)
class TableCell:
    """A table cell at the 0-based position (`row`, `column`) that spans `rows` rows and `columns` columns."""

    text: str
    row: int
    column: int
    rows: int = 1
    columns: int = 1
    header: bool = False


@dataclass(frozen=True)
class RasterTextLine:
    """A line of text that the page contains only as pixels, with its bounding quadrilateral."""

    text: str
    corners: tuple[tuple[float, float], ...]  # (x, y), clockwise from the top left in the text's own orientation


@dataclass(frozen=True)
class Block:
    """A layout element of a page. The field names are keys of the JSON result.

    `text` is plain text, except for LaTeX in a formula and between `$` signs. Each field from `level` on applies only
    to the block types named beside it.
    """

    type: BlockType
    box: BoundingBox | None
    text: str
    source: Literal["model", "text_layer"] = "model"
    confidence: float | None = None  # from 0 to 1
    continues: bool | None = None  # True if it continues the previous block, and was split off only for its `source`.
    lines: tuple[RasterTextLine, ...] | None = None  # Set where the block's text exists only as pixels.
    region: str | None = None  # the model's own name for this page region, such as "sender"
    level: int | None = None  # heading: its level; list_item: its depth; both start at 1
    marker: str | None = None  # list_item: its number, such as "3."
    selected: bool | None = None  # checkbox
    language: str | None = None  # code
    cells: tuple[TableCell, ...] | None = None  # table
    image: str | None = None  # figure: a data URL, if requested


def infer_heading_level(text: str, default_level: int) -> int:
    """Return the depth of the section number that starts `text` (2 for "3.1"), or `default_level` if it has none.

    The models do not report a heading's depth.
    """
    section_number = _SECTION_NUMBER_PATTERN.match(text)
    return 1 + section_number[1].count(".") if section_number else default_level


def extract_list_marker(block: Block) -> Block:
    """Remove a list item's leading bullet or number from `text`, keeping a number in `marker`.

    Any other block is returned unchanged.
    """
    if block.type == "list_item" and (marker := LIST_MARKER_PATTERN.match(block.text)):
        return replace(block, text=block.text[marker.end() :], marker=marker[1])
    return block


def build_text_grid(cells: tuple[TableCell, ...]) -> list[list[str]]:
    """Return the text of `cells`, indexed by row and column. A spanning cell fills only its top left position."""
    column_count = max((cell.column + cell.columns for cell in cells), default=0)
    row_count = max((cell.row + cell.rows for cell in cells), default=0)
    grid = [[""] * column_count for _ in range(row_count)]
    for cell in cells:
        grid[cell.row][cell.column] = cell.text
    return grid


def build_table_block(box: BoundingBox | None, cells: tuple[TableCell, ...]) -> Block:
    """Return a table block whose `text` has one line of tab-separated values for each row of `cells`."""
    return Block("table", box, "\n".join(map("\t".join, build_text_grid(cells))), cells=cells)


def concatenate_tables(first_table: Block, *other_tables: Block) -> Block | None:
    """Append the rows of `other_tables` to `first_table`, dropping the header rows that they repeat.

    Return None if any table has no cells or the column counts differ.
    """
    if not first_table.cells:
        return None
    cells = [*first_table.cells]
    first_grid = build_text_grid(first_table.cells)
    header_rows = _infer_header_rows(first_grid)
    row_count = len(first_grid)
    for table in other_tables:
        if not table.cells:
            return None
        grid = build_text_grid(table.cells)
        if len(grid[0]) != len(first_grid[0]):
            return None
        row_pairs = zip(header_rows, grid, strict=False)
        repeated_row_count = len(list(takewhile(lambda pair: pair[0] == pair[1], row_pairs)))
        if any(cell.row < repeated_row_count < cell.row + cell.rows for cell in table.cells):
            repeated_row_count = 0  # Dropping the rows would cut through a spanning cell.
        body_cells = (cell for cell in table.cells if cell.row >= repeated_row_count)
        cells += (replace(cell, row=cell.row - repeated_row_count + row_count, header=False) for cell in body_cells)
        row_count += len(grid) - repeated_row_count
    return replace(first_table, text=build_table_block(None, tuple(cells)).text, cells=tuple(cells))


def _infer_header_rows(grid: list[list[str]]) -> list[list[str]]:
    """Return up to MAX_HEADER_ROW_COUNT rows above the first number that is not a year, or else the first row."""
    numeric_row_indices = (
        index
        for index, row in enumerate(grid)
        if any(NUMERIC_VALUE_PATTERN.fullmatch(text) and not _YEAR_PATTERN.fullmatch(text) for text in row)
    )
    return grid[: min(MAX_HEADER_ROW_COUNT, next(numeric_row_indices, 1))]
