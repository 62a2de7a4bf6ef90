"""Extract a PDF page's text layer: its lines and words, with their boxes."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import groupby, islice
from typing import Any, Literal

import pymupdf

from longread_backends.layout.geometry import BoundingBox, compute_area, intersect_boxes
from longread_backends.layout.text_lines import TextLayer, TextLine, TextSpan
from longread_backends.layout.thresholds import MAX_SCRIPT_SIZE_RATIO, MIN_HORIZONTAL_COSINE
from longread_backends.layout.words import RIGHT_TO_LEFT_PATTERN, Word, Words

MAX_LINES_PER_PAGE = 5000  # more than any model's context can hold
_MAX_OCCLUDING_IMAGE_COUNT = 100  # Only the images that are drawn last are considered.
_MIN_DOMINANT_DIRECTION_RATIO = 0.7  # of the characters, for their direction to determine the page's rotation

# Fixed metrics in ems. Those that fonts declare vary widely, and are far from the extent of the glyphs.
ASCENT_EM = 0.72
DESCENT_EM = 0.22
_SPACE_WIDTH_EM = 0.26

_MIN_SCRIPT_OFFSET_RATIO = 0.08  # of the main span's font size, from its baseline to a subscript's or superscript's

_PAINTED_TEXT_FLAGS = pymupdf.mupdf.FZ_STEXT_FILLED | pymupdf.mupdf.FZ_STEXT_STROKED


def extract_text_layer(display_list: pymupdf.DisplayList, width: float, height: float) -> tuple[TextLayer, Words, int]:
    """Return the page's non-blank lines, its words, and the counterclockwise quarter turns that make them upright.

    Boxes are in fractions of `width` and `height` (points). Lines beyond `MAX_LINES_PER_PAGE` are dropped.
    """
    text_page = pymupdf.TextPage(display_list.get_textpage(pymupdf.TEXT_MEDIABOX_CLIP))
    all_lines = (line for block in text_page.extractDICT()["blocks"] for line in block.get("lines", ()))
    non_blank_lines = (line for line in all_lines if any(span["text"].strip() for span in line["spans"]))
    lines = list(islice(non_blank_lines, MAX_LINES_PER_PAGE))
    # Items 5 and 6 of a word are its block number and its line number.
    words_by_line = islice(groupby(text_page.extractWORDS(), lambda word: word[5:7]), MAX_LINES_PER_PAGE)
    words = tuple(
        Word(replace_surrogates(text), BoundingBox(left / width, top / height, right / width, bottom / height), index)
        for index, (_, line_words) in enumerate(words_by_line)
        for left, top, right, bottom, text, *_ in line_words
    )
    text_layer = tuple(_build_text_line(line, width, height) for line in lines)
    return text_layer, words, _infer_quarter_turns(lines)


def mark_occluded_lines(
    text_layer: TextLayer, display_list: pymupdf.DisplayList, width: float, height: float
) -> TextLayer:
    """Return `text_layer` with `is_hidden` set on each line that an image without a mask is drawn over.

    Many scans store their OCR text that way. `width` and `height` are the page's size in points.
    """
    flags = pymupdf.TEXT_MEDIABOX_CLIP | pymupdf.TEXT_PRESERVE_IMAGES
    text_page = pymupdf.TextPage(display_list.get_textpage(flags))
    opaque_block_numbers = {image["number"] for image in text_page.extractIMGINFO() if not image["has-mask"]}
    image_boxes: list[BoundingBox] = []
    occluded_boxes: list[BoundingBox] = []
    for left, top, right, bottom, _, block_number, is_image in reversed(text_page.extractBLOCKS()):
        box = BoundingBox(left / width, top / height, right / width, bottom / height)
        if not is_image:
            occluded_boxes += filter(compute_area, (intersect_boxes(box, image_box) for image_box in image_boxes))
        elif block_number in opaque_block_numbers and len(image_boxes) < _MAX_OCCLUDING_IMAGE_COUNT:
            image_boxes.append(box)
    return tuple(
        line._replace(is_hidden=line.is_hidden or any(box.contains_center(line.box) for box in occluded_boxes))
        for line in text_layer
    )


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate in `text` with "?". A font can map a glyph to one, and UTF-8 cannot encode it."""
    return text if text.isascii() else text.encode(errors="replace").decode()


