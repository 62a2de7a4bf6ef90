"""The requests that a render worker handles. The response to any of them may be an InputError instead.

Page numbers start at 1, `quarter_turns` are counterclockwise, and boxes are in fractions of the rotated page.
"""

from pathlib import Path
from typing import NamedTuple
from uuid import UUID

from longread.common.result import Page
from longread.documents.input_document import InputDocument
from longread_backends.layout.geometry import BoundingBox
from longread_backends.models.image_processor import ImageProcessor


class CountPages(NamedTuple):
    """Open the file. The response is its page count."""

    input_document: InputDocument


class SummarizePage(NamedTuple):
    """The response is a `PageSummary`, paired with the `RenderedPage` if that needs no more rendering, or with None."""

    input_document: InputDocument
    page_number: int
    image_processor: ImageProcessor


class RenderRawPage(NamedTuple):
    """Render a page without correcting its orientation. The response is a `RawRenderedPage`."""

    input_document: InputDocument
    page_number: int
    image_processor: ImageProcessor


class RenderPage(NamedTuple):
    """Render a page for the model and for validation. The response is a `RenderedPage`."""

    input_document: InputDocument
    page_number: int
    image_processor: ImageProcessor
    quarter_turns: int | None = None  # None detects the rotation that makes the page upright.


class DetectVisibleText(NamedTuple):
    """Find the visible words and the raster text of a PDF page with a trusted text layer.

    This is too slow to run on every page. The response is a `DetectedText`.
    """

    input_document: InputDocument
    page_number: int
    quarter_turns: int


class RenderRegion(NamedTuple):
    """Render `box` alone on a white canvas that covers `canvas_box`. The response is the model's input images."""

    input_document: InputDocument
    page_number: int
    quarter_turns: int
    box: BoundingBox
    canvas_box: BoundingBox
    canvas_size: tuple[float, float]  # (width, height) in the page's units
    image_processor: ImageProcessor


class CropFigure(NamedTuple):
    """Render `box` at `size` pixels. The response is a data URL."""

    input_document: InputDocument
    page_number: int
    quarter_turns: int
    box: BoundingBox
    size: tuple[int, int]


class RenderPreview(NamedTuple):
    """Render a page as a viewer displays it, at `size` pixels. The response is the bytes of a JPEG."""

    input_document: InputDocument
    page_number: int
    size: tuple[int, int]


class OverlayTextLayer(NamedTuple):
    """Write `page_numbers` of the searchable PDF at `output_path`. `pages` has the results for those that were read.

    The response is the number of the last page that was written.
    """

    input_document: InputDocument
    output_path: Path
    page_numbers: range
    pages: tuple[Page, ...]


type RenderWorkerRequest = (
    CountPages
    | SummarizePage
    | RenderRawPage
    | RenderPage
    | DetectVisibleText
    | RenderRegion
    | CropFigure
    | RenderPreview
    | OverlayTextLayer
)


class ReleaseDocument(NamedTuple):
    """Close the document with `document_id` if the worker has it open. There is no response."""

    document_id: UUID
