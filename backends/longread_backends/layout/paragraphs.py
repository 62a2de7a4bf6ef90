"""Infer a page's paragraphs and their roles from the geometry of its text layer."""

import re
from collections.abc import Sequence
from itertools import pairwise
from statistics import median
from typing import Literal, NamedTuple

from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.text_lines import (
    TextLayer,
    TextLine,
    compute_enclosing_box,
    get_line_height,
    is_on_same_row,
    is_vertical_line,
)
from longread_backends.layout.thresholds import DISTINCT_SIZE_RATIO, HEADER_FOOTER_MARGIN, MAX_HEADING_LINE_COUNT

# A "group" is a container of other blocks. A "margin" is vertical text at the side of the page.
type BlockRole = Literal[
    "text", "heading", "list_item", "caption", "formula", "table", "figure", "header", "footer", "margin", "group"
]

_LIST_MARKER_PATTERN = re.compile(
    r"\s*(?:[•·‣◦▪■●○►➢✓\ue000-\uf8ff\ufffd]|[-–*]\s|\(?(?:\d\d?|[a-z]|[ivx]+)[.)](?!\S)|\[\d+\]\s)"
)
_CAPTION_PATTERN = re.compile(r"\s*(?:fig|tab|abb)\w*\.?\s*\d[\d.-]{0,9}\s*(?:[:|]|\.\s)", re.IGNORECASE)
_PROSE_WORD_PATTERN = re.compile("[a-z]{4}")

_CHARACTERS_PER_WEIGHT = 20  # In the median line height, a line counts once more per this many characters.
_MIN_FORMULA_CHARACTERS_PER_WORD = 25  # A formula has more characters than this per match of `_PROSE_WORD_PATTERN`.

# The pitch is the distance between the tops of consecutive rows, in median line heights.
_PITCH_SAMPLE_MIN_ROW_LENGTH = 25  # characters; only a longer row gives a sample
_MIN_PITCH = 0.9  # line heights; a smaller distance between rows is no sample
_MAX_PITCH = 2.6  # line heights; a larger distance is a gap between blocks
_MIN_PITCH_SAMPLE_COUNT = 3  # With fewer samples, the default is used.
_PITCH_QUANTILE_DIVISOR = 3  # The estimate is the 1/3 quantile of the samples.
_DEFAULT_PITCH = 1.3  # line heights

_RIGHT_EDGE_LOOKBACK_ROW_COUNT = 2  # The column's right edge is taken from a row and this many rows before it.
# In fractions of the page width.
_MIN_SHORT_ROW_GAP = 0.12  # between the end of a short row and the column's right edge
_MIN_INDENT = 0.008  # of the page width, from the previous row's left edge
_MIN_SAME_ROW_GAP = -0.05  # between two lines that are merged into one row; negative is an overlap
_MAX_SAME_ROW_GAP = 0.06  # of the page width; lines that are further apart stay separate rows


class Paragraph(NamedTuple):
    """The extent and the inferred role of a range of consecutive lines."""

    end_index: int  # the index after its last line
    box: BoundingBox
    role: BlockRole


