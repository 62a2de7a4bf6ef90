"""Find the visible words of a text layer by comparing renderings of the page with and without its text."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
import pymupdf
from PIL.Image import Image

from longread.documents.foreground import MIN_VISIBLE_CONTRAST
from longread.documents.right_to_left import merge_number_fragments, reorder_ligatures
from longread.documents.text_layer import ASCENT_EM, DESCENT_EM, MAX_LINES_PER_PAGE, get_span_script, replace_surrogates
from longread_backends.layout.geometry import BoundingBox, to_absolute_box
from longread_backends.layout.thresholds import MAX_SCRIPT_SIZE_RATIO, MIN_HORIZONTAL_COSINE
from longread_backends.layout.words import RIGHT_TO_LEFT_PATTERN, Word, Words

# In fractions of a glyph's box.
_GLYPH_CORE_BOX = BoundingBox(0.1, 0.25, 0.9, 0.8)  # excludes tips above a redaction box, and overhanging neighbors
_GLYPH_OUTER_BOX = BoundingBox(-0.15, -0.15, 1.15, 1.05)  # contains all the pixels that the glyph may paint

_MIN_LEGIBLE_FONT_PIXELS = 4  # In the visibility rendering; smaller text counts as invisible.
_MIN_WATERMARK_SIZE_RATIO = 2.5  # Text that is this much larger than the text below it leaves that text legible.
_ZERO_WIDTH_GLYPH_MARGIN_EM = 0.25  # tested on each side of a glyph that has no width
_LEADER_CHARACTERS = "_.·…-"


class _ClassifiedGlyph(NamedTuple):
    """A character with its visibility, direction and script. `box` and `font_size` are in points."""

    is_visible: bool
    is_right_to_left: bool
    script: str
    character: str
    box: BoundingBox
    font_size: float


def find_visible_words(display_list: pymupdf.DisplayList, page_image: Image, background_image: Image) -> Words:
    """Return the words of `display_list` that show in `page_image`. `background_image` is the same without text.

    Boxes are in page fractions, from cap height to the bottom of the descenders. Superscripts and subscripts are
    formatted as `$^{2}$` and `$_{2}$`.
    """
    text_page = pymupdf.TextPage(display_list.get_textpage(pymupdf.TEXT_MEDIABOX_CLIP))
    all_lines = (line for block in text_page.extractRAWDICT()["blocks"] for line in block.get("lines", ()))
    indexed_lines = list(enumerate(islice(all_lines, MAX_LINES_PER_PAGE)))
    checker = _GlyphVisibilityChecker(page_image, background_image, display_list.rect.width, display_list.rect.height)
    reversed_lines = [checker.extract_words(line, index) for index, line in reversed(indexed_lines) if line["spans"]]
    return merge_number_fragments(word for line_words in reversed(reversed_lines) for word in line_words)


class _GlyphVisibilityChecker:
    """Tests the glyphs of one page against its renderings. Lines must be passed in reverse drawing order.

    Pixels of text that is drawn later, such as a redaction label or a duplicate that simulates bold, are not evidence
    that the text below them is visible.
    """

    def __init__(self, page_image: Image, background_image: Image, width: float, height: float) -> None:
        """`width` and `height` are the page's size in points."""
        self._page_pixels = np.asarray(page_image)
        self._background_pixels = np.asarray(background_image)
        # For each pixel, the smallest font size of the later text that may cover it.
        self._covering_font_sizes = np.full(self._page_pixels.shape[:2], np.inf, np.float32)
        self._page_extents = (width, height) * 2
        self._pixels_per_point = page_image.width / width

    def extract_words(self, line: Mapping[str, Any], line_index: int) -> list[Word]:
        """Return the visible words of the PyMuPDF raw `line`, and record the pixels that they may cover."""
        is_horizontal = line["dir"][0] > MIN_HORIZONTAL_COSINE
        glyphs = list(self._classify_glyphs(line, is_horizontal))
        words = []
        for (is_visible, _), group in groupby(glyphs, lambda glyph: (glyph.is_visible, glyph.is_right_to_left)):
            if is_visible:
                word_glyphs = list(group)
                box_in_points = BoundingBox.enclosing_bbox(glyph.box for glyph in word_glyphs)
                edges = (edge / extent for edge, extent in zip(box_in_points, self._page_extents, strict=True))
                words.append(Word(_format_word(word_glyphs), BoundingBox(*edges), line_index))
        if is_horizontal:
            for glyph in glyphs:
                if glyph.is_visible and glyph.character not in _LEADER_CHARACTERS:
                    outer_box = to_absolute_box(_GLYPH_OUTER_BOX, glyph.box)
                    font_sizes = self._covering_font_sizes[self._get_pixel_slices(outer_box)]
                    np.minimum(font_sizes, glyph.font_size, out=font_sizes)
        return words

    def _classify_glyphs(self, line: Mapping[str, Any], is_horizontal: bool) -> Iterator[_ClassifiedGlyph]:
        """Yield the glyphs of `line`. Whitespace is invisible, and punctuation has the previous glyph's direction."""
        is_visible = False
        is_right_to_left = False
        size_threshold = MAX_SCRIPT_SIZE_RATIO * max(span["size"] for span in line["spans"])
        main_span = max(line["spans"], key=lambda span: len(span["chars"]) if span["size"] > size_threshold else 0)
        for span in line["spans"]:
            color = np.array(pymupdf.sRGB_to_rgb(span["color"]))
            font_size = span["size"]
            is_illegible = not span["alpha"] or font_size * self._pixels_per_point < _MIN_LEGIBLE_FONT_PIXELS
            script = get_span_script(span, main_span) if is_horizontal else ""
            for glyph in reorder_ligatures(span["chars"]):
                character = glyph["c"]
                box = BoundingBox(*glyph["bbox"])
                if is_horizontal:
                    box = _fit_box_to_baseline(box, glyph["origin"][1], font_size)
                if character.isspace() or is_illegible:
                    is_visible = False
                elif box.left < box.right:
                    test_box = to_absolute_box(_GLYPH_CORE_BOX, box) if is_horizontal and character.isalnum() else box
                    is_visible = self._has_visible_pixels(test_box, color, font_size)
                elif not is_visible:
                    # An accent or the rest of a ligature is visible with the previous glyph, or else with the next.
                    margin = font_size * _ZERO_WIDTH_GLYPH_MARGIN_EM
                    test_box = box._replace(left=box.left - margin, right=box.right + margin)
                    is_visible = self._has_visible_pixels(test_box, color, font_size)
                if character.isalnum():
                    is_right_to_left = bool(RIGHT_TO_LEFT_PATTERN.match(character))
                if script:
                    box = _fit_box_to_baseline(box, main_span["origin"][1], main_span["size"])
                yield _ClassifiedGlyph(is_visible, is_right_to_left, script, character, box, font_size)

    def _has_visible_pixels(self, box: BoundingBox, color: np.typing.NDArray[np.int64], font_size: float) -> bool:
        """Return whether drawing the text moves a pixel in `box` (points) visibly closer to the glyph's RGB `color`.

        Pixels that later text may cover are excluded, unless that text is a watermark relative to `font_size`.
        """
        slices = self._get_pixel_slices(box)
        page_distance = abs(self._page_pixels[slices] - color).max(2)
        background_distance = abs(self._background_pixels[slices] - color).max(2)
        is_painted = background_distance - page_distance >= MIN_VISIBLE_CONTRAST
        is_uncovered = self._covering_font_sizes[slices] > _MIN_WATERMARK_SIZE_RATIO * font_size
        return bool((is_painted & is_uncovered).any())

    def _get_pixel_slices(self, box: BoundingBox) -> tuple[slice, slice]:
        """Return the row and column slices of the pixels that `box` (points) overlaps."""
        left, top, right, bottom = (int(edge * self._pixels_per_point) for edge in box)
        return slice(max(0, top), max(0, bottom + 1)), slice(max(0, left), max(0, right + 1))


def _fit_box_to_baseline(box: BoundingBox, baseline: float, font_size: float) -> BoundingBox:
    """Return `box` with the top and bottom that the fixed font metrics give. All values are in points."""
    return box._replace(top=baseline - ASCENT_EM * font_size, bottom=baseline + DESCENT_EM * font_size)


def _format_word(glyphs: Sequence[_ClassifiedGlyph]) -> str:
    """Return the text of `glyphs`, with superscripts and subscripts as inline LaTeX."""
    parts = []
    for script, group in groupby(glyphs, lambda glyph: glyph.script):
        text = "".join(glyph.character for glyph in group)
        parts.append(f"${script}{{{text}}}$" if script else text)
    return replace_surrogates("".join(parts))
