"""Validate table structure against the positions of the text layer's words."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from longread_backends.layout.blocks import NUMERIC_VALUE_PATTERN, Block, TableCell
from longread_backends.layout.word_tables import (
    MIN_HEADER_CELL_COUNT,
    PhraseRow,
    find_tabular_row_groups,
    group_words_into_rows,
    list_row_words,
)
from longread_backends.layout.words import Word

_MAX_COMPARED_WORD_COUNT = 1000  # The comparison is pairwise.
_MAX_CELL_LINE_WORD_COUNT = 6  # A text block with a longer line is not a table cell.
_MIN_TABLE_ROW_COUNT = 3  # Fewer aligned rows are not taken for a table.
_MIN_LEADING_NUMBER_CELL_COUNT = 3  # A row whose number comes first, not last, needs this many cells to be tabular.


def count_misplaced_numbers(cells: Sequence[TableCell], words: Sequence[Word]) -> int:
    """Return how many numbers and row labels of `cells` contradict the positions of the table's text layer `words`.

    If numbers of different cells were merged into one, return the count of those pairs instead.
    """
    located_cells = _locate_cells(cells, words)[:_MAX_COMPARED_WORD_COUNT]
    merged_pair_count = _count_merged_number_pairs(cells, words)
    if merged_pair_count or not located_cells:
        return merged_pair_count
    grid_positions = np.array([(cell.row, cell.column, cell.rows, cell.columns) for cell, _ in located_cells])
    row, column, row_span, column_span = grid_positions.T[..., None]  # Each is [word, 1].
    left, top, right, bottom = np.array([word.box for _, word in located_cells]).T[..., None]
    # [i, j]: word i precedes word j in the table, but not on the page.
    has_row_conflict = (row + row_span <= row.T) & ((top + bottom) / 2 >= top.T)
    has_column_conflict = (column + column_span <= column.T) & ((left + right) / 2 >= left.T)
    is_numeric = np.array([[_is_numeric_cell(cell)] for cell, _ in located_cells])
    # A label is checked only for its row, and only against numbers.
    conflicts = (has_row_conflict & (is_numeric | is_numeric.T)) | (has_column_conflict & is_numeric & is_numeric.T)
    return int(conflicts.any(1).sum())


def _locate_cells(cells: Sequence[TableCell], words: Sequence[Word]) -> list[tuple[TableCell, Word]]:
    """Pair each cell with those of its key words that occur exactly once both in `cells` and in `words`."""
    reference_counts = Counter(word.text for word in words)
    unique_words = {word.text: word for word in words if reference_counts[word.text] == 1}
    generated_counts = Counter(text for cell in cells for text in cell.text.split())
    return [
        (cell, unique_words[text])
        for cell in cells
        for text in _get_key_words(cell)
        if text in unique_words and generated_counts[text] == 1
    ]


def _get_key_words(cell: TableCell) -> list[str]:
    """Return all words of a numeric cell, none of any other header cell, and the first word of a label."""
    if _is_numeric_cell(cell):
        return cell.text.split()
    return [] if cell.header else cell.text.split()[:1]


def _count_merged_number_pairs(cells: Sequence[TableCell], words: Sequence[Word]) -> int:
    """Count the pairs of numbers from `words` that are adjacent in a cell, but not in any line of the text layer."""
    reference_texts = {word.text for word in words}
    adjacent_pairs = {
        (first.text, second.text) for first, second in pairwise(words) if first.line_index == second.line_index
    }
    cell_pairs = (pair for cell in cells if _is_numeric_cell(cell) for pair in pairwise(cell.text.split()))
    return sum(reference_texts.issuperset(pair) and pair not in adjacent_pairs for pair in cell_pairs)


def _is_numeric_cell(cell: TableCell) -> bool:
    """Return whether every word of `cell` is a number, which is also true of an empty cell."""
    return all(map(NUMERIC_VALUE_PATTERN.fullmatch, cell.text.split()))


def find_fragmented_table_blocks(
    blocks: Sequence[Block],
    words_by_block: Sequence[Sequence[Word]],
    unassigned_words: Sequence[Word],
    aspect_ratio: float,
) -> set[int]:
    """Return the indices of the generated text blocks that are really table cells, and of tables that they extend.

    `aspect_ratio` is the page's height divided by its width.
    """
    block_index_by_word: dict[Word, int | None] = dict.fromkeys(unassigned_words)
    for index, (block, words) in enumerate(zip(blocks, words_by_block, strict=True)):
        if block.type == "text" and _count_longest_line_words(words) <= _MAX_CELL_LINE_WORD_COUNT:
            block_index_by_word |= dict.fromkeys(words, index)
    if len(block_index_by_word) < _MIN_TABLE_ROW_COUNT:
        return set()
    for index, block in enumerate(blocks):
        if block.type == "table":
            block_index_by_word |= dict.fromkeys(words_by_block[index], index)
    fragment_indices: set[int] = set()
    for rows in find_tabular_row_groups(group_words_into_rows([*block_index_by_word], aspect_ratio)):
        block_counts = [len({block_index_by_word[phrase.words[0]] for phrase in row}) for row in rows]
        split_row_count = sum(count > 1 and _is_numeric_row(row) for count, row in zip(block_counts, rows, strict=True))
        if block_counts[0] >= MIN_HEADER_CELL_COUNT or split_row_count >= _MIN_TABLE_ROW_COUNT:
            table_words = set(list_row_words(rows))
            fragment_indices |= {
                index
                for index in {block_index_by_word[word] for word in table_words}
                if index is not None
                and (blocks[index].type != "table" or table_words.issuperset(words_by_block[index]))
            }
    return {index for index in fragment_indices if blocks[index].source == "model"}


def _count_longest_line_words(words: Sequence[Word]) -> int:
    return max(Counter(word.line_index for word in words).values(), default=0)


def _is_numeric_row(row: PhraseRow) -> bool:
    """Return whether `row` ends with a number, or starts with one and has several more cells."""
    return row[-1].is_numeric or (row[0].is_numeric and len(row) >= _MIN_LEADING_NUMBER_CELL_COUNT)
