"""The data that a worker extracts from a page."""

from dataclasses import dataclass
from typing import NamedTuple

from longread.documents.foreground import ForegroundMask
from longread.documents.raster import DetectedLine, LineExtent, PageOrientation
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.text_lines import TextLayer
from longread_backends.layout.words import Words
from longread_backends.protocol.generation import Pixels


class DetectedText(NamedTuple):
    """The positions of a page's text, from its text layer and from its pixels."""

    # From a trusted text layer. Before `DetectVisibleText`, some may be invisible, so none may be copied to the result.
    words: Words = ()
    lines: tuple[DetectedLine, ...] | None = None  # text that exists only as pixels; None until detection has run
    line_extents: tuple[LineExtent, ...] = ()  # of those `lines` that have foreground pixels


@dataclass(frozen=True)
class RenderedPage:
    """A page that is prepared for the model and for validation.

    `width` and `height` are as a viewer displays the page, in points for a PDF and in pixels for an image. The images,
    boxes and mask describe the page after rotation by `orientation`.
    """

    width: float
    height: float
    images: tuple[Pixels, ...]  # the model's input; empty if the page is blank
    text_layer: TextLayer
    is_text_layer_trusted: bool
    foreground_mask: ForegroundMask
    detected_text: DetectedText
    orientation: PageOrientation

    @property
    def aspect_ratio(self) -> float:
        """The height of the upright page divided by its width."""
        return self.width / self.height if self.orientation.quarter_turns % 2 else self.height / self.width

    def get_box_size(self, box: BoundingBox) -> tuple[float, float]:
        """Return the (width, height) of `box`, given in fractions of the upright page, in the page's own units."""
        width, height = (self.height, self.width) if self.orientation.quarter_turns % 2 else (self.width, self.height)
        return width * (box.right - box.left), height * (box.bottom - box.top)


class RawRenderedPage(NamedTuple):
    """A page's model input and text layer, without orientation correction or a trust check."""

    images: tuple[Pixels, ...]
    text_layer: TextLayer


class PageSummary(NamedTuple):
    """The properties of a page that page grouping needs. The counts are those of its text layer."""

    is_blank: bool = False
    is_text_layer_trusted: bool = False
    word_count: int = 0
    line_count: int = 0
