"""Data types for a rasterized page and for the text lines that are detected in its pixels."""

from typing import NamedTuple

from PIL.Image import Image

from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.text_lines import TextLayer
from longread_backends.layout.words import Words


class DetectedLine(NamedTuple):
    """A text line that was detected in an image."""

    box: BoundingBox  # axis-aligned, in page fractions
    aspect_ratio: float  # the line's own length over its own height, independent of skew
    is_vertical: bool
    skew_radians: float = 0  # clockwise, from the nearest axis
    ocr_sample: str = ""  # a few characters, if the line was sampled and RapidOCR recognized them confidently


class LineExtent(NamedTuple):
    """The tight rotated rectangle of a line's pixels. Vectors are x + yj, in widths of the upright page."""

    origin: complex  # the top left corner
    length_vector: complex
    height_vector: complex
    gaps: tuple[tuple[float, float], ...]  # (start, end) of each gap between words, in fractions of the length


class PageOrientation(NamedTuple):
    """The counterclockwise rotation that makes a page upright."""

    quarter_turns: int
    fallback_quarter_turns: int | None = None  # the second choice, if `quarter_turns` is uncertain


class RasterizedPage(NamedTuple):
    """A page's RGB image and its text layer, both after the requested rotation."""

    page_size: tuple[float, float]  # (width, height) before that rotation: points for a PDF, pixels for an image
    image: Image
    text_layer: TextLayer = ()
    words: Words = ()
    text_quarter_turns: int = 0  # the counterclockwise rotation that would make most of the text layer upright
