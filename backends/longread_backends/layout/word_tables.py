"""Infer tables from word positions alone. Ruling lines are not used, because many tables have few or none."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile
from statistics import median

from longread_backends.layout.blocks import NUMERIC_VALUE_PATTERN, TableCell
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.thresholds import MAX_HEADER_ROW_COUNT
from longread_backends.layout.words import RIGHT_TO_LEFT_PATTERN, Word

MIN_HEADER_CELL_COUNT = 4  # Only a table has this many short phrases side by side.

# In line heights.
_MAX_SAME_LINE_WORD_GAP = 0.7  # within a phrase, between words of one text layer line
_MAX_CROSS_LINE_WORD_GAP = 0.15  # within a phrase, between words of different text layer lines
_MAX_CELL_LINE_GAP = 0.5  # between the lines of one cell
_MAX_ROW_GAP = 2  # between the rows of one table

_MAX_TABULAR_ROW_INDEX_STEP = 2  # Two tabular rows of one table have at most one other row between them.
_SHORT_PHRASE_LENGTH_LIMIT = 25  # characters; the median phrase of a tabular row is shorter
_PHRASES_PER_LOWERCASE_START = 2  # A row without numbers needs more than this, which excludes justified prose.
_MAX_MERGED_COLUMN_GAP = 0.015  # of the page width


@dataclass(frozen=True)
class Phrase:
    """Horizontally adjacent words on one row: a candidate table cell."""

    words: tuple[Word, ...]
    text: str
    box: BoundingBox

    @property
    def is_numeric(self) -> bool:
        """Whether every word is a numeric value."""
        return all(NUMERIC_VALUE_PATTERN.fullmatch(word.text) for word in self.words)


type PhraseRow = list[Phrase]
type ColumnExtent = tuple[float, float]  # (left, right)


def group_words_into_rows(words: Sequence[Word], aspect_ratio: float) -> list[PhraseRow]:
    """Group `words` into rows from top to bottom, and each row into phrases from left to right.

    A phrase keeps the order of `words`. `aspect_ratio` is the page's height divided by its width.
    """
    index_by_word = {word: index for index, word in enumerate(words)}
    word_rows: list[list[Word]] = []
    for word in sorted(words, key=lambda word: word.box.top + word.box.bottom):
        if not word_rows or (word.box.top + word.box.bottom) / 2 > word_rows[-1][0].box.bottom:
            word_rows.append([])
        word_rows[-1].append(word)
    rows = []
    for word_row in word_rows:
        groups: list[list[Word]] = []
        for word in sorted(word_row, key=lambda word: word.box.left):
            if not groups or _is_phrase_boundary(groups[-1][-1], word, aspect_ratio):
                groups.append([])
            groups[-1].append(word)
        rows.append([_build_phrase(sorted(group, key=index_by_word.__getitem__)) for group in groups])
    return rows


def list_row_words(rows: Sequence[PhraseRow]) -> list[Word]:
    return [word for row in rows for phrase in row for word in phrase.words]


def find_tabular_row_groups(rows: Sequence[PhraseRow]) -> Iterator[Sequence[PhraseRow]]:
    """Yield each slice of two or more `rows` that looks like a table.

    A table consists of closely spaced rows of several short phrases, with at most one other row between any two.
    """
    index_groups: list[list[int]] = []
    for index, row in enumerate(rows):
        if not _is_tabular_row(row):
            continue
        if (
            not index_groups
            or index - index_groups[-1][-1] > _MAX_TABULAR_ROW_INDEX_STEP
            or _measure_row_gap(rows[index - 1], row) > _MAX_ROW_GAP
        ):
            index_groups.append([])
        index_groups[-1].append(index)
    for indices in index_groups:
        first_index, last_index = indices[0], indices[-1]
        if last_index > first_index:
            yield rows[first_index : last_index + 1]
        elif _is_header_with_sparse_row(row_pair := rows[first_index : first_index + 2]):
            yield row_pair


def build_table_cells(rows: Sequence[PhraseRow]) -> tuple[TableCell, ...]:
    """Return the cells of the table in `rows`, including empty ones, in row-major order.

    Column 0 is the rightmost if most letters are in a right-to-left script. Wrapped lines are merged into their cells.
    """
    letters = [letter for word in list_row_words(rows) for letter in word.text if letter.isalpha()]
    if 2 * len(RIGHT_TO_LEFT_PATTERN.findall("".join(letters))) > len(letters):
        rows = [[_build_phrase([*map(_mirror_word, phrase.words)]) for phrase in reversed(row)] for row in rows]
    columns = _infer_columns(rows)
    cell_rows: list[list[TableCell]] = []
    for previous_row, row in zip([None, *rows], rows, strict=False):
        cells = _assign_phrases_to_columns(row, columns, len(cell_rows))
        is_adjacent = previous_row and _measure_row_gap(previous_row, row) < _MAX_CELL_LINE_GAP
        if is_adjacent and _is_continuation_row(cell_rows[-1], cells, row):
            suffixes = {cell.column: " " + cell.text for cell in cells}
            cell_rows[-1] = [replace(cell, text=cell.text + suffixes.get(cell.column, "")) for cell in cell_rows[-1]]
        else:
            cell_rows.append(cells)
    return tuple(
        cell for row_index, cells in enumerate(cell_rows) for cell in _add_empty_cells(cells, row_index, len(columns))
    )


def _build_phrase(words: Sequence[Word]) -> Phrase:
    text = " ".join(word.text for word in words)
    return Phrase(tuple(words), text, BoundingBox.enclosing_bbox(word.box for word in words))


def _mirror_word(word: Word) -> Word:
    """Return `word` with its box reflected about the vertical center line of the page."""
    return word._replace(box=word.box._replace(left=1 - word.box.right, right=1 - word.box.left))


def _is_phrase_boundary(left_word: Word, right_word: Word, aspect_ratio: float) -> bool:
    """Return whether the gap between two words is too wide for one phrase. `aspect_ratio` is page height over width."""
    max_gap = _MAX_SAME_LINE_WORD_GAP if left_word.line_index == right_word.line_index else _MAX_CROSS_LINE_WORD_GAP
    line_height = left_word.box.bottom - left_word.box.top
    return right_word.box.left - left_word.box.right > max_gap * aspect_ratio * line_height


def _is_tabular_row(row: PhraseRow) -> bool:
    """Return whether `row` has several short phrases and is not a line of justified prose."""
    has_short_phrases = median(len(phrase.text) for phrase in row) < _SHORT_PHRASE_LENGTH_LIMIT
    if any(phrase.is_numeric for phrase in row):
        return has_short_phrases and len(row) > 1
    lowercase_start_count = sum(phrase.text[0].islower() for phrase in row)
    return has_short_phrases and len(row) > _PHRASES_PER_LOWERCASE_START * max(1, lowercase_start_count)


def _is_header_with_sparse_row(row_pair: Sequence[PhraseRow]) -> bool:
    """Return whether `row_pair` is a table header above a single row in which few cells are filled."""
    if len(row_pair) < 2 or len(row_pair[0]) < MIN_HEADER_CELL_COUNT or _is_tabular_row(row_pair[1]):
        return False
    is_adjacent = _measure_row_gap(*row_pair) < _MAX_ROW_GAP
    return is_adjacent and all(len(phrase.words) < MIN_HEADER_CELL_COUNT for phrase in row_pair[1])


def _measure_row_gap(upper_row: PhraseRow, lower_row: PhraseRow) -> float:
    """Return the vertical gap between two rows, in median phrase heights of `upper_row`."""
    upper_box = BoundingBox.enclosing_bbox(phrase.box for phrase in upper_row)
    lower_box = BoundingBox.enclosing_bbox(phrase.box for phrase in lower_row)
    line_height = median(phrase.box.bottom - phrase.box.top for phrase in upper_row)
    return (lower_box.top - upper_box.bottom) / (line_height or 1)


def _find_overlapping_columns(box: BoundingBox, columns: Sequence[ColumnExtent]) -> list[int]:
    """Return the indices of the `columns` that `box` overlaps or touches horizontally."""
    return [index for index, (left, right) in enumerate(columns) if box.left <= right and left <= box.right]


def _infer_columns(rows: Sequence[PhraseRow]) -> list[ColumnExtent]:
    """Return the column extents of `rows`, from left to right.

    Phrases create or widen columns, starting with the rows that have the most phrases, and narrow phrases before wide
    ones. A phrase that overlaps several columns spans them and changes none.
    """
    columns: list[ColumnExtent] = []
    ranked_boxes = sorted((-len(row), phrase.box.right - phrase.box.left, phrase.box) for row in rows for phrase in row)
    for *_, box in ranked_boxes:
        column_indices = _find_overlapping_columns(box, columns)
        if not column_indices:
            columns = sorted([*columns, (box.left, box.right)])
        elif len(column_indices) == 1:
            left, right = columns[column_indices[0]]
            columns[column_indices[0]] = min(left, box.left), max(right, box.right)
    return _merge_adjacent_columns(columns, rows)


def _merge_adjacent_columns(columns: list[ColumnExtent], rows: Sequence[PhraseRow]) -> list[ColumnExtent]:
    """Merge adjacent `columns` in place, smallest gap first, and return the list.

    Two columns merge if no row fills both, and either they are close or one contains only header cells, which need
    not be aligned with their values.
    """
    rows_by_column: list[set[int]] = [set() for _ in columns]
    for row_index, row in enumerate(rows):
        for phrase in row:
            column_indices = _find_overlapping_columns(phrase.box, columns)
            if len(column_indices) == 1:
                rows_by_column[column_indices[0]].add(row_index)
    header_rows = takewhile(lambda row: not any(phrase.is_numeric for phrase in row), rows[:MAX_HEADER_ROW_COUNT])
    header_row_indices = set(range(len(list(header_rows))))

    def iter_merge_candidates() -> Iterator[tuple[float, int]]:
        """Yield the gap and the left column's index for each pair of columns that can merge."""
        for index, ((_, gap_start), (gap_end, _)) in enumerate(pairwise(columns)):
            gap = gap_end - gap_start
            left_rows, right_rows = rows_by_column[index], rows_by_column[index + 1]
            has_header_only_column = left_rows <= header_row_indices or right_rows <= header_row_indices
            if left_rows.isdisjoint(right_rows) and (gap < _MAX_MERGED_COLUMN_GAP or has_header_only_column):
                yield gap, index

    while candidates := list(iter_merge_candidates()):
        _, index = min(candidates)
        columns[index : index + 2] = [(columns[index][0], columns[index + 1][1])]
        rows_by_column[index : index + 2] = [rows_by_column[index] | rows_by_column[index + 1]]
    return columns


