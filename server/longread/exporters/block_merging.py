"""Merge the fragments of a block that a page break or a change of `source` split."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from longread_backends.layout.blocks import Block, concatenate_tables
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.text_normalization import UNSPACED_SCRIPT_RANGES, join_hyphenated_lines

_UNSPACED_CHARACTER_PATTERN = re.compile(f"[{UNSPACED_SCRIPT_RANGES}，、]")


def merge_continued_blocks(blocks: Iterable[Block]) -> list[Block]:
    """Return `blocks` with each block that has `continues` merged into the one before it, if they are compatible."""
    merged: list[Block] = []
    for block in blocks:
        if (
            block.continues
            and merged
            and merged[-1].type == block.type
            and (block.type != "table" or concatenate_tables(merged[-1], block))
        ):
            boxes = [box for box in (merged[-1].box, block.box) if box]
            merged[-1] = replace(join_block_fragments([merged[-1], block]), box=BoundingBox.enclosing_bbox(boxes))
        else:
            merged.append(block)
    return merged


def join_block_fragments(fragments: Sequence[Block]) -> Block:
    """Return the first fragment with the text, or for a table the rows, of all `fragments`.

    Text is joined with a space, except after a hyphen and within scripts that use no spaces.
    """
    if fragments[0].type == "table":
        return concatenate_tables(*fragments) or fragments[0]
    parts = [fragments[0].text]
    for text in (fragment.text for fragment in fragments[1:]):
        if re.search(r"\w-$", parts[-1][-2:]):
            parts[-1] = parts[-1][:-2] + join_hyphenated_lines(f"{parts[-1][-2:]}\n{text[0]}")[:-1]
        elif not (_UNSPACED_CHARACTER_PATTERN.match(parts[-1][-1]) and _UNSPACED_CHARACTER_PATTERN.match(text)):
            parts.append(" ")
        parts.append(text)
    return replace(fragments[0], text="".join(parts))
