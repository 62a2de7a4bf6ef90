"""Decide whether a page's text layer is a reliable reference for the text that the page displays."""

import re
import unicodedata
from collections import Counter

from longread.documents.foreground import ForegroundMask, GrayscalePixels, get_box_slices, rasterize_boxes
from longread_backends.layout.text_lines import TextLayer, TextLine, to_plain_text

_MIN_TEXT_CONTRAST = 24  # levels out of 255, within a line's box
_MIN_LINE_FOREGROUND_COVERAGE = 0.2  # by the lines' boxes. A scan with a stamped number has far less.

# Ratios to the number of characters other than whitespace.
_MAX_INVISIBLE_RATIO = 0.05  # hidden, white or blacked out
_MAX_INVALID_RATIO = 0.03  # Bullets from symbol fonts count as invalid, so this cannot be 0.
_MIN_ALPHANUMERIC_RATIO = 0.3  # Leader dots are excluded from the total.

# Among the Latin words of four or more letters, this ratio plus this count may have no vowel.
_MAX_VOWELLESS_WORD_RATIO = 0.2
_EXTRA_VOWELLESS_WORD_COUNT = 5
_VOWELS = frozenset("aeiouyAEIOUY")


def can_trust_text_layer(text_layer: TextLayer, grayscale: GrayscalePixels, foreground_mask: ForegroundMask) -> bool:
    """Return whether `text_layer` is plausible text, is visible in `grayscale`, and covers enough of `foreground_mask`.

    Hidden OCR text is never trusted, because it may contain recognition errors.
    """
    visible_lines = [line for line in text_layer if _is_line_visible(line, grayscale)]
    visible_text = to_plain_text(visible_lines)
    character_count = len(_remove_whitespace(to_plain_text(text_layer)))
    counts_by_class = Counter[str]()
    for character, count in Counter(_remove_whitespace(visible_text)).items():
        counts_by_class[_classify_character(character)] += count
    if not (
        character_count - counts_by_class.total() <= _MAX_INVISIBLE_RATIO * character_count
        and counts_by_class["invalid"] <= _MAX_INVALID_RATIO * character_count
        and counts_by_class["alphanumeric"] > _MIN_ALPHANUMERIC_RATIO * (character_count - counts_by_class["leader"])
        and _has_enough_vowels(visible_text)
    ):
        return False
    covered_foreground = foreground_mask & rasterize_boxes(line.box for line in visible_lines)
    return bool(covered_foreground.sum() > _MIN_LINE_FOREGROUND_COVERAGE * foreground_mask.sum())


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


def _is_line_visible(line: TextLine, grayscale: GrayscalePixels) -> bool:
    """Return whether `line` is not hidden and the pixels inside its box span at least `_MIN_TEXT_CONTRAST` levels."""
    pixels = grayscale[get_box_slices(line.box, len(grayscale), margin=-1)]
    if not pixels.size:
        pixels = grayscale[get_box_slices(line.box, len(grayscale))]
    return not line.is_hidden and pixels.size > 0 and int(pixels.max() - pixels.min()) >= _MIN_TEXT_CONTRAST


def _has_enough_vowels(text: str) -> bool:
    """Return whether few of the Latin words in `text` lack a vowel.

    This detects a font that maps its glyphs to the wrong letters, which the text alone reveals only in Latin script.
    """
    unaccented_text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    words = re.findall(r"[A-Za-z][a-z]{3,}", unaccented_text)
    vowelless_word_count = sum(map(_VOWELS.isdisjoint, words))
    return vowelless_word_count <= _EXTRA_VOWELLESS_WORD_COUNT + _MAX_VOWELLESS_WORD_RATIO * len(words)


def _classify_character(character: str) -> str:
    """Return "invalid" (U+FFFD, control, unassigned or private use), "alphanumeric", "leader" or "symbol"."""
    category = unicodedata.category(character)
    if character == "\ufffd" or category in ("Cc", "Cn", "Co"):
        return "invalid"
    if category[0] in "LMN":
        return "alphanumeric"
    return "leader" if character in "._…·" else "symbol"
