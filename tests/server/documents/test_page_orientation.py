"""Pages are rotated upright for the model, and result boxes are in the coordinates of the displayed page."""

import io

import numpy as np
import pymupdf
import pytest
from PIL import Image

from bench import CORPUS_DIRECTORY
from longread.documents.input_document import InputDocument
from longread.workers.messages import RenderPage
from longread.workers.process import RenderWorker
from tests.support import needs_corpus
from tests.support.colored_pages import CORRECT_BLOCK_OUTPUTS, EXPECTED_MARKDOWN, PARAGRAPHS_BY_COLOR, build_colored_pdf


def assert_blocks_match_image(page, displayed_image):
    """Assert that `page` has the expected text and size, and that each box encloses its color in `displayed_image`."""
    pixels = np.asarray(displayed_image.convert("RGB")).astype(int)
    assert (page.status, page.markdown, (page.width, page.height)) == ("ok", EXPECTED_MARKDOWN, displayed_image.size)
    for block, color in zip(page.blocks, PARAGRAPHS_BY_COLOR, strict=True):
        rows, columns = np.nonzero(abs(pixels - color).max(2) < 90)
        expected_box = columns.min(), rows.min(), columns.max(), rows.max()
        assert block.box == pytest.approx(expected_box, abs=max(displayed_image.size) / 30)


def render_first_page(pdf_bytes):
    return pymupdf.open(stream=pdf_bytes)[0].get_pixmap().pil_image()


@pytest.mark.parametrize("quarter_turns", range(4))
@pytest.mark.parametrize("scanned", [False, True])
def test_rotated_content_is_read_upright(reader_harness, scanned, quarter_turns):
    file = build_colored_pdf(scanned=scanned, quarter_turns=quarter_turns)
    assert_blocks_match_image(
        reader_harness.read_document(file, CORRECT_BLOCK_OUTPUTS[0]).pages[0], render_first_page(file)
    )


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
@pytest.mark.parametrize("later_output", ["", None], ids=["text layer fallback", "model retry"])
def test_boxes_match_rotated_cropped_page_with_offset_origin_and_user_unit(reader_harness, rotation, later_output):
    document = pymupdf.open(stream=build_colored_pdf())
    for key, value in (("MediaBox", "[-30 -20 500 700]"), ("CropBox", "[40 90 450 640]"), ("UserUnit", "2")):
        document.xref_set_key(document[0].xref, key, value)
    document[0].set_rotation(rotation)
    options = {} if later_output is None else {"later_output": later_output}
    assert_blocks_match_image(
        reader_harness.read_document(document.tobytes(), "", **options).pages[0], render_first_page(document.tobytes())
    )


@pytest.mark.parametrize("image_format", ["HEIF", "WEBP", "TIFF"])
def test_rotated_image_file_is_read_upright(reader_harness, image_format):
    from pillow_heif import register_heif_opener

    register_heif_opener()
    displayed_image = pymupdf.open(stream=build_colored_pdf(quarter_turns=1))[0].get_pixmap(dpi=150).pil_image()
    file = io.BytesIO()
    save_options = {} if image_format == "TIFF" else {"quality": 95}
    displayed_image.save(file, image_format, **save_options)
    assert_blocks_match_image(reader_harness.read_document(file.getvalue()).pages[0], displayed_image)


def test_scan_of_empty_page_is_blank_without_model_request(reader_harness):
    noise = np.random.default_rng(0).normal(235, 4, (1100, 850)).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).save(file, "PNG")
    assert (reader_harness.read_document(file.getvalue()).pages[0].status, reader_harness.requests) == ("blank", [])


@needs_corpus
def test_four_rotations_of_scan_give_identical_model_input(granite_processor):
    worker = RenderWorker()
    input_document = InputDocument(CORPUS_DIRECTORY / "scans/brochure-four-rotations.pdf", None)
    pages = [
        worker.handle_request(RenderPage(input_document, page_number, granite_processor.image_processor))
        for page_number in range(1, 5)
    ]
    assert sorted(page.orientation.quarter_turns for page in pages) == [0, 1, 2, 3]
    assert all(np.array_equal(page.images[0], pages[0].images[0]) for page in pages)


def test_huge_page_is_rendered_at_model_input_size(reader_harness):
    document = pymupdf.open(stream=build_colored_pdf())
    document.xref_set_key(document[0].xref, "UserUnit", "5000")
    (page,) = reader_harness.read_document(document.tobytes(), CORRECT_BLOCK_OUTPUTS[0], figures=True).pages
    assert (page.markdown, page.height) == (EXPECTED_MARKDOWN, 3_500_000)
    assert {request.images[0].shape for request in reader_harness.requests} == {(2048, 1536, 3)}
