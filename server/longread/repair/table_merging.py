"""Merge the fragments of a table that was recognized in several crops."""

from collections.abc import Sequence, Set
from dataclasses import replace
from itertools import groupby

from longread.repair.text_layer_fallback import apply_text_layer_fallback
from longread.validation.page_validation import PageValidation
from longread_backends.layout.blocks import Block, build_table_block, concatenate_tables
from longread_backends.layout.geometry import BoundingBox

_MAX_FRAGMENT_GAP = 0.7  # In mean row heights of the upper fragment.


def merge_table_fragments(validation: PageValidation, original_blocks: Set[Block]) -> PageValidation:
    """Merge each run of vertically adjacent tables, unless all of them are in `original_blocks`.

    Fragments with different `source` values stay separate blocks, marked `continues` so that Markdown joins them.
    If the column counts differ on an otherwise valid page, the whole table is rebuilt from a trusted text layer.
    """
    blocks: list[Block] = []
    warnings = dict(validation.decoding_warnings)
    needs_fallback = False
    for run in _group_adjacent_tables(validation.blocks):
        if len(run) == 1 or original_blocks >= set(run):
            blocks += run
        elif concatenate_tables(*run):
            for index, (_, source_group) in enumerate(groupby(run, lambda block: block.source)):
                fragments = list(source_group)
                table = replace(_concatenate_fragments(fragments), continues=True if index > 0 else None)
                blocks.append(table)
                if warning := next(filter(None, map(warnings.get, fragments)), None):
                    warnings[table] = warning
        elif validation.text_layer_comparison and not validation.issues:
            # The fallback fills this empty table.
            blocks.append(build_table_block(BoundingBox.enclosing_bbox(block.box for block in run if block.box), ()))
            needs_fallback = True
        else:
            blocks += run
    validation = PageValidation(validation.page, blocks, warnings)
    return apply_text_layer_fallback(validation) if needs_fallback else validation


def _concatenate_fragments(fragments: Sequence[Block]) -> Block:
    """Return one table with the rows, the enclosing box and the lowest confidence of `fragments`."""
    table = concatenate_tables(*fragments)
    assert table, "All fragments must have the same column count."
    confidences = [block.confidence for block in fragments if block.confidence is not None]
    return replace(
        table,
        box=BoundingBox.enclosing_bbox(block.box for block in fragments if block.box),
        confidence=min(confidences, default=None),
    )


def _group_adjacent_tables(blocks: Sequence[Block]) -> list[list[Block]]:
    """Partition `blocks` into runs of vertically adjacent tables. Every other block is a run of one."""
    runs: list[list[Block]] = []
    for block in blocks:
        if runs and _is_table_continuation(runs[-1][-1], block):
            runs[-1].append(block)
        else:
            runs.append([block])
    return runs


def _is_table_continuation(upper: Block, lower: Block) -> bool:
    """Return whether both blocks are tables, and `lower` starts directly below `upper`."""
    if not (upper.cells and lower.cells and upper.box and lower.box):
        return False
    row_height = (upper.box.bottom - upper.box.top) / (upper.cells[-1].row + 1)
    is_side_by_side = upper.box.right <= lower.box.left or lower.box.right <= upper.box.left
    return not is_side_by_side and abs(lower.box.top - upper.box.bottom) < _MAX_FRAGMENT_GAP * row_height