def _assign_phrases_to_columns(row: PhraseRow, columns: Sequence[ColumnExtent], row_index: int) -> list[TableCell]:
    """Return the non-empty cells of `row`. Phrases that share a column are joined into one cell."""
    cells: list[TableCell] = []
    for phrase in (part for unsplit_phrase in row for part in _split_numeric_phrase(unsplit_phrase, columns)):
        column_indices = _find_overlapping_columns(phrase.box, columns)
        if cells and column_indices[0] < cells[-1].column + cells[-1].columns:
            last_cell = cells[-1]
            column_span = max(last_cell.columns, column_indices[-1] + 1 - last_cell.column)
            cells[-1] = replace(last_cell, text=f"{last_cell.text} {phrase.text}", columns=column_span)
        else:
            cells.append(TableCell(phrase.text, row_index, column_indices[0], columns=len(column_indices)))
    return cells


def _split_numeric_phrase(phrase: Phrase, columns: Sequence[ColumnExtent]) -> list[Phrase]:
    """Split `phrase` by column if it has a numeric value and each of its words is in exactly one column.

    Numbers in adjacent columns can be as close together as two words.
    """
    if not any(NUMERIC_VALUE_PATTERN.fullmatch(word.text) for word in phrase.words):
        return [phrase]
    words_by_column: dict[int, list[Word]] = {}
    for word in phrase.words:
        column_indices = _find_overlapping_columns(word.box, columns)
        if len(column_indices) != 1:
            return [phrase]
        words_by_column.setdefault(column_indices[0], []).append(word)
    return [_build_phrase(words_by_column[column_index]) for column_index in sorted(words_by_column)]


def _is_continuation_row(previous_cells: Sequence[TableCell], cells: Sequence[TableCell], row: PhraseRow) -> bool:
    """Return whether `cells`, which were built from `row`, are only wrapped lines of some of `previous_cells`."""
    text_cell_spans = {
        (cell.column, cell.columns) for cell in previous_cells if not NUMERIC_VALUE_PATTERN.fullmatch(cell.text)
    }
    is_below_text_cells = all((cell.column, cell.columns) in text_cell_spans for cell in cells)
    starts_new_row = cells[0].column == 0 and not cells[0].text[0].islower()
    return (
        is_below_text_cells
        and not starts_new_row
        and len(cells) < len(previous_cells)
        and not any(phrase.is_numeric for phrase in row)
    )


def _add_empty_cells(cells: Sequence[TableCell], row_index: int, column_count: int) -> list[TableCell]:
    """Return one row's `cells` in column order, with an empty cell in each column that they do not cover."""
    covered_columns = {cell.column + offset for cell in cells for offset in range(cell.columns)}
    empty_cells = (TableCell("", row_index, column) for column in range(column_count) if column not in covered_columns)
    return sorted([*cells, *empty_cells], key=lambda cell: cell.column)
