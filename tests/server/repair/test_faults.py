"""Detection and repair of each kind of faulty output, through the reader with real workers and a scripted backend."""

import base64
import io
import re

import pymupdf
import pytest
from PIL import Image

from bench import CORPUS_DIRECTORY
from longread.exporters.json import to_json
from longread.exporters.text import to_text
from longread.repair.planning import MAX_REPAIR_REQUESTS_PER_PAGE
from longread_backends.protocol.errors import BackendError
from tests.support import needs_corpus
from tests.support.colored_pages import (
    CORRECT_BLOCK_OUTPUTS,
    EXPECTED_MARKDOWN,
    PARAGRAPH_BOXES,
    PARAGRAPH_TEXTS,
    build_colored_pdf,
    format_doctags_block,
    transcribe_by_color,
)

FIRST_BLOCK, SECOND_BLOCK, THIRD_BLOCK = CORRECT_BLOCK_OUTPUTS
CORRECT_OUTPUT = "".join(CORRECT_BLOCK_OUTPUTS)


def replace_second_block(text, label="text"):
    """Return the correct output, except that the second block has `text` and `label`."""
    return FIRST_BLOCK + format_doctags_block(text, PARAGRAPH_BOXES[1], label) + THIRD_BLOCK


SHIFTED_DUPLICATES = "".join(
    format_doctags_block(PARAGRAPH_TEXTS[0], (60, top, 395, top + 53)) for top in range(150, 640, 60)
)
FAULTY_OUTPUTS = {
    "early stop": FIRST_BLOCK,
    "omitted paragraph": FIRST_BLOCK + THIRD_BLOCK,
    "empty output": "",
    "full-page figure": format_doctags_block("", (0, 0, 500, 700), "picture"),
    "aborted loop with shifting boxes": (FIRST_BLOCK + SHIFTED_DUPLICATES, "loop"),
    "aborted counting loop": (
        FIRST_BLOCK + format_doctags_block(" ".join(f"({number})" for number in range(99)), PARAGRAPH_BOXES[1]),
        "loop",
    ),
    "finite phrase loop": replace_second_block("and the rest of " * 20),
    "finite counting loop": replace_second_block(" ".join(map(str, range(99)))),
    "token limit": (FIRST_BLOCK + SECOND_BLOCK[:-40], "length"),
    "empty table": replace_second_block("", "otsl"),
    "paragraph labeled as figure": replace_second_block("", "picture"),
    "paragraph labeled as formula": replace_second_block("x", "formula"),
    "omitted lines": replace_second_block("Repairs to the"),
}
TEXT_SUBSTITUTIONS = {
    "digit": ("1,284", "1,234"),
    "decimal point": ("37.5", "375"),
    "separator": ("1,284", "1.284"),
    "sign": ("37.5", "-37.5"),
    "unit": ("37.5", "37.5%"),
    "word": ("northern", "southern"),
}
FAST_SCAN_CASES = ("empty output", "aborted counting loop")  # Line detection takes a second, so the others are slow.

parametrize_faults = pytest.mark.parametrize("output", FAULTY_OUTPUTS.values(), ids=FAULTY_OUTPUTS)
parametrize_scan_faults = pytest.mark.parametrize(
    "output",
    [
        pytest.param(output, id=name, marks=[] if name in FAST_SCAN_CASES else [pytest.mark.slow])
        for name, output in FAULTY_OUTPUTS.items()
    ],
)
parametrize_scanned = pytest.mark.parametrize("scanned", [False, True], ids=["digital", "scan"])


def list_block_sources(page):
    return [block.source for block in page.blocks]


@parametrize_scanned
def test_correct_page_takes_one_request_and_lists_its_checks(reader_harness, scanned):
    (page,) = reader_harness.read_document(build_colored_pdf(scanned=scanned)).pages
    assert (page.status, page.markdown, len(reader_harness.requests)) == ("ok", EXPECTED_MARKDOWN, 1)
    assert ("ink" in page.checked, "text_layer" in page.checked) == (True, not scanned)
    assert [block.confidence for block in page.blocks] == [0.99 if scanned else 0.995] * 3
    assert bool(reader_harness.requests[0].sampling_params.token_bans) != scanned


def assert_repaired_by_retry(harness, output, *, scanned):
    document = harness.read_document(build_colored_pdf(scanned=scanned), output)
    (page,) = document.pages
    assert (page.status, page.markdown, list_block_sources(page)) == ("ok", EXPECTED_MARKDOWN, ["model"] * 3)
    assert [block.box for block in page.blocks] == [pytest.approx(box, abs=22) for box in PARAGRAPH_BOXES]
    assert 1 <= document.usage.repair_requests == len(harness.requests) - 1


