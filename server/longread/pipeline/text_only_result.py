"""Build the page result for a model that outputs no bounding boxes. Such pages are validated but never repaired."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

from longread.common.result import Page
from longread.documents.page_data import RenderedPage
from longread.exporters.markdown import to_markdown
from longread.pipeline.page_result import build_page_result
from longread.validation.output_checks import count_block_words
from longread.validation.page_validation import PageValidation
from longread.validation.term_matching import normalize_alphanumeric
from longread_backends.layout.blocks import Block, RasterTextLine
from longread_backends.layout.geometry import FULL_PAGE_BOX

_BOX_DEPENDENT_CHECKS = ("ink", "order")


def build_text_only_page_result(
    page_number: int, page: RenderedPage, blocks: Sequence[Block], decoding_warnings: Mapping[Block, str]
) -> Page:
    """Validate the text of `blocks` as one full-page block, and return a result with the original blocks."""
    if not blocks:
        return build_page_result(page_number, PageValidation(page, (), {}))
    confidence = fmean([block.confidence or 0 for block in blocks], [count_block_words(block) for block in blocks])
    merged_block = Block("text", FULL_PAGE_BOX, "\n".join(block.text for block in blocks), confidence=confidence)
    merged_warnings = {merged_block: min(decoding_warnings.values())} if decoding_warnings else {}
    result = build_page_result(page_number, PageValidation(page, [merged_block], merged_warnings))
    if not result.blocks:
        return result
    result_blocks = tuple(
        replace(block, confidence=round(block.confidence or 0, 3), lines=tuple(lines) or None)
        for block, lines in zip(blocks, _assign_lines_to_blocks(result.blocks[0].lines or (), blocks), strict=True)
    )
    checked = tuple(name for name in result.checked if name not in _BOX_DEPENDENT_CHECKS)
    return replace(result, blocks=result_blocks, markdown=to_markdown(blocks), checked=checked)


def _assign_lines_to_blocks(lines: Sequence[RasterTextLine], blocks: Sequence[Block]) -> list[list[RasterTextLine]]:
    """Return the lines of each block. A line belongs to the block whose text contains its middle character."""
    block_end_offsets = [*accumulate(len(normalize_alphanumeric(block.text)) for block in blocks)]
    lines_by_block: list[list[RasterTextLine]] = [[] for _ in blocks]
    offset = 0
    block_index = 0
    for line in lines:
        length = len(normalize_alphanumeric(line.text))
        while block_index < len(blocks) - 1 and block_end_offsets[block_index] < offset + length / 2:
            block_index += 1
        lines_by_block[block_index].append(line)
        offset += length
    return lines_by_block