def get_span_script(span: Mapping[str, Any], main_span: Mapping[str, Any]) -> Literal["", "_", "^"]:
    """Return "_" if the PyMuPDF `span` is a subscript, "^" if it is a superscript, and otherwise "".

    `main_span` is the full-size span with the most text on the same line.
    """
    baseline_offset = span["origin"][1] - main_span["origin"][1]
    is_full_size = span["size"] > MAX_SCRIPT_SIZE_RATIO * main_span["size"]
    if is_full_size or abs(baseline_offset) < _MIN_SCRIPT_OFFSET_RATIO * main_span["size"]:
        return ""
    return "_" if baseline_offset > 0 else "^"


def _infer_quarter_turns(lines: Sequence[Mapping[str, Any]]) -> int:
    """Return the counterclockwise quarter turns that make the PyMuPDF `lines` upright, or 0 if no direction dominates.

    Vertical writing mode, as in Japanese, counts as upright.
    """
    character_counts: Counter[int] = Counter({0: 0})
    for line in lines:
        angle = 0 if line["wmode"] else math.atan2(line["dir"][1], line["dir"][0])
        character_counts[round(angle / (math.pi / 2)) % 4] += sum(len(span["text"]) for span in line["spans"])
    ((quarter_turns, character_count),) = character_counts.most_common(1)
    return quarter_turns if character_count > _MIN_DOMINANT_DIRECTION_RATIO * character_counts.total() else 0


def _build_text_line(line: Mapping[str, Any], width: float, height: float) -> TextLine:
    """Convert a non-blank PyMuPDF `line` on a page of `width` by `height` points, merging spans of the same style.

    A horizontal line's box uses the fixed font metrics, and excludes leading and trailing spaces.
    """
    size_threshold = MAX_SCRIPT_SIZE_RATIO * max(span["size"] for span in line["spans"] if span["text"].strip())
    main_span = max(line["spans"], key=lambda span: len(span["text"].strip()) if span["size"] > size_threshold else 0)
    spans = []
    for (_, script, is_bold), group in groupby(line["spans"], lambda span: _get_span_style(span, main_span)):
        spans.append(TextSpan(replace_surrogates("".join(span["text"] for span in group)), script, is_bold))
    left, top, right, bottom = line["bbox"]
    if line["dir"][0] > MIN_HORIZONTAL_COSINE:
        text = "".join(span.text for span in spans)
        baseline = main_span["origin"][1]
        font_size = main_span["size"]
        top = baseline - ASCENT_EM * font_size
        bottom = baseline + DESCENT_EM * font_size
        left_padding = (len(text) - len(text.lstrip())) * _SPACE_WIDTH_EM * font_size
        right_padding = (len(text) - len(text.rstrip())) * _SPACE_WIDTH_EM * font_size
        if RIGHT_TO_LEFT_PATTERN.search(text):
            left_padding, right_padding = right_padding, left_padding
        left = min(right, left + left_padding)
        right = max(left, right - right_padding)
    is_hidden = not main_span["alpha"] or not main_span["char_flags"] & _PAINTED_TEXT_FLAGS
    return TextLine(tuple(spans), BoundingBox(left / width, top / height, right / width, bottom / height), is_hidden)


def _get_span_style(span: Mapping[str, Any], main_span: Mapping[str, Any]) -> tuple[str, Literal["", "_", "^"], bool]:
    """Return the font name, script and boldness of `span`."""
    return span["font"], get_span_script(span, main_span), bool(span["flags"] & pymupdf.TEXT_FONT_BOLD)
