"""Validate blocks against a trusted text layer. Each word is expected in the block whose box contains it."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from longread.documents.foreground import erode_mask, get_box_slices, rasterize_boxes
from longread.documents.page_data import RenderedPage
from longread.validation.issues import ValidationIssue
from longread.validation.output_checks import TABLE_AS_TEXT_REASON
from longread.validation.table_cells import count_misplaced_numbers, find_fragmented_table_blocks
from longread.validation.term_matching import TermCounts, is_numeric_term
from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import (
    FULL_PAGE_BOX,
    BoundingBox,
    compute_area,
    compute_containment_matrix,
    compute_intersection_areas,
    expand_box,
)
from longread_backends.layout.thresholds import BLOCK_BOX_TOLERANCE
from longread_backends.layout.words import Word, group_words_by_line, join_words

# Margins around a block's box, in page fractions.
_SYMBOL_MARGIN = 0.012  # Single letters within it are the block's symbols.
_NEIGHBOR_MARGIN = 0.04  # The block's extra terms may match words within it.

_MAX_WORD_MISMATCH_RATIO = 0.03  # Of a block's terms. No number may mismatch.
_MAX_RASTER_FOREGROUND_RATIO = 0.5  # If more of a block's foreground is outside all words, its source is raster text.
_MISLOCATED_EXTRA_TERM_RATIO = 0.4  # From this ratio of extra terms, a block does not transcribe its own box.
# A formula must have this ratio of the ASCII letters and digits in its box, less this count.
_MIN_FORMULA_CHARACTER_RECALL = 0.5
_FORMULA_CHARACTER_ALLOWANCE = 2


class TextLayerComparison:
    """The term differences between each block and the text layer words in its box.

    `words_by_block` has the words of each block, and `unassigned_words` those that no block accounts for.
    """

    def __init__(self, page: RenderedPage, blocks: Sequence[Block]) -> None:
        words = page.detected_text.words
        self._blocks = blocks
        self.words_by_block, outside_words = _assign_words_to_blocks(words, blocks)
        word_mask = rasterize_boxes((word.box for word in words), margin_cells=1)
        self._foreground_mask = erode_mask(page.foreground_mask)
        self._raster_mask = erode_mask(page.foreground_mask & ~word_mask)
        self._missing_terms: list[Counter[str]] = []  # For each block: in the text layer only.
        self._extra_terms: list[Counter[str]] = []  # For each block: in the output only.
        self._term_counts: list[int] = []
        for block, block_words in zip(blocks, self.words_by_block, strict=True):
            missing_terms, extra_terms, term_count = _compare_terms(block, block_words)
            self._missing_terms.append(missing_terms)
            self._extra_terms.append(extra_terms)
            self._term_counts.append(term_count)
        self.unassigned_words = self._reconcile_nearby_terms(outside_words)
        self._table_fragment_indices = find_fragmented_table_blocks(
            blocks, self.words_by_block, self.unassigned_words, page.aspect_ratio
        )

    def can_verify_block(self, block_index: int) -> bool:
        """Return whether the text layer is a reference for the block. It lacks formula structure and raster text."""
        block = self._blocks[block_index]
        if block.type == "formula" or block.source == "text_layer":
            return block.source == "text_layer"
        if block.box is None:
            return True
        box_slices = get_box_slices(block.box, len(self._foreground_mask))
        # An eroded cell stands for a 2 x 2 square, so the last row and column reach outside the box.
        raster_cell_count = np.count_nonzero(self._raster_mask[box_slices][:-1, :-1])
        foreground_cell_count = np.count_nonzero(self._foreground_mask[box_slices][:-1, :-1])
        return bool(raster_cell_count <= _MAX_RASTER_FOREGROUND_RATIO * foreground_cell_count)

    def compute_agreement_ratio(self, block_index: int) -> float:
        """Return 1 minus the ratio of the block's missing or extra terms, whichever are more."""
        mismatch_count = max(self._missing_terms[block_index].total(), self._extra_terms[block_index].total())
        return 1 - mismatch_count / max(1, self._term_counts[block_index])

    def has_mismatch(self, block_index: int) -> bool:
        """Return whether the block differs from the text layer enough to be an issue."""
        return self._get_mismatch_reason(block_index) is not None

    def has_matching_box(self, block_index: int) -> bool:
        """Return whether the block transcribes the words in its box, however poorly, and is not a table fragment."""
        block = self._blocks[block_index]
        extra_term_count = self._extra_terms[block_index].total()
        has_few_extra_terms = extra_term_count < _MISLOCATED_EXTRA_TERM_RATIO * self._term_counts[block_index]
        is_located = has_few_extra_terms or block.type in ("table", "figure")
        return is_located and block_index not in self._table_fragment_indices

    def find_issues(self) -> Iterator[ValidationIssue]:
        """Yield an issue for each mismatching block, and one for all unassigned words."""
        for index, (block, words) in enumerate(zip(self._blocks, self.words_by_block, strict=True)):
            if reason := self._get_mismatch_reason(index):
                boxes = (BoundingBox.enclosing_bbox([block.box, *(word.box for word in words)]),) if block.box else ()
                yield ValidationIssue(reason, max(1, self._term_counts[index]), boxes, index, is_spurious=not words)
        if self.unassigned_words:
            term_count = TermCounts(join_words(self.unassigned_words), is_table_text=True).terms.total()
            reason = f"{term_count} of the page's words and numbers are in no block."
            line_boxes = tuple(box for box, _ in group_words_by_line(self.unassigned_words))
            yield ValidationIssue(reason, term_count, line_boxes)

    def _reconcile_nearby_terms(self, outside_words: Sequence[Word]) -> list[Word]:
        """Cancel each block's extra terms against nearby words, and return the `outside_words` that remain unmatched.

        Boxes are imprecise, so extra terms may be words outside all boxes, or a neighbor's missing terms. Two blocks
        that have swapped terms are not reconciled. This updates `_missing_terms` and `_extra_terms`.
        """
        search_boxes = [
            expand_box(block.box, _NEIGHBOR_MARGIN) if block.box else FULL_PAGE_BOX for block in self._blocks
        ]
        surplus_indices = [index for index, extra_terms in enumerate(self._extra_terms) if extra_terms]
        surplus_boxes = [search_boxes[index] for index in surplus_indices]

        def find_surplus_neighbors(box: BoundingBox) -> list[int]:
            positions = np.flatnonzero(compute_intersection_areas([box], surplus_boxes))
            return [surplus_indices[position] for position in positions]

        unmatched_words = []
        for line_box, line in group_words_by_line(outside_words):
            if not self._reconcile_line(line_box, line, find_surplus_neighbors(line_box)):
                unmatched_words += line
        deficit_indices = [index for index, missing_terms in enumerate(self._missing_terms) if missing_terms]
        for index in deficit_indices:
            for neighbor_index in find_surplus_neighbors(search_boxes[index]):
                is_swap = self._missing_terms[neighbor_index] & self._extra_terms[index]
                if not is_swap:
                    matched_terms = self._missing_terms[index] & self._extra_terms[neighbor_index]
                    self._missing_terms[index] -= matched_terms
                    self._extra_terms[neighbor_index] -= matched_terms
        return unmatched_words

    def _reconcile_line(self, line_box: BoundingBox, line: Sequence[Word], neighbor_indices: Sequence[int]) -> bool:
        """Return whether `line`, which is outside all boxes, is accounted for.

        It is if the blocks at `neighbor_indices` have all its terms as extra terms, which are then consumed. A line
        with no terms at all is ignored, as is a line of single letters at the edge of a block.
        """
        terms = TermCounts(join_words(line)).terms
        if not terms:
            is_at_block_edge = any(
                block.box and expand_box(block.box, _SYMBOL_MARGIN).contains_center(line_box) for block in self._blocks
            )
            return is_at_block_edge or not TermCounts(join_words(line), is_table_text=True).terms
        if not terms <= sum((self._extra_terms[index] for index in neighbor_indices), Counter[str]()):
            return False
        for index in neighbor_indices:
            matched_terms = terms & self._extra_terms[index]
            terms -= matched_terms
            self._extra_terms[index] -= matched_terms
        return True

    def _get_mismatch_reason(self, block_index: int) -> str | None:
        """Return the issue reason for the block's first failing comparison, or None if it matches the text layer."""
        block = self._blocks[block_index]
        words = self.words_by_block[block_index]
        missing_terms = self._missing_terms[block_index]
        if block.type == "formula":
            return None if _is_complete_formula(block, words) else "A formula lacks much of what is printed."
        if block.type == "figure" and not block.text:
            return "The model took text for part of a picture." if missing_terms else None
        extra_terms = self._extra_terms[block_index]
        if extra_terms and not self.can_verify_block(block_index):
            extra_terms = Counter()
        number_count = max(sum(map(is_numeric_term, terms.elements())) for terms in (missing_terms, extra_terms))
        if number_count:
            return f"{number_count} of the numbers in a {_describe_block_type(block)} disagree with the PDF's text."
        word_count = max(missing_terms.total(), extra_terms.total())
        if word_count > _MAX_WORD_MISMATCH_RATIO * self._term_counts[block_index]:
            return f"{word_count} of the words in a {_describe_block_type(block)} disagree with the PDF's text."
        misplaced_count = count_misplaced_numbers(block.cells, words) if block.cells and block.source == "model" else 0
        if misplaced_count:
            return f"{misplaced_count} of a table's numbers are not in their own row or column."
        return TABLE_AS_TEXT_REASON if block_index in self._table_fragment_indices else None


