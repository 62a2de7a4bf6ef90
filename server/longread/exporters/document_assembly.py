"""Assemble pages into one document, joining the blocks that page breaks split."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from longread.common.result import Document, Page, Usage
from longread.exporters.block_merging import join_block_fragments, merge_continued_blocks
from longread.exporters.markdown import to_markdown
from longread_backends.layout.blocks import (
    NON_BODY_BLOCK_TYPES,
    NUMERIC_VALUE_PATTERN,
    Block,
    build_text_grid,
    concatenate_tables,
)
from longread_backends.layout.thresholds import HEADER_FOOTER_MARGIN

_MIN_RUNNING_LINE_PAGE_COUNT = 3  # a running header or footer is on this many pages, and on half of all
_MAX_SPLIT_TABLE_MARGIN = 0.3  # ratio of the page's height, from its edge to a table that continues there
_MIN_SPLIT_PARAGRAPH_BYTES = 40  # UTF-8; a shorter block is a label, and does not continue
_FLOAT_BLOCK_TYPES = ("figure", "caption", "footnote", "table")  # may lie between the halves of a paragraph
_SENTENCE_END_PATTERN = re.compile(r"[.!?:;…。！？：；؟][\"'”’»)\]」』]*(?:\$\^\{[^{}]*\}\$| ?\[[\d, –-]+\]|\d{1,2})?$")
_CONTINUATION_PATTERN = re.compile(r"(?:[,-]|\b(?:the|of|and|an?))$")
_PAGE_NUMBER_PLACEHOLDER = "\0"


def assemble_document(model_name: str, pages: Sequence[Page], usage: Usage) -> Document:
    return Document(model_name, assemble_markdown(pages), tuple(pages), usage)


def assemble_markdown(pages: Sequence[Page]) -> str:
    return to_markdown(assemble_blocks(pages))


def assemble_blocks(pages: Sequence[Page]) -> list[Block]:
    """Return the body blocks of `pages`, with each paragraph or table that a page break split joined into one."""
    bodies = _extract_body_blocks(pages)
    # For each body block, the fragments of its joined block. The halves of a split block share one list.
    fragments_by_page = [[[block] for block in body] for body in bodies]
    for previous, current in pairwise(range(len(pages))):
        if pages[previous].number + 1 != pages[current].number:
            continue
        split = _find_split_table(pages[previous], bodies[previous], pages[current], bodies[current])
        split = split or _find_split_paragraph(bodies[previous], bodies[current])
        if split:
            previous_index, current_index = split
            fragments = fragments_by_page[previous][previous_index]
            fragments.append(bodies[current][current_index])
            fragments_by_page[current][current_index] = fragments
    unique_fragments = {id(fragments): fragments for page in fragments_by_page for fragments in page}
    return [join_block_fragments(fragments) for fragments in unique_fragments.values()]


def _extract_body_blocks(pages: Sequence[Page]) -> list[list[Block]]:
    """Return each page's blocks without headers, footers and empty blocks.

    Models label some running headers and footers as text, so a text block in the top or bottom margin that recurs on
    half of `pages` is kept once, or not at all if it has the page number.
    """
    page_counts = Counter(
        key for page in pages for key in {_get_running_line_key(block, page) for block in page.blocks} if key
    )
    min_page_count = max(_MIN_RUNNING_LINE_PAGE_COUNT, len(pages) / 2)
    running_keys = {key for key, count in page_counts.items() if count >= min_page_count}
    omitted_keys = {key for key in running_keys if _PAGE_NUMBER_PLACEHOLDER in key}

    def iter_body_blocks(page: Page) -> Iterator[Block]:
        for block in page.blocks:
            key = _get_running_line_key(block, page)
            if block.type not in NON_BODY_BLOCK_TYPES and (block.text or block.image) and key not in omitted_keys:
                yield block
            omitted_keys.update(running_keys & {key})

    return [merge_continued_blocks(iter_body_blocks(page)) for page in pages]


def _get_running_line_key(block: Block, page: Page) -> str | None:
    """Return the text of a block in the top or bottom margin, with a placeholder for the page number, or else None.

    A block with a decimal number or a currency sign is content wherever it lies.
    """
    if block.type != "text" or not block.box or re.search(r"\d[.,]\d|[$£€¥]", block.text):
        return None
    if (
        block.box.bottom > HEADER_FOOTER_MARGIN * page.height
        and block.box.top < (1 - HEADER_FOOTER_MARGIN) * page.height
    ):
        return None
    return re.sub(rf"\b{page.number}\b", _PAGE_NUMBER_PLACEHOLDER, block.text, count=1)


def _find_split_table(
    previous_page: Page, previous_blocks: Sequence[Block], page: Page, blocks: Sequence[Block]
) -> tuple[int, int] | None:
    """Return the indices in `previous_blocks` and in `blocks` of a table that continues across the page break."""
    upper_index = _find_first_index(range(len(previous_blocks))[::-1], previous_blocks, ("footnote",))
    if upper_index is None or not blocks:
        return None
    upper = previous_blocks[upper_index]
    lower = blocks[0]
    if not concatenate_tables(upper, lower) or not upper.box or not lower.box:
        return None
    if upper.box.bottom < (1 - _MAX_SPLIT_TABLE_MARGIN) * previous_page.height:
        return None
    upper_rows = build_text_grid(upper.cells or ())
    lower_rows = build_text_grid(lower.cells or ())
    # Words at the top of a column that ended in a number are another table's header.
    is_continued = upper_rows[0] == lower_rows[0] or not any(
        NUMERIC_VALUE_PATTERN.fullmatch(upper_text) and lower_text and not re.search(r"\d", lower_text)
        for upper_text, lower_text in zip(upper_rows[-1], lower_rows[0], strict=True)
    )
    return (upper_index, 0) if is_continued and lower.box.top < _MAX_SPLIT_TABLE_MARGIN * page.height else None


def _find_split_paragraph(previous_blocks: Sequence[Block], blocks: Sequence[Block]) -> tuple[int, int] | None:
    """Return the indices in `previous_blocks` and in `blocks` of a paragraph that continues across the page break."""
    upper_index = _find_first_index(range(len(previous_blocks))[::-1], previous_blocks, _FLOAT_BLOCK_TYPES)
    lower_index = _find_first_index(range(len(blocks)), blocks, _FLOAT_BLOCK_TYPES)
    if upper_index is None or lower_index is None:
        return None
    upper = previous_blocks[upper_index]
    lower = blocks[lower_index]
    is_unfinished = (
        upper.type in ("text", "list_item")
        and len(upper.text.encode()) > _MIN_SPLIT_PARAGRAPH_BYTES
        and not _SENTENCE_END_PATTERN.search(upper.text[-40:])
    )
    initial = lower.text[:1]
    is_continued = (initial.isalpha() and not initial.isupper()) or _CONTINUATION_PATTERN.search(upper.text[-5:])
    return (upper_index, lower_index) if is_unfinished and lower.type == "text" and is_continued else None


def _find_first_index(indices: Iterable[int], blocks: Sequence[Block], skipped_types: Sequence[str]) -> int | None:
    """Return the first of `indices` whose block has none of `skipped_types`."""
    return next((index for index in indices if blocks[index].type not in skipped_types), None)
