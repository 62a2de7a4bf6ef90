"""Split a paragraph into runs of correct and incorrect lines, so that only the incorrect ones are replaced."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from rapidfuzz.distance import Indel

from longread.validation.term_matching import TermCounts
from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.words import Word, group_words_by_line, join_words

_SPLITTABLE_BLOCK_TYPES = ("text", "footnote", "caption")
_MIN_LINE_COUNT = 3  # A shorter paragraph is copied whole.


class ParagraphFragment(NamedTuple):
    """Consecutive lines of a paragraph: the generated block, its text layer words, and whether the two agree."""

    block: Block
    words: list[Word]
    matches_text_layer: bool


def split_paragraph(block: Block, words: Sequence[Word]) -> list[ParagraphFragment]:
    """Split `block` into alternating runs of lines that do and do not match its text layer `words`.

    The list is empty if `block` is not prose, is too short, has lines side by side, or would be a single run.
    """
    lines = _group_hyphenated_lines(words)
    if block.type not in _SPLITTABLE_BLOCK_TYPES or len(lines) < _MIN_LINE_COUNT:
        return []
    if any(map(_is_same_row, lines, lines[1:])):
        return []
    offsets = _find_line_offsets(block.text, [join_words(line) + " " for line in lines])
    line_texts = [block.text[start:stop] for start, stop in pairwise(offsets)]
    fragments: list[ParagraphFragment] = []
    for is_match, run in groupby(zip(line_texts, lines, strict=True), lambda pair: _matches_line(*pair)):
        run_texts, run_lines = zip(*run, strict=True)
        run_words = [word for line in run_lines for word in line]
        run_block = replace(
            block,
            text="".join(run_texts).strip(),
            box=BoundingBox.enclosing_bbox(word.box for word in run_words),
            continues=bool(fragments) or block.continues,
            lines=None,
        )
        fragments.append(ParagraphFragment(run_block, run_words, is_match))
    return fragments if len(fragments) > 1 else []


def _group_hyphenated_lines(words: Sequence[Word]) -> list[list[Word]]:
    """Group `words` by line, merging each line that ends in a hyphen with the next."""
    lines: list[list[Word]] = []
    for _, line in group_words_by_line(words):
        if lines and lines[-1][-1].text.endswith(("-", "\xad")):
            lines[-1] += line
        else:
            lines.append(line)
    return lines


def _is_same_row(line: Sequence[Word], next_line: Sequence[Word]) -> bool:
    """Return whether the center of the first word of `next_line` is above the bottom of the last word of `line`."""
    return next_line[0].box.top + next_line[0].box.bottom < 2 * line[-1].box.bottom


def _find_line_offsets(generated_text: str, reference_lines: Sequence[str]) -> list[int]:
    """Return the word boundary in `generated_text` at which each reference line starts, followed by its length."""
    opcodes = Indel.opcodes("".join(reference_lines), generated_text)
    offsets = [0]
    for reference_offset in accumulate(map(len, reference_lines[:-1])):
        opcode = next(opcode for opcode in opcodes if opcode.src_end >= reference_offset)
        aligned_offset = min(opcode.dest_start + reference_offset - opcode.src_start, opcode.dest_end)
        offsets.append(max(offsets[-1], generated_text.rfind(" ", 0, aligned_offset + 1) + 1))
    return [*offsets, len(generated_text)]


def _matches_line(generated_text: str, line: Sequence[Word]) -> bool:
    """Return whether `generated_text` is not blank, has the same terms as `line` and splits no inline formula."""
    generated_terms = TermCounts(generated_text)
    reference_terms = TermCounts(join_words(line))
    has_balanced_math = len(re.findall(r"\$(?!\d)", generated_text)) % 2 == 0
    return (
        bool(generated_text.strip())
        and has_balanced_math
        and not generated_terms.find_terms_missing_from(reference_terms)
        and not reference_terms.find_terms_missing_from(generated_terms)
    )
