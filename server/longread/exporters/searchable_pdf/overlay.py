"""Copy a file to a PDF with invisible text over its raster text. A PDF is only appended to, so its bytes are kept."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import pymupdf
from pymupdf import mupdf
from rapidfuzz import fuzz

from longread.common.errors import InputError
from longread.common.result import Page
from longread.documents.image_file import ImageFile
from longread.documents.input_document import InputDocument
from longread.documents.pdf_file import PdfFile
from longread.exporters.searchable_pdf.font import GlyphlessFont, add_pdf_stream
from longread.exporters.searchable_pdf.typesetting import TypesetLine, typeset_lines
from longread_backends.layout.geometry import BoundingBox, compute_containment_matrix

_MIN_SIMILARITY_PERCENT = 60  # from which a line counts as already present in the page's own text
_PAGE_SIZE_TOLERANCE = 0.01  # ratio of each side
_TEXT_INSET = 1e-5  # ratio of the page's size; MuPDF drops a glyph that starts exactly on its edge
_MAX_BATCH_PIXELS = 20_000_000  # of image pages
_COLOR_SPACES_BY_MODE = {"1": ("Gray", 1), "L": ("Gray", 8), "RGB": ("RGB", 8)}


def write_text_overlay(
    file: PdfFile | ImageFile,
    input_document: InputDocument,
    output_path: Path,
    page_numbers: range,
    pages: Sequence[Page],
) -> int:
    """Add the text of `pages` to the PDF at `output_path`, for the batch `page_numbers`. Page 1 creates the file.

    Return the last page number written, which for an image file may be before the end of the batch. Repeating a batch
    after a crash adds nothing twice.
    """
    last_page_number = page_numbers[-1]
    if isinstance(file, PdfFile):
        if page_numbers[0] == 1:
            shutil.copyfile(input_document.path, output_path)
        if not any(block.lines for page in pages for block in page.blocks):
            return last_page_number
    is_new = isinstance(file, ImageFile) and page_numbers[0] == 1
    with pymupdf.Document(None if is_new else output_path, filetype="pdf") as output_document:
        if output_document.needs_pass:
            output_document.authenticate(input_document.password or "")
        if isinstance(file, ImageFile):
            pixel_count = 0
            while output_document.page_count < last_page_number and pixel_count < _MAX_BATCH_PIXELS:
                pixel_count += _add_image_page(output_document, file)
            last_page_number = output_document.page_count
        _add_invisible_text(
            output_document,
            [page for page in pages if page.number <= last_page_number],
            expect_same_size=isinstance(file, PdfFile),
        )
        _save_document(output_document, output_path)
    return last_page_number


def _add_image_page(output_document: pymupdf.Document, file: ImageFile) -> int:
    """Append the next frame of `file` as a page, and return its pixel count.

    A frame that cannot be decoded becomes an empty page, so that the later pages keep their numbers.
    """
    try:
        size, image, jpeg = file.prepare_pdf_image(output_document.page_count + 1)
    except Exception:  # decoders raise any type of exception, and the page's status has reported it
        output_document.new_page()
        return 0
    page = output_document.new_page(width=size[0], height=size[1])
    if jpeg:
        page.insert_image(page.rect, stream=jpeg[0], rotate=90 * jpeg[1], keep_proportion=False)
    else:
        color_entries = "/ColorSpace/Device{}/BitsPerComponent {}".format(*_COLOR_SPACES_BY_MODE[image.mode])
        xref = add_pdf_stream(
            output_document, image.tobytes(), f"/Subtype/Image/Width {image.width}/Height {image.height}{color_entries}"
        )
        page.insert_image(page.rect, xref=xref, keep_proportion=False)
    return image.width * image.height


def _add_invisible_text(output_document: pymupdf.Document, pages: Sequence[Page], *, expect_same_size: bool) -> None:
    """Add to each page of `output_document` the lines of `pages` that its own text lacks."""
    lines_by_page_number = {}
    for page_result in pages:
        if missing_lines := list(_iter_missing_lines(output_document, page_result, expect_same_size)):
            lines_by_page_number[page_result.number] = missing_lines
    if not lines_by_page_number:
        return
    font = GlyphlessFont(
        output_document,
        (
            letter
            for lines in lines_by_page_number.values()
            for line in lines
            for letter in line.visual_order_text + " "
        ),
    )
    for number, lines in lines_by_page_number.items():
        page = mupdf.pdf_page_from_fz_page(output_document[number - 1].this)
        display_matrix = mupdf.FzMatrix()
        mupdf.pdf_page_transform(page, mupdf.FzRect(), display_matrix)
        inset = pymupdf.Matrix(
            1 - 2 * _TEXT_INSET, 0, 0, 1 - 2 * _TEXT_INSET, *output_document[number - 1].rect.br * _TEXT_INSET
        )
        matrix_operands = " ".join(f"{value:.6f}" for value in inset * ~pymupdf.Matrix(display_matrix))
        content = f"q {matrix_operands} cm BT 3 Tr\n{''.join(line.to_pdf_operators(font) for line in lines)}ET Q\n"
        _prepend_content_stream(page, add_pdf_stream(output_document, content.encode()), font)


def _iter_missing_lines(output_document: pymupdf.Document, page: Page, expect_same_size: bool) -> Iterator[TypesetLine]:
    """Yield the lines of `page` that the PDF page's own text lacks.

    With `expect_same_size`, raises InputError if the two pages differ in size.
    """
    if not any(block.lines for block in page.blocks):
        return
    pdf_page = output_document[page.number - 1]
    scales = pdf_page.rect.width / page.width, pdf_page.rect.height / page.height
    if expect_same_size and max(abs(scale - 1) for scale in scales) > _PAGE_SIZE_TOLERANCE:
        raise InputError(f"The file is not the one that was read; page {page.number} has another size.")
    words = pymupdf.TextPage(pdf_page.get_displaylist().get_textpage(pymupdf.TEXT_MEDIABOX_CLIP)).extractWORDS()
    lines = [line for block in page.blocks for line in typeset_lines(block.lines or (), scales)]
    for line, contains_word in zip(
        lines,
        compute_containment_matrix((line.box for line in lines), (BoundingBox(*word[:4]) for word in words)),
        strict=True,
    ):
        existing_text = "".join(words[index][4] for index in contains_word.nonzero()[0])
        if (
            max(fuzz.ratio(existing_text, text.replace(" ", "")) for text in (line.text, line.visual_order_text))
            < _MIN_SIMILARITY_PERCENT
        ):
            yield line


def _prepend_content_stream(page: mupdf.PdfPage, stream_xref: int, font: GlyphlessFont) -> None:
    """Insert a content stream first in `page`, and add `font` to its resources.

    It goes first because the page's own content may leave a clip or a transformation in force.
    """
    pdf_document = page.doc()
    page_object = page.obj()
    contents = mupdf.pdf_new_array(pdf_document, 2)
    old_contents = mupdf.pdf_dict_gets(page_object, "Contents")
    mupdf.pdf_array_push(contents, mupdf.pdf_new_indirect(pdf_document, stream_xref, 0))
    for part in [mupdf.pdf_array_get(old_contents, index) for index in range(mupdf.pdf_array_len(old_contents))] or [
        old_contents
    ]:
        if mupdf.pdf_is_stream(part):
            mupdf.pdf_array_push(contents, part)
    mupdf.pdf_dict_puts(page_object, "Contents", contents)
    resources = _copy_shared_dictionary(
        pdf_document, page_object, "Resources", mupdf.pdf_dict_gets_inheritable(page_object, "Resources")
    )
    fonts = _copy_shared_dictionary(pdf_document, resources, "Font", mupdf.pdf_dict_gets(resources, "Font"))
    mupdf.pdf_dict_puts(fonts, font.resource_name, mupdf.pdf_new_indirect(pdf_document, font.xref, 0))


def _copy_shared_dictionary(
    file: mupdf.PdfDocument, parent: mupdf.PdfObj, key: str, shared: mupdf.PdfObj
) -> mupdf.PdfObj:
    """Store a copy of the dictionary `shared`, which other pages may use, in `parent` under `key`, and return it."""
    copy = mupdf.pdf_copy_dict(shared) if mupdf.pdf_is_dict(shared) else mupdf.pdf_new_dict(file, 1)
    mupdf.pdf_dict_puts(parent, key, copy)
    return copy


def _save_document(output_document: pymupdf.Document, output_path: Path) -> None:
    """Save incrementally if possible. A new or damaged file is rewritten whole."""
    options = {"encryption": mupdf.PDF_ENCRYPT_KEEP, "no_new_id": True}
    if output_document.name and output_document.can_save_incrementally():
        output_document.save(output_path, incremental=True, deflate=True, **options)
    else:
        temp_path = output_path.with_suffix(".whole")
        output_document.save(temp_path, deflate=True, **options)
        temp_path.replace(output_path)