class PageLayout:
    """A partition of a text layer into paragraphs, each a range of consecutive lines in content stream order."""

    def __init__(self, lines: TextLayer, *, one_block_per_line: bool = False) -> None:
        """Find the paragraph boundaries in `lines`. With `one_block_per_line`, every row is its own paragraph."""
        self.lines = lines
        self._median_line_height = _compute_median_line_height(lines)
        row_start_indices, rows = _merge_lines_into_rows(lines)
        self._pitch = _estimate_pitch(rows, self._median_line_height)
        start_indices = [
            line_index
            for row_index, line_index in enumerate(row_start_indices)
            if row_index == 0 or one_block_per_line or self._is_paragraph_start(rows, row_index)
        ]
        # For each line, the end index of its paragraph.
        self._end_indices = [end for start, end in pairwise([*start_indices, len(lines)]) for _ in range(start, end)]
        self._paragraph_cache: dict[int, Paragraph] = {}

    def is_paragraph_end(self, end_index: int) -> bool:
        """Return whether the line before `end_index` is the last of its paragraph."""
        return self._end_indices[end_index - 1] == end_index

    def get_paragraph(self, start_index: int) -> Paragraph:
        """Return the range from line `start_index`, which may be any line, to the end of that line's paragraph."""
        if start_index not in self._paragraph_cache:
            end_index = self._end_indices[start_index]
            lines = self.lines[start_index:end_index]
            paragraph = Paragraph(end_index, compute_enclosing_box(lines), self._infer_role(lines))
            self._paragraph_cache[start_index] = paragraph
        return self._paragraph_cache[start_index]

    def _infer_role(self, lines: Sequence[TextLine]) -> BlockRole:
        """Classify the paragraph `lines` by its position, font size, font weight and text."""
        box = compute_enclosing_box(lines)
        text = " ".join(line.text for line in lines)
        has_large_font = max(map(get_line_height, lines)) > DISTINCT_SIZE_RATIO * self._median_line_height
        if is_vertical_line(lines[0]):
            return "margin"
        if box.bottom < HEADER_FOOTER_MARGIN and not has_large_font:
            return "header"
        if box.top > 1 - HEADER_FOOTER_MARGIN:
            return "footer"
        if _CAPTION_PATTERN.match(text):
            return "caption"
        if len(lines) <= MAX_HEADING_LINE_COUNT and (has_large_font or all(map(_is_bold, lines))):
            return "heading"
        if _LIST_MARKER_PATTERN.match(text):
            return "list_item"
        if "=" in text and _MIN_FORMULA_CHARACTERS_PER_WORD * len(_PROSE_WORD_PATTERN.findall(text)) < len(text):
            return "formula"
        return "text"

    def _is_paragraph_start(self, rows: Sequence[TextLine], row_index: int) -> bool:
        """Return whether `rows[row_index]` starts a new paragraph after the previous row. `row_index` is at least 1."""
        previous_row, row = rows[row_index - 1], rows[row_index]
        min_height, max_height = sorted((get_line_height(previous_row), get_line_height(row)))
        is_adjacent = 0 < row.box.top - previous_row.box.top < DISTINCT_SIZE_RATIO * self._pitch * max_height
        if not is_adjacent or max_height > DISTINCT_SIZE_RATIO * min_height:
            return True
        is_in_other_column = row.box.left > previous_row.box.right or row.box.right < previous_row.box.left
        if is_in_other_column or _LIST_MARKER_PATTERN.match(row.text):
            return True
        nearby_rows = rows[max(0, row_index - _RIGHT_EDGE_LOOKBACK_ROW_COUNT) : row_index + 1]
        column_right = max(nearby_row.box.right for nearby_row in nearby_rows)
        is_previous_short = previous_row.box.right < column_right - _MIN_SHORT_ROW_GAP
        if _is_bold(previous_row) and not _is_bold(row) and is_previous_short:
            return True
        is_indented = row.box.left > previous_row.box.left + _MIN_INDENT
        has_first_line_indent = is_indented and not _LIST_MARKER_PATTERN.match(previous_row.text)
        follows_sentence_end = previous_row.text.rstrip().endswith((".", ":", "?", "!", "。"))
        return follows_sentence_end and (has_first_line_indent or is_previous_short)


def _compute_median_line_height(lines: TextLayer) -> float:
    """Return the median height of `lines`, weighted by text length, or 0 if there are none."""
    heights = [get_line_height(line) for line in lines for _ in range(1 + len(line.text) // _CHARACTERS_PER_WEIGHT)]
    return median(heights or [0])


def _estimate_pitch(rows: Sequence[TextLine], line_height: float) -> float:
    """Return the typical distance between the tops of two rows of one paragraph, in units of `line_height`."""
    distances = sorted(
        lower_row.box.top - upper_row.box.top
        for upper_row, lower_row in pairwise(rows)
        if len(upper_row.text) > _PITCH_SAMPLE_MIN_ROW_LENGTH
    )
    pitches = [
        distance / line_height
        for distance in distances
        if _MIN_PITCH * line_height < distance < _MAX_PITCH * line_height
    ]
    if len(pitches) < _MIN_PITCH_SAMPLE_COUNT:
        return _DEFAULT_PITCH
    return pitches[len(pitches) // _PITCH_QUANTILE_DIVISOR]


def _merge_lines_into_rows(lines: TextLayer) -> tuple[list[int], list[TextLine]]:
    """Merge consecutive lines that are adjacent on one baseline. Return each row's first line index, and the rows."""
    start_indices: list[int] = []
    rows: list[TextLine] = []
    for index, line in enumerate(lines):
        if rows and _is_row_continuation(rows[-1], line):
            row = rows[-1]
            wider_part = max(row, line, key=lambda part: part.box.right - part.box.left)
            box = wider_part.box._replace(left=row.box.left, right=max(row.box.right, line.box.right))
            rows[-1] = TextLine(row.spans + line.spans, box)
        else:
            start_indices.append(index)
            rows.append(line)
    return start_indices, rows


def _is_row_continuation(row: TextLine, line: TextLine) -> bool:
    """Return whether `line` is level with `row` and starts close to its right edge."""
    return is_on_same_row(row, line) and _MIN_SAME_ROW_GAP < line.box.left - row.box.right < _MAX_SAME_ROW_GAP


def _is_bold(line: TextLine) -> bool:
    return all(span.is_bold for span in line.spans if span.text.strip())
