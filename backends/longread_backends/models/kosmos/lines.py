"""Parse KOSMOS-2.5's output lines and group them into paragraphs.

Tags are identified by token ID, so page text that looks like a tag is not parsed as one.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise, takewhile
from statistics import fmean
from typing import NamedTuple

from tokenizers import Tokenizer

from longread_backends.layout.blocks import Block, RasterTextLine, extract_list_marker
from longread_backends.layout.geometry import BoundingBox, Size
from longread_backends.layout.paragraphs import BlockRole, PageLayout
from longread_backends.layout.text_lines import TextLine, TextSpan
from longread_backends.layout.text_normalization import join_hyphenated_lines, normalize_paragraph
from longread_backends.models.kosmos.markup import HEADER_PATTERN

_HEADER_TOKEN_COUNT = 6  # `<bbox>`, four coordinates and `</bbox>`.


class ParsedLine(NamedTuple):
    """One output line, with the log-probabilities of its text tokens."""

    text: str
    box: BoundingBox | None  # Normalized; None if the header is malformed or the box is empty.
    logprobs: Sequence[float]


def parse_lines(
    token_ids: Sequence[int],
    logprobs: Sequence[float],
    tags_by_token_id: Mapping[int, str],
    tokenizer: Tokenizer,
    grid_size: Size,
) -> Iterator[ParsedLine]:
    """Split `token_ids` at each `<bbox>` token and yield the lines that have text.

    `grid_size` is the (width, height) of the output coordinate system. `logprobs` may be shorter than `token_ids`.
    """
    header_starts = (i for i, token_id in enumerate(token_ids) if tags_by_token_id.get(token_id) == "<bbox>")
    line_starts = sorted({0, *header_starts})
    for start, stop in pairwise([*line_starts, len(token_ids)]):
        header_token_ids = token_ids[start : start + _HEADER_TOKEN_COUNT]
        header = HEADER_PATTERN.fullmatch("".join(tags_by_token_id.get(token_id, " ") for token_id in header_token_ids))
        text_indices = [i for i in range(start, stop) if token_ids[i] not in tags_by_token_id]
        if text := tokenizer.decode([token_ids[i] for i in text_indices]).strip():
            box = _parse_box(header, grid_size) if header else None
            yield ParsedLine(text, box, [logprobs[i] for i in text_indices if i < len(logprobs)])


def _parse_box(header: re.Match[str], grid_size: Size) -> BoundingBox | None:
    """Return the box of `header` normalized by `grid_size`, or None if its width or height is not positive."""
    coordinates = map(int, header.groups()[1:])
    edges = (min(1, coordinate / extent) for coordinate, extent in zip(coordinates, grid_size * 2, strict=True))
    box = BoundingBox(*edges)
    return box if box.left < box.right and box.top < box.bottom else None


def group_lines_into_blocks(parsed_lines: Sequence[ParsedLine]) -> Iterator[Block]:
    """Group consecutive `parsed_lines` into text and list item blocks. A line without a box is its own block.

    The model generates no block types, and its boxes are too imprecise to detect headings by line height.
    """
    layout = PageLayout(tuple(TextLine((TextSpan(line.text),), line.box) for line in parsed_lines if line.box))
    line_index = 0
    layout_index = 0  # Counts only the lines that have a box.
    while line_index < len(parsed_lines):
        first_line = parsed_lines[line_index]
        if first_line.box is None:
            yield Block("text", None, first_line.text, confidence=_compute_confidence([first_line]))
            line_index += 1
            continue
        layout_stop, _, role = layout.get_paragraph(layout_index)
        candidate_lines = parsed_lines[line_index : line_index + layout_stop - layout_index]
        paragraph_lines = [*takewhile(lambda line: line.box, candidate_lines)]
        yield _build_paragraph_block(paragraph_lines, role)
        line_index += len(paragraph_lines)
        layout_index += len(paragraph_lines)


def _build_paragraph_block(lines: Sequence[ParsedLine], role: BlockRole) -> Block:
    """Join `lines`, which must all have a box, into a list item if `role` is "list_item" and a text block otherwise."""
    boxes = [line.box for line in lines if line.box]
    raster_lines = tuple(
        RasterTextLine(line.text, ((left, top), (right, top), (right, bottom), (left, bottom)))
        for line, (left, top, right, bottom) in zip(lines, boxes, strict=True)
    )
    text = normalize_paragraph(join_hyphenated_lines("\n".join(line.text for line in lines)))
    box = BoundingBox.enclosing_bbox(boxes)
    block = Block("text", box, text, confidence=_compute_confidence(lines), lines=raster_lines)
    return extract_list_marker(replace(block, type="list_item", level=1)) if role == "list_item" else block


def _compute_confidence(lines: Sequence[ParsedLine]) -> float | None:
    """Return the geometric mean of the token probabilities of `lines`, or None if they have no logprobs."""
    logprobs = [logprob for line in lines for logprob in line.logprobs]
    return math.exp(fmean(logprobs)) if logprobs else None
