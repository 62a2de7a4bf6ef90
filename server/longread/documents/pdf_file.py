"""Read and render PDF files with PyMuPDF."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pymupdf
from PIL import Image
from pymupdf import mupdf

from longread.common.errors import InputError, PasswordError
from longread.documents.foreground import has_foreground
from longread.documents.raster import RasterizedPage
from longread.documents.resampling import downscale_bicubic
from longread.documents.text_layer import extract_text_layer, mark_occluded_lines
from longread.documents.visibility import find_visible_words
from longread_backends.layout.geometry import FULL_PAGE_BOX, BoundingBox, compute_containment_matrix
from longread_backends.layout.text_lines import TextLayer
from longread_backends.layout.words import Words
from longread_backends.models.image_processor import ImageProcessor, scale_to_longest_edge

_VISIBILITY_LONGEST_EDGE = 2560  # pixels, for the renderings that are compared to find the visible words
_UNBOUNDED_RECT = (-1e8, -1e8, 1e8, 1e8)


class PdfFile:
    """An open PDF. Page numbers start at 1, and `quarter_turns` are counterclockwise."""

    def __init__(self, path: Path, password: str | None) -> None:
        """Open `path`. Raise InputError if it is not a PDF, and PasswordError if `password` does not unlock it."""
        pymupdf.TOOLS.mupdf_display_errors(False)
        self._path = path
        self._password = password
        try:
            self._document = pymupdf.Document(path, filetype="pdf")
        except pymupdf.FileDataError as error:
            raise _create_unsupported_file_error() from error
        if not self._document.is_pdf:
            raise _create_unsupported_file_error()
        if self._document.needs_pass and not self._document.authenticate(password or ""):
            raise PasswordError("The password is wrong." if password else "The file is locked and needs a password.")
        self.page_count: int = self._document.page_count

    def is_image_only(self, page_number: int) -> bool:
        """Return whether the page references images and no fonts. This does not render it."""
        page = self._document.load_page(page_number - 1)
        return bool(page.get_images()) and not page.get_fonts()

    def rasterize_page(
        self, page_number: int, image_processor: ImageProcessor, quarter_turns: int = 0
    ) -> RasterizedPage:
        """Render the page, rotated by `quarter_turns`, at the size for `image_processor`, and extract its text layer.

        Raise InputError if MuPDF reports damage and the page has neither text nor visible content.
        """
        pymupdf.TOOLS.reset_mupdf_warnings()
        page = self._document.load_page(page_number - 1)
        display_list = _build_display_list(page, quarter_turns)
        rotated_size = display_list.rect.width, display_list.rect.height
        image = _render_for_model(display_list, image_processor)
        text_layer, words, text_quarter_turns = extract_text_layer(display_list, *rotated_size)
        if text_layer and page.get_images():
            marked_text_layer = mark_occluded_lines(text_layer, display_list, *rotated_size)
            text_layer = self._unmark_visible_lines(text_layer, marked_text_layer, page, quarter_turns)
        if pymupdf.TOOLS.mupdf_warnings() and not text_layer and not has_foreground(image):
            raise InputError("The page is damaged, and nothing on it could be drawn.")
        return RasterizedPage((page.rect.width, page.rect.height), image, text_layer, words, text_quarter_turns)

    def crop_page(self, page_number: int, quarter_turns: int, box: BoundingBox, size: tuple[int, int]) -> Image.Image:
        """Render `box`, in fractions of the page rotated by `quarter_turns`, as an RGB image of `size` pixels."""
        page = self._document.load_page(page_number - 1)
        return _render_box(_build_display_list(page, quarter_turns), box, size)

    def extract_visible_words(self, page_number: int, quarter_turns: int) -> tuple[Words, Image.Image]:
        """Return the words that a viewer can see, and an image of the page without its text.

        The text is redacted from a second instance of the document, so this one is not modified.
        """
        display_list = _build_display_list(self._document.load_page(page_number - 1), quarter_turns)
        with closing(PdfFile(self._path, self._password)) as scratch_file:
            scratch_file._document.select([page_number - 1])
            scratch_file._document.bake()
            page = scratch_file._document.load_page(0)
            page.add_redact_annot(_UNBOUNDED_RECT, fill=False, cross_out=False)
            page.apply_redactions(pymupdf.PDF_REDACT_IMAGE_NONE, pymupdf.PDF_REDACT_LINE_ART_NONE)
            size = scale_to_longest_edge(display_list.rect.width, display_list.rect.height, _VISIBILITY_LONGEST_EDGE)
            background_image = _render_box(_build_display_list(page, quarter_turns), FULL_PAGE_BOX, size)
        page_image = _render_box(display_list, FULL_PAGE_BOX, size)
        return find_visible_words(display_list, page_image, background_image), background_image

    def close(self) -> None:
        self._document.close()

    def _unmark_visible_lines(
        self, text_layer: TextLayer, marked_text_layer: TextLayer, page: pymupdf.Page, quarter_turns: int
    ) -> TextLayer:
        """Return `marked_text_layer`, with each line that contains a visible word restored from `text_layer`.

        An image without a mask may still be blended with the text below it, as a tint is. Only rendering shows that.
        """
        if marked_text_layer == text_layer:
            return marked_text_layer
        if not mupdf.pdf_page_has_transparency(mupdf.pdf_page_from_fz_page(page.this)):
            return marked_text_layer
        visible_words, _ = self.extract_visible_words(page.number + 1, quarter_turns)
        containment = compute_containment_matrix(
            (line.box for line in text_layer), (word.box for word in visible_words)
        )
        visibility_flags = np.ravel(containment.any(1))
        return tuple(
            line if is_visible else marked_line
            for line, marked_line, is_visible in zip(text_layer, marked_text_layer, visibility_flags, strict=True)
        )


def _build_display_list(page: pymupdf.Page, quarter_turns: int) -> pymupdf.DisplayList:
    """Return `page` as a viewer displays it, rotated by a further `quarter_turns` counterclockwise.

    This includes its crop box, its own rotation, annotations and form fields.
    """
    original_rotation = page.rotation
    if quarter_turns:
        page.set_rotation((original_rotation - 90 * quarter_turns) % 360)
    try:
        display_list: pymupdf.DisplayList = page.get_displaylist()
    finally:
        if quarter_turns:
            page.set_rotation(original_rotation)
    return display_list


def _render_box(display_list: pymupdf.DisplayList, box: BoundingBox, size: tuple[int, int]) -> Image.Image:
    """Render `box` (page fractions) as an RGB image of `size` pixels."""
    page_extents = (display_list.rect.width, display_list.rect.height) * 2
    clip = pymupdf.Rect(*(edge * extent for edge, extent in zip(box, page_extents, strict=True)))
    translation = pymupdf.Matrix(1, 0, 0, 1, -clip.x0, -clip.y0)
    scaling = pymupdf.Matrix(size[0] / clip.width, size[1] / clip.height)
    return _convert_to_image(_render_pixmap(display_list, translation * scaling, clip))


def _render_for_model(display_list: pymupdf.DisplayList, image_processor: ImageProcessor) -> Image.Image:
    """Render the whole page at `image_processor`'s render size, downscaling from its raster scale if it has one."""
    page_size = display_list.rect.width, display_list.rect.height
    size = image_processor.get_render_size(*page_size)
    scale = image_processor.get_raster_scale(*page_size)
    if scale is None:
        return _render_box(display_list, FULL_PAGE_BOX, size)
    pixmap = _render_pixmap(display_list, pymupdf.Matrix(scale, scale), display_list.rect)
    if (pixmap.width, pixmap.height) == size:
        return _convert_to_image(pixmap)
    pixels = np.frombuffer(pixmap.samples_mv, np.uint8).reshape(pixmap.height, pixmap.width, 3)
    return Image.fromarray(downscale_bicubic(pixels, size))


def _render_pixmap(display_list: pymupdf.DisplayList, matrix: pymupdf.Matrix, clip: pymupdf.Rect) -> pymupdf.Pixmap:
    """Render `clip` (points), transformed by `matrix`, to an RGB pixmap, and empty MuPDF's cache."""
    pixmap: pymupdf.Pixmap = display_list.get_pixmap(matrix=matrix, colorspace=pymupdf.csRGB, alpha=False, clip=clip)
    pymupdf.TOOLS.store_shrink(100)  # MuPDF would otherwise retain every page's decoded images.
    return pixmap


def _convert_to_image(pixmap: pymupdf.Pixmap) -> Image.Image:
    return Image.frombytes("RGB", (pixmap.width, pixmap.height), pixmap.samples_mv)


def _create_unsupported_file_error() -> InputError:
    return InputError("The file is not a PDF or an image (PNG, JPEG, TIFF, WebP, HEIC, BMP, GIF), or is badly damaged.")
