"""Parse Unlimited-OCR's single-line HTML tables, tolerating unbalanced tags and malformed attribute quoting."""

import html
import re
from collections.abc import Iterator

from longread_backends.layout.blocks import TableCell

_TAG_PATTERN = re.compile(r"<(/?)(table|thead|tbody|tfoot|tr|td|th)((?:\s[^<>]{0,200})?)(?:>|(?<![a-z])(?=<)|\Z)")
_ENTITY_PATTERN = re.compile(r"&#?\w{1,12};")
_MAX_SPANNED_COLUMN_COUNT = 200  # A `colspan` is clipped so that it does not extend past this many table columns.


def parse_cells(table_html: str) -> tuple[TableCell, ...]:
    """Return the cells of `table_html` in row-major order. Spans are clipped so that no two cells overlap."""
    rows = _split_rows(table_html)
    first_free_rows: list[int] = []  # For each column, the index of the first row that no earlier cell covers.
    cells = []
    for row_index, row in enumerate(rows):
        column_index = 0
        for tag, attributes, text in row:
            while column_index < len(first_free_rows) and first_free_rows[column_index] > row_index:
                column_index += 1
            max_colspan = max(1, min(_parse_span("colspan", attributes), _MAX_SPANNED_COLUMN_COUNT - column_index))
            spanned_columns = first_free_rows[column_index : column_index + max_colspan]
            occupied_offsets = (offset for offset, free_row in enumerate(spanned_columns) if free_row > row_index)
            colspan = next(occupied_offsets, max_colspan)
            rowspan = min(_parse_span("rowspan", attributes), len(rows) - row_index)
            first_free_rows[column_index : column_index + colspan] = [row_index + rowspan] * colspan
            cells.append(TableCell(text, row_index, column_index, rowspan, colspan, header=tag == "th"))
            column_index += colspan
    return tuple(cells)


def _split_rows(table_html: str) -> list[list[tuple[str, str, str]]]:
    """Return the (tag, attributes, text) of each cell, by row. Text outside any cell becomes a cell of its own."""
    rows: list[list[tuple[str, str, str]]] = [[]]
    for closing_slash, tag, attributes, text in _split_at_tags(table_html):
        if tag == "tr" and (closing_slash or rows[-1]):  # A row is empty if cells from earlier rows span all of it.
            rows.append([])
        if (tag in ("td", "th") and not closing_slash) or text:
            rows[-1].append((tag, attributes, text))
    return rows if rows[-1] else rows[:-1]


def _split_at_tags(table_html: str) -> Iterator[tuple[str, str, str, str]]:
    """Yield ("/" or "", tag name, attributes, following text) for each table tag. Other tags are kept as text.

    The first item has an empty tag name and holds the text before the first tag. In the text, entities are unescaped,
    and `<br>` and runs of whitespace become one space.
    """
    parts = ["", "", "", *_TAG_PATTERN.split(table_html)]
    for start in range(0, len(parts), 4):
        closing_slash, tag, attributes, content = parts[start : start + 4]
        text = _ENTITY_PATTERN.sub(lambda entity: html.unescape(entity[0]), re.sub(r"<br ?/?>", " ", content))
        yield closing_slash, tag, attributes, " ".join(text.split())


def _parse_span(attribute_name: str, attributes: str) -> int:
    """Return the value of `attribute_name` ("colspan" or "rowspan") in `attributes`, or 1 if it is missing or 0."""
    match = re.search(rf"{attribute_name}\s*=\s*[\"']?(\d{{1,4}})", attributes)
    return max(1, int(match[1])) if match else 1
