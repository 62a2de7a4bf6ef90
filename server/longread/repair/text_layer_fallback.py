"""Build blocks from the visible words of a trusted text layer, where the model's output is wrong or missing."""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from itertools import groupby
from statistics import median

from longread.documents.page_data import RenderedPage
from longread.repair.paragraph_splitting import split_paragraph
from longread.repair.regions import find_insertion_index, merge_boxes_into_regions
from longread.validation.coverage import is_text_region
from longread.validation.page_validation import PageValidation
from longread.validation.text_layer_comparison import TextLayerComparison
from longread_backends.layout.blocks import (
    Block,
    BlockType,
    build_table_block,
    extract_list_marker,
    infer_heading_level,
)
from longread_backends.layout.geometry import FULL_PAGE_BOX, BoundingBox, compute_area, expand_box, intersect_boxes
from longread_backends.layout.paragraphs import BlockRole, PageLayout
from longread_backends.layout.text_lines import TextLine, TextSpan, get_line_height
from longread_backends.layout.text_normalization import compose_accents, join_hyphenated_lines, normalize_paragraph
from longread_backends.layout.thresholds import BLOCK_BOX_TOLERANCE, DISTINCT_SIZE_RATIO, MAX_HEADING_LINE_COUNT
from longread_backends.layout.word_tables import (
    PhraseRow,
    build_table_cells,
    find_tabular_row_groups,
    group_words_into_rows,
    list_row_words,
)
from longread_backends.layout.words import Word, group_words_by_line, join_words

# More than one, because a removed block may have compensated for words that another block lacks.
_MAX_FALLBACK_ROUND_COUNT = 3
_HEADER_FOOTER_CHARACTER_LIMIT = 100  # Text of this length is body text that extends into a margin.
_MIN_TABLE_NOTE_WIDTH_RATIO = 0.3  # Of the table's width. A row with a single phrase this wide is a note, not a cell.
_BLOCK_TYPE_BY_ROLE: Mapping[BlockRole, BlockType] = {
    role: role for role in ("list_item", "caption", "header", "footer", "margin")
}


def apply_text_layer_fallback(validation: PageValidation) -> PageValidation:
    """Replace or remove the blocks that mismatch the text layer, and add blocks for the words that are in none.

    The page must have a trusted text layer, and `detected_text.words` must already exclude hidden words.
    """
    builder = _FallbackBlockBuilder(validation.page)
    for _ in range(_MAX_FALLBACK_ROUND_COUNT):
        assert validation.text_layer_comparison, "The page must have a trusted text layer."
        blocks = builder.correct_blocks(validation.blocks, validation.text_layer_comparison)
        if blocks == validation.blocks:
            break
        validation = validation.with_blocks(blocks)
    return validation


def sort_new_blocks_by_text_layer(validation: PageValidation, original_blocks: Set[Block]) -> PageValidation:
    """Sort each run of blocks that are not in `original_blocks` by text layer order, since crops can span columns."""
    assert validation.text_layer_comparison, "The page must have a trusted text layer."
    word_indices = {word: index for index, word in enumerate(validation.page.detected_text.words)}
    blocks: list[Block] = []
    blocks_with_words = zip(validation.blocks, validation.text_layer_comparison.words_by_block, strict=True)
    for is_sortable, run in groupby(blocks_with_words, lambda pair: pair[0] not in original_blocks and bool(pair[1])):
        pairs = list(run)
        if is_sortable:
            pairs.sort(key=lambda pair: word_indices[pair[1][0]])
        blocks += (block for block, _ in pairs)
    return validation.with_blocks(blocks)


def is_misclassified_figure(page: RenderedPage, block: Block, block_words: Sequence[Word]) -> bool:
    """Return whether `block` is labeled a figure, but its text layer words `block_words` show that it is text."""
    return block.type == "figure" and is_text_region(
        page.foreground_mask, block.box or FULL_PAGE_BOX, len(block_words), [word.box for word in block_words]
    )