def _assign_words_to_blocks(words: Sequence[Word], blocks: Sequence[Block]) -> tuple[list[list[Word]], list[Word]]:
    """Return the words of each block, and the words in no block.

    A word belongs to the smallest box that contains its center, or else to the smallest whose margin does.
    """
    boxes_by_area = sorted(
        (compute_area(block.box), index, block.box) for index, block in enumerate(blocks) if block.box
    )
    boxes = [box for *_, box in boxes_by_area]
    block_indices = [index for _, index, _ in boxes_by_area]
    expanded_boxes = [expand_box(box, BLOCK_BOX_TOLERANCE) for box in boxes]
    containment = compute_containment_matrix([*boxes, *expanded_boxes], (word.box for word in words))
    # A final row that contains every word selects the list of words in no block.
    first_rows = np.vstack([containment, np.ones(len(words), bool)]).argmax(0).tolist()
    list_index_by_row = [*block_indices, *block_indices, len(blocks)]
    word_lists: list[list[Word]] = [[] for _ in range(len(blocks) + 1)]
    for word, row in zip(words, first_rows, strict=True):
        word_lists[list_index_by_row[row]].append(word)
    return word_lists[:-1], word_lists[-1]


def _compare_terms(block: Block, words: Sequence[Word]) -> tuple[Counter[str], Counter[str], int]:
    """Return the terms of `words` that `block` lacks, its extra terms, and the larger term count of the two.

    A formula has neither missing nor extra terms, since it is compared by characters.
    """
    reference_text = join_words(words)
    is_table = block.type == "table"
    generated = TermCounts(block.text, is_table_text=is_table)
    if block.type != "formula" and reference_text.replace("\n", " ") == block.text:  # The common case.
        return Counter(), Counter(), generated.terms.total()
    reference = TermCounts(reference_text, is_table_text=is_table)
    term_count = max(reference.terms.total(), generated.terms.total())
    if block.type == "formula":
        return Counter(), Counter(), term_count
    missing_terms = reference.find_terms_missing_from(generated) - TermCounts(block.marker or "").terms
    return missing_terms, generated.find_terms_missing_from(reference), term_count


def _is_complete_formula(block: Block, words: Sequence[Word]) -> bool:
    """Return whether the text of `block` has enough of the ASCII letters and digits in `words`."""
    reference_characters = Counter(char for word in words for char in word.text if char.isascii() and char.isalnum())
    matched_count = (reference_characters & Counter(block.text)).total()
    return matched_count >= _MIN_FORMULA_CHARACTER_RECALL * reference_characters.total() - _FORMULA_CHARACTER_ALLOWANCE


def _describe_block_type(block: Block) -> str:
    return "paragraph" if block.type == "text" else block.type.replace("_", " ")
