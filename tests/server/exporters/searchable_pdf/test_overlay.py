"""Searchable PDFs, as Poppler and PDFium see them."""

import io
import re
import shutil
import subprocess
import unicodedata

import numpy as np
import pymupdf
import pypdfium2
import pytest
from PIL import Image

import longread
from bench import CORPUS_DIRECTORY
from longread.common.errors import DiskError
from longread.common.result import Document, Page, Usage
from longread_backends.layout.blocks import Block, RasterTextLine
from tests.support import needs_corpus
from tests.support.colored_pages import (
    CORRECT_BLOCK_OUTPUTS,
    PARAGRAPH_BOXES,
    PARAGRAPH_TEXTS,
    PARAGRAPHS_BY_COLOR,
    build_colored_pdf,
    format_doctags_block,
)
from tests.support.pdfs import build_pdf
from tests.support.programs import require_program

pytestmark = require_program("pdftotext")

LINES = [line for text in PARAGRAPHS_BY_COLOR.values() for line in text.splitlines()]


def run_poppler(program, data, *options):
    stdout_argument = ["-"] if program == "pdftotext" else []
    run = subprocess.run([program, *options, "-", *stdout_argument], input=data, capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
    return run.stdout


def extract_text(data, *options):
    return re.sub("[\u202a-\u202e]", "", run_poppler("pdftotext", data, *options).decode())


def extract_lines(data):
    return [unicodedata.normalize("NFC", line.strip()) for line in extract_text(data).split("\n") if line.strip()]


def extract_word_boxes(data):
    actual = re.findall(
        r'xMin="(.*?)" yMin="(.*?)" xMax="(.*?)" yMax="(.*?)">(.*?)<', extract_text(data, "-bbox", "-cropbox")
    )
    return [(word, pymupdf.Rect(*map(float, box))) for *box, word in actual]


def assert_words_are_aligned(result, reference):
    """`reference` is the same page with real text."""
    actual = extract_word_boxes(result)
    expected = extract_word_boxes(reference)
    assert sorted(word for word, _ in actual) == sorted(word for word, _ in expected)
    for word, box in actual:
        center = (box.tl + box.br) / 2
        margin = pymupdf.Rect(-4, -4, 4, 4)
        assert any(word == other and center in expected_box + margin for other, expected_box in expected), word


def edit_first_page(data, change):
    document = pymupdf.open(stream=data)
    change(document[0])
    return document.tobytes()


def crop_and_rotate(page):
    page.set_cropbox((20, 30, 480, 660))
    page.set_rotation(270)


def leave_a_transformation(page):
    (xref,) = page.get_contents()[-1:]
    page.parent.update_stream(xref, page.parent.xref_stream(xref) + b" 2 0 0 2 9 9 cm q")


@pytest.mark.parametrize(
    ("quarter_turns", "change"),
    [
        (0, leave_a_transformation),
        (1, lambda page: None),
        (2, lambda page: page.set_rotation(90)),
        (0, crop_and_rotate),
    ],
)
def test_words_are_aligned_and_the_rendering_is_unchanged(reader_harness, quarter_turns, change):
    scan = edit_first_page(build_colored_pdf(scanned=True, quarter_turns=quarter_turns), change)
    result = reader_harness.export_document(reader_harness.read_document(scan), "pdf", scan)
    assert result.startswith(scan)
    assert run_poppler("pdftoppm", result, "-r", "50") == run_poppler("pdftoppm", scan, "-r", "50")
    reference = edit_first_page(build_colored_pdf(quarter_turns=quarter_turns), change)
    assert extract_lines(result) == extract_lines(reference)
    assert sorted(extract_lines(result)) == sorted(LINES)
    assert_words_are_aligned(result, reference)
    with pypdfium2.PdfDocument(result) as document:
        assert document[0].get_textpage().search("northern wall").get_next()


def test_skewed_jpeg_keeps_its_bytes_and_its_lines_follow_the_skew(reader_harness):
    image = Image.open(io.BytesIO(pymupdf.open(stream=build_colored_pdf())[0].get_pixmap(dpi=144).tobytes()))
    (exif := Image.Exif())[0x0112] = 6
    skewed = image.rotate(3, Image.Resampling.BICUBIC, fillcolor="white").rotate(90, expand=True)
    skewed.save(photo := io.BytesIO(), "jpeg", quality=95, exif=exif, dpi=(144, 144))
    result = reader_harness.export_document(reader_harness.read_document(photo.getvalue()), "pdf", photo.getvalue())
    (page,) = pymupdf.open(stream=result)
    (reference,) = pymupdf.open(stream=build_colored_pdf())
    assert (page.rect, photo.getvalue() in result) == (reference.rect, True)
    skew = pymupdf.Matrix(1, 0, 0, 1, -250, -350) * pymupdf.Matrix(-3) * pymupdf.Matrix(1, 0, 0, 1, 250, 350)
    for line in LINES:
        (actual,) = page.search_for(line, quads=True)
        (expected,) = reference.search_for(line, quads=True)
        ends = (((quad.ul + quad.ll) / 2, (quad.ur + quad.lr) / 2) for quad in (actual, expected * skew))
        assert max(abs(a - b) for a, b in zip(*ends, strict=True)) < 4
    assert np.asarray(page.get_pixmap(clip=(60, 300, 390, 340)).pil_image()).min() < 50  # it is the right way up


def test_only_lines_without_a_text_layer_are_overlaid(reader_harness):
    document = pymupdf.open(stream=build_colored_pdf())
    pixmap = document[0].get_pixmap(dpi=150, clip=(area := (50, 280, 420, 350)))
    document[0].add_redact_annot(area)
    document[0].apply_redactions()
    document[0].insert_image(area, pixmap=pixmap)
    result_document = reader_harness.read_document(mixed := document.tobytes())
    assert [len(block.lines or ()) for block in result_document.pages[0].blocks] == [0, 3, 0]
    assert_words_are_aligned(
        result := reader_harness.export_document(result_document, "pdf", mixed), build_colored_pdf()
    )
    assert reader_harness.export_document(result_document, "pdf", result) == result
    assert (
        reader_harness.export_document(
            reader_harness.read_document(digital_pdf := build_colored_pdf()), "pdf", digital_pdf
        )
        == digital_pdf
    )


def test_encrypted_pdf_stays_encrypted(reader_harness):
    scan = pymupdf.open(stream=build_colored_pdf(scanned=True)).tobytes(
        encryption=pymupdf.PDF_ENCRYPT_AES_256, user_pw="é"
    )
    result = reader_harness.export_document(reader_harness.read_document(scan, password="é"), "pdf", scan, "é")
    assert pymupdf.open(stream=result).needs_pass
    assert " ".join(extract_text(result, "-upw", "é").split()) == " ".join(PARAGRAPH_TEXTS)


def test_table_words_are_aligned_when_a_cell_wraps(reader_harness):
    rows = [
        ["Port", "Cargo", "Tonnes"],
        ["Bergen", "Dried fish and\ntimber for export", "1,250"],
        ["Cadiz", "Salt", "980"],
    ]
    page = pymupdf.open().new_page(width=500, height=700)
    for row, top in zip(rows, (100, 130, 180), strict=True):
        for text, left in zip(row, (60, 180, 360), strict=True):
            page.insert_text((left, top), text, fontsize=14)
    cells = "".join("".join(f"<fcel>{' '.join(text.split())}" for text in row) + "<nl>" for row in rows)
    scan = page.get_pixmap(dpi=144).tobytes()
    result = reader_harness.export_document(
        reader_harness.read_document(scan, format_doctags_block(cells, (55, 85, 420, 190), "otsl")), "pdf", scan
    )
    assert_words_are_aligned(result, page.parent.tobytes())


def build_page(*texts, number=1):
    corners = [
        ((20, top), (20 + 6 * len(texts[0]), top), (20 + 6 * len(texts[0]), top + 12), (20, top + 12))
        for top in range(10, 200, 18)
    ]
    block = Block("text", None, " ".join(texts), lines=tuple(map(RasterTextLine, texts, corners)))
    return Page(number, 300, 200, "ok", blocks=(block,))


@pytest.mark.parametrize(
    "texts",
    [
        ["Ελληνικά και русский язык", "日本語の文書を検索する", "हिन्दी में खोज", "ภาษาไทย", "𝔘𠮷 naïve (a\\b) <00>"],
        ["שלום עולם ומלואו", "مرحبا بالعالم الكبير"],
    ],
    ids=["left_to_right", "right_to_left"],
)
def test_any_script_can_be_searched(reader_harness, texts):
    result = reader_harness.export_document(Document("", "", (build_page(*texts),), Usage()), "pdf", build_pdf(""))
    assert extract_lines(result) == texts


def test_every_frame_of_a_long_tiff_is_a_page_though_only_some_were_read(reader_harness):
    frames = [Image.new("1", (1200, 800), number % 2) for number in range(70)]
    frames[0].save(tiff := io.BytesIO(), "tiff", save_all=True, append_images=frames[1:], compression="group4")
    pages = tuple(build_page(f"Frame {number}", number=number) for number in (1, 33, 70))
    result = reader_harness.export_document(Document("", "", pages, Usage()), "pdf", tiff.getvalue())
    texts = [text.strip() for text in extract_text(result).split("\f")[:-1]]
    assert texts == [f"Frame {number}" if number in (1, 33, 70) else "" for number in range(1, 71)]
    assert [page.get_pixmap(dpi=9).samples[0] for page in pymupdf.open(stream=result)] == [0, 255] * 35


def test_full_disk_raises_disk_error(reader_harness, monkeypatch):
    usage = shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=0))
    with pytest.raises(DiskError, match="no space left"):  # any failure of the worker stands for a failed write
        reader_harness.export_document(Document("", "", (build_page("Text"),), Usage()), "pdf", build_colored_pdf())