@parametrize_faults
def test_fault_on_a_digital_page_is_repaired_by_retry(reader_harness, output):
    assert_repaired_by_retry(reader_harness, output, scanned=False)


@parametrize_scan_faults
def test_fault_on_a_scan_is_repaired_by_retry(reader_harness, output):
    assert_repaired_by_retry(reader_harness, output, scanned=True)


@parametrize_faults
def test_failed_retry_falls_back_to_the_text_layer(reader_harness, output):
    (page,) = reader_harness.read_document(build_colored_pdf(), output, later_output="").pages
    assert (page.status, page.markdown) == ("ok", EXPECTED_MARKDOWN)
    assert "text_layer" in list_block_sources(page)


@parametrize_scan_faults
def test_failed_retry_on_a_scan_stays_suspect_within_the_request_budget(reader_harness, output):
    (page,) = reader_harness.read_document(build_colored_pdf(scanned=True), output, later_output="").pages
    assert page.status == "suspect"
    assert page.confidence < 0.8
    assert len(reader_harness.requests) <= 1 + MAX_REPAIR_REQUESTS_PER_PAGE
    assert "(from x=" in page.reason
    assert (PARAGRAPH_TEXTS[0] in page.markdown) == (PARAGRAPH_TEXTS[0] in str(output))


@pytest.mark.parametrize("substitution", TEXT_SUBSTITUTIONS.values(), ids=TEXT_SUBSTITUTIONS)
def test_retry_that_mismatches_the_text_layer_is_corrected(reader_harness, substitution):
    def transcribe_with_error(request):
        return transcribe_by_color(request)[0].replace(*substitution)

    (page,) = reader_harness.read_document(build_colored_pdf(), "", transcribe_with_error).pages
    assert (page.status, page.markdown) == ("ok", EXPECTED_MARKDOWN)
    assert len(reader_harness.requests) > 1
    (page,) = reader_harness.read_document(build_colored_pdf(), transcribe_with_error, transcribe_with_error).pages
    (copied_text,) = (block.text for block in page.blocks if block.source == "text_layer")
    assert (page.status, page.markdown) == ("ok", EXPECTED_MARKDOWN)
    assert substitution[0] in copied_text
    assert len(copied_text) < 50


def test_minor_mismatch_replaces_one_line_without_a_retry(reader_harness):
    (page,) = reader_harness.read_document(build_colored_pdf(), CORRECT_OUTPUT.replace("northern", "southern")).pages
    assert (page.status, page.markdown, len(reader_harness.requests)) == ("ok", EXPECTED_MARKDOWN, 1)
    assert list_block_sources(page) == ["model", "text_layer", "model", "model"]


@parametrize_scanned
@pytest.mark.parametrize(
    "extra_block",
    [
        format_doctags_block("Page 7 of 12, printed in 2019", (60, 650, 300, 665)),
        format_doctags_block("x^2", (60, 650, 300, 665), "formula"),
        THIRD_BLOCK.replace("say.", "say"),
    ],
)
def test_block_over_background_or_duplicate_is_removed_without_a_retry(reader_harness, scanned, extra_block):
    (page,) = reader_harness.read_document(build_colored_pdf(scanned=scanned), CORRECT_OUTPUT + extra_block).pages
    assert (page.status, page.markdown, len(reader_harness.requests)) == ("ok", EXPECTED_MARKDOWN, 1)


@parametrize_scanned
def test_low_confidence_output_passes_only_with_a_text_layer(reader_harness, scanned):
    (page,) = reader_harness.read_document(build_colored_pdf(scanned=scanned), logprob=-0.7).pages
    assert (page.status, page.markdown) == ("suspect" if scanned else "ok", EXPECTED_MARKDOWN)


def test_shorter_retry_with_equally_low_confidence_is_rejected(reader_harness):
    def transcribe_without_last_words(request):
        output, finish_reason = transcribe_by_color(request)
        return re.sub(r"( \S+){3}</text>", "</text>", output), finish_reason

    pdf = build_colored_pdf(scanned=True)
    (page,) = reader_harness.read_document(pdf, CORRECT_OUTPUT, transcribe_without_last_words, logprob=-1).pages
    assert (page.status, page.markdown) == ("suspect", EXPECTED_MARKDOWN)
    assert len(reader_harness.requests) > 1


