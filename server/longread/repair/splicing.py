"""Replace the invalid blocks of a region with the blocks recognized in its crops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from longread.repair.regions import find_insertion_index
from longread.validation.output_checks import TABLE_AS_TEXT_REASON, count_block_words, reclassify_header_footer
from longread.validation.page_validation import PageValidation
from longread_backends.layout.blocks import Block, RasterTextLine
from longread_backends.layout.geometry import BoundingBox, to_absolute_box
from longread_backends.layout.thresholds import HEADER_FOOTER_MARGIN

_MAX_MEAN_CELL_WORD_COUNT = 15  # Blocks with more words on average are paragraphs, not table cells.
_STRUCTURED_BLOCK_TYPES = frozenset({"table", "figure", "formula", "code", "list_item", "checkbox"})


class CropOutput(NamedTuple):
    """The model's output for one crop."""

    canvas: BoundingBox  # The area of the model's input image, in page fractions.
    blocks: Sequence[Block]  # Their boxes are in fractions of `canvas`.
    decoding_warnings: Mapping[Block, str]


def replace_region_blocks(
    validation: PageValidation, region: BoundingBox, crop_outputs: Sequence[CropOutput]
) -> PageValidation:
    """Return the page with the blocks of `crop_outputs` instead of its invalid blocks in `region` or without a box.

    `validation` is returned unchanged if the crops have no blocks, or lose a table that the text layer can rebuild.
    """
    replaced_indices = [
        index
        for index in sorted(validation.invalid_block_indices)
        if region.contains_center(validation.blocks[index].box or region)
    ]
    old_blocks = [validation.blocks[index] for index in replaced_indices]
    blocks_with_warnings = [pair for crop_output in crop_outputs for pair in _to_page_blocks(crop_output)]
    new_blocks = [block for block, _ in blocks_with_warnings]
    new_warnings = {block: warning for block, warning in blocks_with_warnings if warning}
    if not new_blocks:
        return validation
    if _is_table_lost(old_blocks, new_blocks):
        if validation.page.is_text_layer_trusted:
            return validation
        new_warnings = dict.fromkeys(new_blocks, TABLE_AS_TEXT_REASON) | new_warnings
    if len(old_blocks) == len(new_blocks) == 1 and not new_warnings:
        new_blocks = [_inherit_prose_type(old_blocks[0], new_blocks[0])]
    kept_blocks = [block for index, block in enumerate(validation.blocks) if index not in replaced_indices]
    if len(replaced_indices) == 1 and old_blocks[0].box:
        insertion_index = replaced_indices[0]
    else:
        insertion_index = find_insertion_index(region, kept_blocks)
    blocks = [*kept_blocks[:insertion_index], *new_blocks, *kept_blocks[insertion_index:]]
    return PageValidation(validation.page, blocks, {**validation.decoding_warnings, **new_warnings})


def _is_table_lost(old_blocks: Sequence[Block], new_blocks: Sequence[Block]) -> bool:
    """Return whether a table became short text blocks. Long ones mean that it was prose mislabeled as a table."""
    had_table = any(block.type == "table" for block in old_blocks)
    has_table = any(block.type == "table" for block in new_blocks)
    return (
        had_table
        and not has_table
        and sum(map(count_block_words, new_blocks)) <= _MAX_MEAN_CELL_WORD_COUNT * len(new_blocks)
    )


def _to_page_blocks(crop_output: CropOutput) -> Iterator[tuple[Block, str | None]]:
    """Yield each block of `crop_output` in page coordinates, with its decoding warning.

    The model treats a crop as a whole page, so it may label the first line a header, which is reclassified, or the
    entire crop a figure, which is dropped.
    """
    canvas = crop_output.canvas
    for block in crop_output.blocks:
        box = to_absolute_box(block.box, canvas) if block.box else canvas
        lines = block.lines and tuple(_to_page_line(line, canvas) for line in block.lines)
        if block.type != "figure" or len(crop_output.blocks) > 1:
            page_block = reclassify_header_footer(replace(block, box=box, lines=lines), HEADER_FOOTER_MARGIN)
            yield page_block, crop_output.decoding_warnings.get(block)


def _to_page_line(line: RasterTextLine, canvas: BoundingBox) -> RasterTextLine:
    """Convert the corners of `line` from fractions of `canvas` to page fractions."""
    corners = tuple(to_absolute_box(BoundingBox(*corner, *corner), canvas)[:2] for corner in line.corners)
    return replace(line, corners=corners)


def _inherit_prose_type(old_block: Block, new_block: Block) -> Block:
    """Return `new_block`, with the type and level of `old_block` if both are prose: a full page classifies better."""
    are_both_prose = _STRUCTURED_BLOCK_TYPES.isdisjoint((old_block.type, new_block.type))
    return replace(new_block, type=old_block.type, level=old_block.level) if are_both_prose else new_block
