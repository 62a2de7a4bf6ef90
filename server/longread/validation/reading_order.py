"""Enforce the reading order invariant: no body block follows one that lies below it in the same column."""

from collections.abc import Sequence

import numpy as np

from longread_backends.layout.blocks import NON_BODY_BLOCK_TYPES, Block

_MAX_SORT_ROUND_COUNT = 5  # Bounds the time, since moving one block can misorder another.
_SAME_COLUMN_OVERLAP_RATIO = 0.5  # Of the narrower block's width.
_OUT_OF_FLOW_BLOCK_TYPES = NON_BODY_BLOCK_TYPES | {"figure", "caption", "footnote"}


def sort_by_reading_order(blocks: Sequence[Block]) -> list[Block]:
    """Return `blocks` with each column ordered top to bottom, or unchanged if that does not converge, as on forms."""
    ordered_blocks = list(blocks)
    for _ in range(_MAX_SORT_ROUND_COUNT):
        previous_blocks = ordered_blocks
        ordered_blocks = _reinsert_blocks(previous_blocks)
        if ordered_blocks == previous_blocks:
            return ordered_blocks
    return list(blocks)


def _reinsert_blocks(blocks: Sequence[Block]) -> list[Block]:
    """Move each block before the first earlier block below it in its column, and before that block's headings."""
    boxes = [
        block.box if block.box and block.type not in _OUT_OF_FLOW_BLOCK_TYPES else (np.nan,) * 4 for block in blocks
    ]
    left, top, right, bottom = np.array(boxes).reshape(-1, 4).T[..., None]  # Each is [block, 1].
    width = right - left
    overlap_width = np.minimum(right, right.T) - np.maximum(left, left.T)
    is_above = (bottom <= top.T) & (overlap_width > _SAME_COLUMN_OVERLAP_RATIO * np.minimum(width, width.T))
    order: list[int] = []
    for index in range(len(blocks)):
        lower_positions = np.flatnonzero(is_above[index, order])
        position = int(lower_positions[0]) if len(lower_positions) else len(order)
        while (
            0 < position < len(order)
            and blocks[order[position - 1]].type == "heading"
            and top[order[position - 1]] >= bottom[index]
        ):
            position -= 1
        order.insert(position, index)
    return [blocks[index] for index in order]
