"""Image decoding, PDF rendering and the watchdog of the render worker."""

import asyncio
import struct
from contextlib import closing

import numpy as np
import pymupdf
import pytest
from PIL import Image, ImageOps

from longread.common.errors import InputError
from longread.documents.image_file import ImageFile
from longread.documents.input_document import InputDocument
from longread.workers.messages import CountPages, RenderPage
from longread.workers.process import RenderWorker
from longread_backends.ipc.worker_process import WorkerProcess
from longread_backends.models.granite_docling.image_processor import GraniteDoclingImageProcessor
from tests.support.pdfs import build_nested_forms_pdf, build_pdf

IMAGE_PROCESSOR = GraniteDoclingImageProcessor(longest_edge=128, tile_size=64)
EXIF_ORIENTATION_TAG = 0x0112


@pytest.fixture
def query_worker():
    """A function that returns a worker's response for one page of a file, or its page count if no page is given."""
    worker = RenderWorker()
    input_document = None

    def send_request(path, page_number=None):
        nonlocal input_document
        input_document = InputDocument(path, None)
        request = (
            RenderPage(input_document, page_number, IMAGE_PROCESSOR) if page_number else CountPages(input_document)
        )
        return worker.handle_request(request)

    yield send_request
    worker.release_document(input_document.id)


def build_test_image():
    """Return a white grayscale image with an off-center black rectangle."""
    image = Image.new("L", (128, 64), 255)
    image.paste(0, (8, 8, 40, 24))
    return image


def build_exif_rotated_image():
    """Return the test image stored rotated, with the EXIF orientation that restores it."""
    image = build_test_image().rotate(90, expand=True)
    image.getexif()[EXIF_ORIENTATION_TAG] = 6
    return image


@pytest.mark.parametrize(
    "image",
    [
        *(build_test_image().convert(mode) for mode in ("1", "P", "RGB", "CMYK")),
        Image.fromarray(np.asarray(build_test_image()).astype(np.uint16) * 257),
        Image.merge("LA", [Image.new("L", (128, 64), 0), Image.eval(build_test_image(), lambda level: 255 - level)]),
        build_exif_rotated_image(),
    ],
    ids=["bilevel", "palette", "color", "cmyk", "16-bit", "transparent", "exif"],
)
def test_image_modes_are_decoded_to_displayed_rgb(query_worker, tmp_path, image):
    image.save(tmp_path / "image", "TIFF" if image.mode == "CMYK" else "PNG", exif=image.getexif())
    page = query_worker(tmp_path / "image", 1)
    assert (page.width, page.height) == (128, 64)
    assert np.array_equal(page.images[0], build_test_image().convert("RGB"))


@pytest.mark.parametrize("image_format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_exactly_once(tmp_path, image_format, orientation):
    image = build_test_image()
    image.getexif()[EXIF_ORIENTATION_TAG] = orientation
    path = tmp_path / "image"
    image.save(path, image_format, exif=image.getexif())
    with closing(ImageFile(path)) as image_file:
        for _ in range(2):
            assert np.array_equal(
                image_file.rasterize_page(1, IMAGE_PROCESSOR).image, ImageOps.exif_transpose(image).convert("RGB")
            )


# A valid orientation tag (274) of 6, followed by a resolution tag (282) of the wrong type.
PARTLY_DAMAGED_EXIF = b"II*\0\x08\0\0\0" + struct.pack("<H HHIHH HHI4s I", 2, 274, 3, 1, 6, 0, 282, 2, 3, b"72", 0)


@pytest.mark.parametrize("image_format", ["PNG", "JPEG"])
@pytest.mark.parametrize(
    ("exif", "expected_size"), [(b"garbage!!", (128, 64)), (PARTLY_DAMAGED_EXIF, (64, 128))], ids=["all", "one"]
)
def test_only_damaged_exif_tags_are_ignored(query_worker, tmp_path, image_format, exif, expected_size):
    build_test_image().save(tmp_path / "image", image_format, dpi=(300, 300), exif=b"Exif\0\0" + exif)
    page = query_worker(tmp_path / "image", 1)
    assert (page.width, page.height) == expected_size


def test_16_bit_white_is_zero_tiff_is_inverted(query_worker, tmp_path):
    Image.fromarray(~(np.asarray(build_test_image()).astype(np.uint16) * 257)).save(
        tmp_path / "a.tif", tiffinfo={262: 0}
    )
    assert np.array_equal(query_worker(tmp_path / "a.tif", 1).images[0], build_test_image().convert("RGB"))


@pytest.mark.parametrize("orientation", [1, 6])
def test_fax_is_stretched_to_square_pixels_in_either_orientation(tmp_path, orientation):
    build_test_image().convert("1").save(
        tmp_path / "fax.tif", tiffinfo={274: orientation}, dpi=(200, 100), compression="group4"
    )
    with closing(ImageFile(tmp_path / "fax.tif")) as image_file:
        assert [image_file.rasterize_page(1, IMAGE_PROCESSOR).image.size for _ in range(2)] == [(128, 128)] * 2


def test_each_tiff_frame_is_a_page(query_worker, tmp_path):
    build_test_image().save(tmp_path / "fax.tif", save_all=True, append_images=[Image.new("L", (10, 20), 255)])
    second_page = query_worker(tmp_path / "fax.tif", 2)
    assert (query_worker(tmp_path / "fax.tif"), second_page.height, second_page.images) == (2, 20, ())


def test_truncated_image_returns_input_error(query_worker, tmp_path):
    path = tmp_path / "truncated.png"
    Image.effect_noise((200, 200), 50).save(path)
    path.write_bytes(path.read_bytes()[:5000])
    assert isinstance(query_worker(path, 1), InputError)


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_text_layer_box_matches_foreground_of_cropped_rotated_page(query_worker, tmp_path, rotation):
    document = pymupdf.open(stream=build_pdf("Wherever it is"))
    document[0].set_cropbox(pymupdf.Rect(20, 10, 220, 110))
    document[0].set_rotation(rotation)
    document.save(tmp_path / "page.pdf")
    page = query_worker(tmp_path / "page.pdf", 1)
    (line,) = page.text_layer
    height, width, _ = page.images[0].shape
    rows, columns = np.nonzero(page.images[0].min(axis=2) < 200)
    foreground_box = columns.min() / width, rows.min() / height, columns.max() / width, rows.max() / height
    assert (line.text, page.width) == ("Wherever it is", 100 if rotation % 180 else 200)
    assert line.box == pytest.approx(foreground_box, abs=0.07)


def test_page_with_missing_content_stream_is_damaged_not_blank(query_worker, tmp_path):
    document = pymupdf.open(stream=build_pdf("lost"))
    empty_xref = document.get_new_xref()
    document.update_object(empty_xref, "<<>>")
    document.xref_set_key(document[0].xref, "Contents", f"{empty_xref} 0 R")
    document.save(tmp_path / "page.pdf")
    assert "The page is damaged" in str(query_worker(tmp_path / "page.pdf", 1))


def test_watchdog_exits_hung_worker_without_parent_timeout(tmp_path):
    async def run_hanging_request():
        worker = await WorkerProcess.start("longread.workers.process", {})
        worker.send_message(0.1)  # the timeout in seconds
        worker.send_message(RenderPage(InputDocument(tmp_path / "page.pdf", None), 1, IMAGE_PROCESSOR))
        with pytest.raises(EOFError):
            await asyncio.wait_for(worker.receive_message(), 60)
        await worker.kill_process_group()

    (tmp_path / "page.pdf").write_bytes(build_nested_forms_pdf())
    asyncio.run(run_hanging_request())