def test_fluent_hallucination_on_a_scan_is_detected_by_ocr_samples(reader_harness):
    output = "".join(
        format_doctags_block("Quite another tale, told at much the same length. " * 3, box) for box in PARAGRAPH_BOXES
    )
    (page,) = reader_harness.read_document(build_colored_pdf(scanned=True), output, later_output="").pages
    assert page.status == "suspect"
    assert "Samples of the page disagree" in page.reason
    assert "samples" in page.checked


@parametrize_scanned
def test_misordered_blocks_are_sorted_without_a_retry(reader_harness, scanned):
    output = FIRST_BLOCK + THIRD_BLOCK + SECOND_BLOCK
    (page,) = reader_harness.read_document(build_colored_pdf(scanned=scanned), output).pages
    assert (page.status, page.markdown, len(reader_harness.requests)) == ("ok", EXPECTED_MARKDOWN, 1)


@pytest.mark.parametrize("error", [BackendError("The engine died."), KeyError("an internal error")])
def test_exception_during_repair_keeps_the_first_output(reader_harness, error):
    def raise_error(_):
        raise error

    (page,) = reader_harness.read_document(build_colored_pdf(scanned=True), FIRST_BLOCK, raise_error).pages
    assert (page.status, page.markdown) == ("suspect", PARAGRAPH_TEXTS[0])


def test_omitted_raster_text_on_a_digital_page_is_detected(reader_harness):
    def rasterize_third_paragraph(page):
        pixmap = page.get_pixmap(clip=(50, 480, 410, 550), dpi=200)
        page.add_redact_annot((50, 480, 410, 550))
        page.apply_redactions()
        page.insert_image((50, 480, 410, 550), pixmap=pixmap)

    pdf = build_colored_pdf(edit_page=rasterize_third_paragraph)
    (page,) = reader_harness.read_document(pdf, FIRST_BLOCK + SECOND_BLOCK).pages
    assert (page.status, page.markdown) == ("ok", EXPECTED_MARKDOWN)
    assert "text_layer" in page.checked
    (page,) = reader_harness.read_document(pdf, FIRST_BLOCK + SECOND_BLOCK, later_output="").pages
    assert page.status == "suspect"


def cover_with_black_box(page):
    page.draw_rect(page.search_for("1,284")[0] + (-1, 2, 1, -2), fill=0)


def add_white_text_under_rule(page):
    page.draw_line((60, 196), (400, 196))
    page.insert_text((60, 200), "1,284", color=1, overlay=False)


def cover_with_other_number(page):
    box = page.search_for("1,284")[0]
    page.draw_rect(box, color=None, fill=1)
    page.insert_text((box.x0, box.y1 - 4.3), "9,999", fontsize=14, fontname="hebo")


def cover_with_redaction_label(page):
    box = page.search_for("1,284")[0]
    page.draw_rect(box, color=None, fill=1)
    page.insert_text((box.x0, box.y1 - 6), "(b) (6) (b) (6)", fontsize=6, color=(0.8, 0, 0))


def cover_with_image(page):
    page.insert_image(
        page.search_for("1,284")[0], pixmap=page.get_pixmap(clip=PARAGRAPH_BOXES[2]), keep_proportion=False
    )


@pytest.mark.parametrize(
    ("edit_page", "visible_count"),
    [
        (cover_with_black_box, 0),
        (cover_with_other_number, 0),
        (cover_with_redaction_label, 0),
        (lambda page: page.insert_text((70, 200), "1,284", fontsize=0.5), 1),
        (cover_with_image, 0),
        (lambda page: page.add_rect_annot(page.search_for("1,284")[0]).update(fill_color=(0, 0, 0)), 0),
        (add_white_text_under_rule, 1),
        (lambda page: page.insert_text((70, 101), "1,284", color=1, overlay=False), 1),
        (lambda page: page.insert_text((70, 101), "1,284", render_mode=3), 1),
        (lambda page: page.insert_text((520, 200), "1,284"), 1),
    ],
)
def test_fallback_never_copies_invisible_text(reader_harness, edit_page, visible_count):
    """Each `edit_page` hides the page's "1,284" or adds a hidden copy, which leaves `visible_count` occurrences."""
    document = reader_harness.read_document(build_colored_pdf(edit_page=edit_page), "", "")
    assert "ships had come in" in document.markdown
    assert ("9,999" in document.markdown) == (edit_page is cover_with_other_number)
    assert len(re.findall("[248]+", document.markdown)) == visible_count
    assert "284" not in str(document.pages[0].reason)