def test_python_needs_no_model_to_export_and_refuses_another_file(reader_harness):
    result_document = reader_harness.read_document(
        scan := build_colored_pdf(scanned=True), "".join(CORRECT_BLOCK_OUTPUTS)
    )
    assert longread.export(result_document, "pdf", scan) == reader_harness.export_document(result_document, "pdf", scan)
    assert result_document.pages[0].blocks[0].lines[0].corners[0] == pytest.approx(PARAGRAPH_BOXES[0][:2], abs=3)
    for format, file, cause in (
        ("pdf", build_pdf(""), "not the one"),
        ("pdf", None, "needs the file"),
        ("doc", scan, "one of"),
    ):
        with pytest.raises(longread.LongreadError, match=cause):
            longread.export(result_document, format, file)


@pytest.mark.slow
@needs_corpus
def test_real_files_render_as_before(reader_harness):
    for path in sorted([*(CORPUS_DIRECTORY / "awkward").glob("*.pdf"), *(CORPUS_DIRECTORY / "scans").glob("*.pdf")]):
        if (before := pymupdf.open(path)).needs_pass:
            continue
        _, _, width, height = before[0].rect
        line = RasterTextLine("Needlework", ((0, 0), (width / 2, 0), (width / 2, height / 40), (0, height / 40)))
        page = Page(1, width, height, "ok", blocks=(Block("text", None, line.text, lines=(line,)),))
        after = pymupdf.open(stream=reader_harness.export_document(Document("", "", (page,), Usage()), "pdf", path))
        matrix = pymupdf.Matrix(500 / width, 500 / width)
        assert after[0].get_pixmap(matrix=matrix).samples == before[0].get_pixmap(matrix=matrix).samples, path.name
        (actual,) = after[0].search_for("Needlework")
        middle = (actual.tl + actual.br) / 2 * after[0].rotation_matrix
        assert tuple(middle) == pytest.approx((width / 4, height / 80), abs=2), path.name
