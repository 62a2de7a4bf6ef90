"""The page operations that a render worker performs: summarizing, rendering, text detection and cropping."""

import base64
import io

from PIL import Image

from longread.documents.foreground import (
    ForegroundMask,
    compute_foreground_mask,
    erode_mask,
    has_foreground,
    to_grayscale_square,
)
from longread.documents.image_file import ImageFile
from longread.documents.line_detection import TextLineDetector
from longread.documents.line_extents import measure_line_extents
from longread.documents.page_data import DetectedText, PageSummary, RawRenderedPage, RenderedPage
from longread.documents.pdf_file import PdfFile
from longread.documents.raster import DetectedLine, PageOrientation, RasterizedPage
from longread.documents.text_layer_trust import can_trust_text_layer
from longread_backends.layout.geometry import FULL_PAGE_BOX, BoundingBox, rotate_box, to_relative_box
from longread_backends.layout.text_lines import to_plain_text
from longread_backends.layout.text_normalization import split_words
from longread_backends.models.image_processor import ImageProcessor
from longread_backends.protocol.generation import Pixels

type DocumentFile = PdfFile | ImageFile

_MAX_PNG_COLOR_COUNT = 4096  # An image with no more colors is line art, which JPEG would blur.
_PREVIEW_JPEG_QUALITY = 85
_FIGURE_JPEG_QUALITY = 90


def summarize_page(
    file: DocumentFile, page_number: int, image_processor: ImageProcessor
) -> tuple[PageSummary, RenderedPage | None]:
    """Return the page's summary, and also the rendered page if it is not blank and has an upright, trusted text layer.

    An image-only page gets the default summary, because decoding it would cost more than the result is worth.
    """
    if file.is_image_only(page_number):
        return PageSummary(), None
    raster = file.rasterize_page(page_number, image_processor)
    foreground_mask, is_trusted, has_content = _analyze_raster(raster)
    word_count = len(split_words(to_plain_text(raster.text_layer)))
    summary = PageSummary(not has_content, is_trusted, word_count, len(raster.text_layer))
    if not (has_content and is_trusted) or raster.text_quarter_turns:
        return summary, None
    images = image_processor.preprocess_image(raster.image)
    detected_text = DetectedText(raster.words)
    return summary, RenderedPage(
        *raster.page_size, images, raster.text_layer, is_trusted, foreground_mask, detected_text, PageOrientation(0)
    )


def render_raw_page(file: DocumentFile, page_number: int, image_processor: ImageProcessor) -> RawRenderedPage:
    """Render the page for the model as a viewer displays it, without correcting its orientation."""
    raster = file.rasterize_page(page_number, image_processor)
    return RawRenderedPage(image_processor.preprocess_image(raster.image), raster.text_layer)


def render_page(
    file: DocumentFile,
    page_number: int,
    image_processor: ImageProcessor,
    quarter_turns: int | None,
    detector: TextLineDetector,
) -> RenderedPage:
    """Render the page for the model and for validation, rotated by `quarter_turns` counterclockwise.

    If `quarter_turns` is None, the rotation comes from a trusted text layer, or else from the detected text lines.
    """
    raster = file.rasterize_page(page_number, image_processor)
    foreground_mask, is_trusted, has_content = _analyze_raster(raster)
    lines = detector.detect_lines(raster.image) if has_content and not is_trusted else ()
    if quarter_turns is not None:
        orientation = PageOrientation(quarter_turns)
    elif is_trusted:
        orientation = PageOrientation(raster.text_quarter_turns)
    else:
        orientation = detector.detect_orientation(raster.image, lines)
    if orientation.quarter_turns:
        raster = file.rasterize_page(page_number, image_processor, orientation.quarter_turns)
        foreground_mask = compute_foreground_mask(to_grayscale_square(raster.image))
        lines = tuple(_rotate_line(line, orientation.quarter_turns) for line in lines)
    # A scan of an empty page passes `has_content` with its noise and shadows alone.
    is_blank = not (has_content and (raster.text_layer or lines or foreground_mask.any()))
    images = () if is_blank else image_processor.preprocess_image(raster.image)
    if is_trusted:
        detected_text = DetectedText(raster.words)
    else:
        sampled_lines = detector.recognize_samples(raster.image, lines)
        detected_text = DetectedText((), sampled_lines, measure_line_extents(raster.image, lines))
    return RenderedPage(
        *raster.page_size, images, raster.text_layer, is_trusted, foreground_mask, detected_text, orientation
    )


def detect_visible_text(
    file: PdfFile, page_number: int, quarter_turns: int, detector: TextLineDetector
) -> DetectedText:
    """Return the visible words of the page's text layer, and the text lines that remain when those are removed."""
    visible_words, background_image = file.extract_visible_words(page_number, quarter_turns)
    remaining_foreground = erode_mask(compute_foreground_mask(to_grayscale_square(background_image)))
    lines = detector.detect_lines(background_image) if remaining_foreground.any() else ()
    return DetectedText(visible_words, lines, measure_line_extents(background_image, lines))


def render_region(
    file: DocumentFile,
    page_number: int,
    quarter_turns: int,
    box: BoundingBox,
    canvas_box: BoundingBox,
    canvas_size: tuple[float, float],
    image_processor: ImageProcessor,
) -> tuple[Pixels, ...]:
    """Return the model's input images for `box` alone on a white canvas that covers `canvas_box`.

    Both boxes are in fractions of the rotated page. `canvas_size` is the canvas's (width, height) in the page's units.
    """
    canvas = Image.new("RGB", image_processor.get_render_size(*canvas_size), "white")
    edges = zip(to_relative_box(box, canvas_box), canvas.size * 2, strict=True)
    left, top, right, bottom = (round(edge * extent) for edge, extent in edges)
    crop_size = max(1, right - left), max(1, bottom - top)
    canvas.paste(file.crop_page(page_number, quarter_turns, box, crop_size), (left, top))
    return image_processor.preprocess_image(canvas)


def render_preview(file: DocumentFile, page_number: int, size: tuple[int, int]) -> bytes:
    """Return the page as a viewer displays it, as a JPEG of `size` pixels."""
    buffer = io.BytesIO()
    file.crop_page(page_number, 0, FULL_PAGE_BOX, size).save(buffer, "jpeg", quality=_PREVIEW_JPEG_QUALITY)
    return buffer.getvalue()


def encode_data_url(image: Image.Image) -> str:
    """Return `image` as a base64 data URL: a PNG if it has few colors, and otherwise a JPEG."""
    image_format = "png" if image.getcolors(_MAX_PNG_COLOR_COUNT) else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=_FIGURE_JPEG_QUALITY)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _analyze_raster(raster: RasterizedPage) -> tuple[ForegroundMask, bool, bool]:
    """Return the foreground mask, whether the text layer is trusted, and whether the page has even a faint mark."""
    grayscale = to_grayscale_square(raster.image)
    foreground_mask = compute_foreground_mask(grayscale)
    is_trusted = can_trust_text_layer(raster.text_layer, grayscale, foreground_mask)
    has_content = bool(foreground_mask.any()) or has_foreground(raster.image)
    return foreground_mask, is_trusted, has_content


def _rotate_line(line: DetectedLine, quarter_turns: int) -> DetectedLine:
    """Return `line` after its page is rotated by `quarter_turns` counterclockwise."""
    is_vertical = not line.is_vertical if quarter_turns % 2 else line.is_vertical
    return line._replace(box=rotate_box(line.box, quarter_turns), is_vertical=is_vertical)