def test_fallback_preserves_ranges_superscripts_and_comb_fields(reader_harness):
    def add_text(page):
        page.insert_htmlbox((60, 180, 400, 240), "From 2019-<br>2021 it grew 10<sup>6</sup> times in Anglo-<br>Saxon")
        for index, letter in enumerate("NAME"):
            page.insert_text((60 + 20 * index, 400), letter)

    markdown = reader_harness.read_document(build_colored_pdf(edit_page=add_text), CORRECT_OUTPUT, "").markdown
    assert "From 2019-2021 it grew 10$^{6}$ times in Anglo-Saxon" in markdown
    assert "NAME" in "".join(markdown.split())


@needs_corpus
def test_fallback_emits_right_to_left_ligatures_and_dates_in_logical_order(reader_harness):
    markdown = reader_harness.read_document(CORPUS_DIRECTORY / "truth/docling/persian-form.pdf", "", "").markdown
    assert ("شرکت بورس کالای ايران" in markdown, "1403/09/19" in markdown) == (True, True)


def test_numbers_swapped_between_paragraphs_are_repaired(reader_harness):
    output = FIRST_BLOCK.replace("1,284", "37.5") + SECOND_BLOCK.replace("37.5", "1,284") + THIRD_BLOCK
    assert reader_harness.read_document(build_colored_pdf(), output).markdown == EXPECTED_MARKDOWN


@parametrize_scanned
@pytest.mark.parametrize(
    "second_block",
    [
        format_doctags_block(PARAGRAPH_TEXTS[1], PARAGRAPH_BOXES[1], "page_footer"),
        f"<text>{PARAGRAPH_TEXTS[1]}</text>\n",
    ],
)
def test_paragraph_with_wrong_label_or_no_box_appears_exactly_once(reader_harness, scanned, second_block):
    output = FIRST_BLOCK + second_block + THIRD_BLOCK
    assert reader_harness.read_document(build_colored_pdf(scanned=scanned), output).markdown == EXPECTED_MARKDOWN


def test_hidden_ocr_text_layer_never_replaces_model_output(reader_harness):
    pdf = pymupdf.open(stream=build_colored_pdf(scanned=True))
    for text, box in zip(PARAGRAPH_TEXTS, PARAGRAPH_BOXES, strict=True):
        pdf[0].insert_textbox((*box[:3], box[3] + 30), text.replace("o", "0"), fontsize=14, render_mode=3)
    (page,) = reader_harness.read_document(pdf.tobytes()).pages
    assert (page.status, page.markdown) == ("ok", EXPECTED_MARKDOWN)
    assert "text_layer" not in page.checked
    assert reader_harness.read_document(pdf.tobytes(), "", "").markdown == ""


def test_fallback_copies_markup_on_the_page_as_literal_text(reader_harness):
    markup_text = "<PAGE> <image> </text> <script>"
    pdf = build_colored_pdf(edit_page=lambda page: page.insert_text((60, 200), markup_text))
    document = reader_harness.read_document(pdf, CORRECT_OUTPUT)
    assert markup_text in to_text(document)
    assert markup_text in to_json(document)
    assert markup_text.replace("<", "&lt;") in document.markdown


@pytest.mark.parametrize("embed_figures", [False, True])
def test_figure_keeps_its_labels_and_is_embedded_on_request(reader_harness, embed_figures):
    def draw_chart(page):
        page.draw_rect((100, 160, 300, 260), color=None, fill=(1, 0.5, 0))
        page.insert_text((110, 250), "Tons 2026")

    output = FIRST_BLOCK + format_doctags_block("", (100, 160, 300, 260), "picture") + SECOND_BLOCK + THIRD_BLOCK
    document = reader_harness.read_document(build_colored_pdf(edit_page=draw_chart), output, figures=embed_figures)
    figure = document.pages[0].blocks[1]
    assert (figure.type, figure.text, figure.source) == ("figure", "Tons 2026", "text_layer")
    assert len(reader_harness.requests) == 1
    assert (f"![Figure]({figure.image})" in document.markdown) == embed_figures == (figure.image is not None)
    if embed_figures:
        image = Image.open(io.BytesIO(base64.b64decode(figure.image.split(",")[1])))
        assert round(image.width / image.height) == 2
        assert image.getpixel((300, 50)) == pytest.approx((255, 127, 0), abs=2)
