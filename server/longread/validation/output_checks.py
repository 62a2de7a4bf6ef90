"""Checks that need only the model's output: empty blocks, repetition loops, duplicates and missing boxes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

import numpy as np
from rapidfuzz import fuzz

from longread.validation.term_matching import normalize_alphanumeric
from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import BoundingBox, compute_area, compute_intersection_areas
from longread_backends.layout.text_normalization import split_words
from longread_backends.layout.thresholds import NEGLIGIBLE_WORD_COUNT

REPETITION_REASON = "The model repeated itself more than a page is likely to."
TABLE_AS_TEXT_REASON = "A table was read as loose text."

_MAX_RUN_LENGTH = 50  # Of consecutive equal blocks, equal table rows, or increments by one.
# A phrase that starts with a letter, has 2 to 81 characters and occurs 16 times in succession.
_REPEATED_PHRASE_PATTERN = re.compile(r"([^\W\d_].{1,80}?)\1{15}")
_INTEGER_PATTERN = re.compile(r"(?<!\d)\d{1,9}(?!\d)")
# The prefilter for `_REPEATED_PHRASE_PATTERN`, in characters. A window fits three probes at the longest period.
_PROBE_LENGTH = 6
_PROBE_STRIDE = 8
_PROBE_WINDOW_LENGTH = 180
_MIN_PROBE_OCCURRENCE_COUNT = 3

_DUPLICATE_OVERLAP_RATIO = 0.5  # Of the smaller box.
_DUPLICATE_SIMILARITY_PERCENT = 92  # Above it, a block without a box repeats the text of those with one.
_MAX_DUPLICATE_LENGTH_RATIO = 1.1  # The length of a block without a box, relative to the text of all blocks with one.
_SIDE_MARGIN = 0.1  # In fractions of the page width; running headers and footers may also lie within it.


def count_block_words(block: Block) -> int:
    """Return the word count of `block`, but at least 1, so that every block has a weight."""
    return max(1, len(split_words(block.text)))


def is_malformed_output(blocks: Sequence[Block]) -> bool:
    """Return whether `blocks` is empty, or has a repetition loop or an empty table, code or formula block."""
    return not blocks or any(map(get_empty_block_reason, blocks)) or bool([*find_repetition_loop_indices(blocks)])


def get_empty_block_reason(block: Block) -> str | None:
    """Return the issue reason if `block` is a table, code or formula without text; otherwise None."""
    if block.type in ("table", "code", "formula") and not block.text.strip():
        return f"The model found a {block.type} block but left it empty."
    return None


def find_repetition_loop_indices(blocks: Sequence[Block]) -> Iterator[int]:
    """Yield the indices of the blocks that contain a repetition loop, or belong to a long run of equal blocks.

    This finds loops that ended by themselves. It truncates nothing, so its limits are lower than those that abort
    generation.
    """
    for text, group in groupby(enumerate(blocks), lambda pair: pair[1].text):
        run = list(group)
        if text.strip():
            yield from (index for index, block in run if len(run) > _MAX_RUN_LENGTH or _has_repetition_loop(block))


def find_duplicate_block_indices(blocks: Sequence[Block]) -> Iterator[int]:
    """Yield the indices of blocks that repeat an earlier, overlapping block, or lack a box and repeat located text."""
    boxes = [block.box or BoundingBox(0, 0, 0, 0) for block in blocks]
    areas = np.array(list(map(compute_area, boxes)))
    overlaps = compute_intersection_areas(boxes, boxes) > _DUPLICATE_OVERLAP_RATIO * np.minimum(areas[:, None], areas)
    located_text = ""
    if 0 in areas:
        located_text = normalize_alphanumeric("".join(blocks[index].text for index in np.flatnonzero(areas).tolist()))
    for index, block in enumerate(blocks):
        if not areas[index] and count_block_words(block) > NEGLIGIBLE_WORD_COUNT:
            text = normalize_alphanumeric(block.text)
            is_duplicate = (
                len(text) <= _MAX_DUPLICATE_LENGTH_RATIO * len(located_text)
                and fuzz.partial_ratio(text, located_text) > _DUPLICATE_SIMILARITY_PERCENT
            )
        else:
            is_duplicate = any(
                fuzz.ratio(block.text, blocks[earlier_index].text) > _DUPLICATE_SIMILARITY_PERCENT
                for earlier_index in np.flatnonzero(overlaps[index, :index]).tolist()
            )
        if is_duplicate and block.text:
            yield index


def get_missing_box_reason(block: Block) -> str | None:
    """Return the issue reason if `block` has more than a few words but no box with an area; otherwise None."""
    has_box = block.box and compute_area(block.box)
    if has_box or count_block_words(block) <= NEGLIGIBLE_WORD_COUNT:
        return None
    return "The model gave text that it could not place on the page."


def reclassify_header_footer(block: Block, margin_ratio: float) -> Block:
    """Relabel a header or footer in the page body as text, since Markdown would omit it. Return other blocks as is.

    `margin_ratio` is the height of the top and bottom margins, in fractions of the page height.
    """
    body_box = BoundingBox(_SIDE_MARGIN, margin_ratio, 1 - _SIDE_MARGIN, 1 - margin_ratio)
    is_in_body = block.box and body_box.contains_center(block.box)
    return replace(block, type="text") if is_in_body and block.type in ("header", "footer") else block


def _has_repetition_loop(block: Block) -> bool:
    """Return whether a table has a long run of equal rows, or prose has a long count or a much repeated phrase."""
    if block.type == "table":
        rows = (row for row in block.text.splitlines() if row.strip())
        return any(len(list(run)) > _MAX_RUN_LENGTH for _, run in groupby(rows))
    if block.type in ("code", "formula"):
        return False
    increments = (int(second) - int(first) for first, second in pairwise(_INTEGER_PATTERN.findall(block.text)))
    if any(increment == 1 and len(list(run)) > _MAX_RUN_LENGTH for increment, run in groupby(increments)):
        return True
    return _has_recurring_substring(block.text) and bool(_REPEATED_PHRASE_PATTERN.search(block.text))


def _has_recurring_substring(text: str) -> bool:
    """Return whether a short substring recurs nearby: a fast, necessary condition for `_REPEATED_PHRASE_PATTERN`."""
    return any(
        text.count(text[start : start + _PROBE_LENGTH], start, start + _PROBE_WINDOW_LENGTH)
        >= _MIN_PROBE_OCCURRENCE_COUNT
        for start in range(0, len(text) - _PROBE_LENGTH, _PROBE_STRIDE)
    )
