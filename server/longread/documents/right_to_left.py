"""Restore the logical order of the ligatures and numbers that MuPDF leaves reversed in right-to-left text."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.words import RIGHT_TO_LEFT_PATTERN, Word, Words

_NUMBER_PATTERN = re.compile(r"[\d.,/:]+")
_ADJACENCY_TOLERANCE = 0.001  # page fractions


def reorder_ligatures(glyphs: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Yield PyMuPDF's character dictionaries `glyphs` with each right-to-left ligature in logical order.

    MuPDF gives a ligature's whole width to its first letter, and lists the other letters before it, in reverse.
    """
    pending_glyphs: list[Mapping[str, Any]] = []
    for glyph in glyphs:
        is_zero_width = glyph["bbox"][0] == glyph["bbox"][2]
        if is_zero_width and glyph["c"].isalpha() and RIGHT_TO_LEFT_PATTERN.match(glyph["c"]):
            pending_glyphs.insert(0, glyph)
        else:
            yield from (glyph, *pending_glyphs)
            pending_glyphs = []
    yield from pending_glyphs


def merge_number_fragments(words: Iterable[Word]) -> Words:
    """Merge consecutive `words` that are fragments of one date or amount, drawn from its right end to its left."""
    merged_words: list[Word] = []
    for word in words:
        if merged_words and _is_number_prefix(word, merged_words[-1]):
            suffix = merged_words[-1]
            box = BoundingBox.enclosing_bbox([word.box, suffix.box])
            merged_words[-1] = Word(word.text + suffix.text, box, suffix.line_index)
        else:
            merged_words.append(word)
    return tuple(merged_words)


def _is_number_prefix(word: Word, suffix: Word) -> bool:
    """Return whether `word` touches the left edge of `suffix`, and the two together are a number."""
    return (
        abs(word.box.right - suffix.box.left) < _ADJACENCY_TOLERANCE
        and abs(word.box.bottom - suffix.box.bottom) < _ADJACENCY_TOLERANCE
        and bool(_NUMBER_PATTERN.fullmatch(word.text + suffix.text))
    )