class _FallbackBlockBuilder:
    """Builds paragraphs and tables from the text layer words of one page."""

    def __init__(self, page: RenderedPage) -> None:
        self._word_indices = {word: index for index, word in enumerate(page.detected_text.words)}
        self._page = page
        self._aspect_ratio = page.aspect_ratio
        self._median_word_height = median([word.box.bottom - word.box.top for word in page.detected_text.words] or [0])

    def correct_blocks(self, old_blocks: Sequence[Block], comparison: TextLayerComparison) -> list[Block]:
        """Return the blocks after one fallback round. `comparison` must be that of `old_blocks`."""
        blocks = []
        unassigned_words = [*comparison.unassigned_words]
        for index, (block, words) in enumerate(zip(old_blocks, comparison.words_by_block, strict=True)):
            if not comparison.has_mismatch(index):
                blocks.append(block)
            elif words and comparison.has_matching_box(index) and not is_misclassified_figure(self._page, block, words):
                adjacent_words = _find_adjacent_words(block, unassigned_words)
                unassigned_words = [word for word in unassigned_words if word not in adjacent_words]
                blocks += self._rebuild_block(block, self._sort_words([*words, *adjacent_words]))
            else:
                unassigned_words += words
        unassigned_words = self._sort_words(unassigned_words)
        line_boxes = (line.box for line in _build_text_lines(unassigned_words))
        for region in merge_boxes_into_regions(line_boxes, [block.box for block in blocks if block.box]):
            insertion_index = find_insertion_index(region, blocks)
            region_words = [word for word in unassigned_words if region.contains_center(word.box)]
            blocks[insertion_index:insertion_index] = self._build_blocks(region_words)
            unassigned_words = [word for word in unassigned_words if not region.contains_center(word.box)]
        return blocks

    def _sort_words(self, words: Sequence[Word]) -> list[Word]:
        """Return `words` in text layer order."""
        return sorted(words, key=self._word_indices.__getitem__)

    def _rebuild_block(self, block: Block, words: Sequence[Word]) -> list[Block]:
        """Return the replacement of `block`, built from `words`. It keeps the model's block type and correct lines."""
        if block.type == "table":
            return self._build_table_with_notes(group_words_into_rows(words, self._aspect_ratio))
        if fragments := split_paragraph(block, words):
            return [
                fragment.block if fragment.matches_text_layer else _replace_block_text(fragment.block, fragment.words)
                for fragment in fragments
            ]
        return [_replace_block_text(block, words)]

    def _build_table_with_notes(self, rows: Sequence[PhraseRow]) -> list[Block]:
        """Return a table for `rows`, with paragraphs for the title and notes that a table's box often includes."""
        left, _, right, _ = BoundingBox.enclosing_bbox(word.box for word in list_row_words(rows))
        if all(len(row) == 1 for row in rows):
            return list(self._build_paragraphs(list_row_words(rows)))
        min_note_width = _MIN_TABLE_NOTE_WIDTH_RATIO * (right - left)
        cell_row_indices = [
            index
            for index, row in enumerate(rows)
            if len(row) > 1 or row[0].box.right - row[0].box.left < min_note_width
        ]
        start = next(index for index, row in enumerate(rows) if len(row) > 1)
        stop = cell_row_indices[-1] + 1
        return [
            *self._build_paragraphs(list_row_words(rows[:start])),
            _build_table(rows[start:stop]),
            *self._build_paragraphs(list_row_words(rows[stop:])),
        ]

    def _build_blocks(self, words: Sequence[Word]) -> list[Block]:
        """Return tables for the tabular rows of `words` and paragraphs for the rest, in reading order."""
        row_groups = list(find_tabular_row_groups(group_words_into_rows(words, self._aspect_ratio)))
        table_words = {word for rows in row_groups for word in list_row_words(rows)}
        blocks = list(self._build_paragraphs([word for word in words if word not in table_words]))
        for table in map(_build_table, row_groups):
            blocks.insert(find_insertion_index(table.box or FULL_PAGE_BOX, blocks), table)
        return blocks

    def _build_paragraphs(self, words: Sequence[Word]) -> Iterator[Block]:
        """Yield a block for each paragraph of `words`, with a type inferred from its layout."""
        layout = PageLayout(_build_text_lines(words))
        start = 0
        while start < len(layout.lines):
            stop, box, role = layout.get_paragraph(start)
            yield self._build_paragraph(layout.lines[start:stop], box, role)
            start = stop

    def _build_paragraph(self, lines: Sequence[TextLine], box: BoundingBox, role: BlockRole) -> Block:
        """Return a heading if `lines` are few and tall, and otherwise a block of the type that `role` implies."""
        text = _normalize_prose("\n".join(line.text for line in lines))
        has_heading_size = (
            len(lines) <= MAX_HEADING_LINE_COUNT
            and min(map(get_line_height, lines)) > DISTINCT_SIZE_RATIO * self._median_word_height
        )
        if has_heading_size and role != "margin" and not text[0].islower():
            return Block("heading", box, text, "text_layer", level=infer_heading_level(text, 1))
        is_body_in_margin = role in ("header", "footer") and len(text) >= _HEADER_FOOTER_CHARACTER_LIMIT
        block_type = "text" if is_body_in_margin else _BLOCK_TYPE_BY_ROLE.get(role, "text")
        level = 1 if block_type == "list_item" else None
        return extract_list_marker(Block(block_type, box, text, "text_layer", level=level))


def _replace_block_text(block: Block, words: Sequence[Word]) -> Block:
    """Return `block` with the text of `words` and a box that includes them. A formula becomes a text block."""
    text = join_words(words) if block.type == "code" else _normalize_prose(join_words(words))
    box = BoundingBox.enclosing_bbox([block.box or words[0].box, *(word.box for word in words)])
    block_type = "text" if block.type == "formula" else block.type
    return extract_list_marker(
        replace(block, type=block_type, box=box, text=text, source="text_layer", confidence=None)
    )


def _find_adjacent_words(block: Block, unassigned_words: Sequence[Word]) -> set[Word]:
    """Return the `unassigned_words` in lines that touch or nearly touch the box of `block`; none for a figure."""
    if block.box is None or block.type == "figure":
        return set()
    search_box = expand_box(block.box, BLOCK_BOX_TOLERANCE)
    return {
        word
        for line_box, line in group_words_by_line(unassigned_words)
        if compute_area(intersect_boxes(search_box, line_box))
        for word in line
    }


def _build_table(rows: Sequence[PhraseRow]) -> Block:
    box = BoundingBox.enclosing_bbox(word.box for word in list_row_words(rows))
    return replace(build_table_block(box, build_table_cells(rows)), source="text_layer")


def _normalize_prose(text: str) -> str:
    """Join the lines of `text` into one paragraph, undoing hyphenation and composing accents."""
    return compose_accents(normalize_paragraph(join_hyphenated_lines(text)))


def _build_text_lines(words: Sequence[Word]) -> tuple[TextLine, ...]:
    return tuple(TextLine((TextSpan(join_words(line)),), box) for box, line in group_words_by_line(words))
