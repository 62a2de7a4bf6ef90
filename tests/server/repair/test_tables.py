"""Validation and repair of tables: every number must end up in its own row and column."""

import pymupdf
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench import CORPUS_DIRECTORY
from longread_backends.layout.blocks import build_text_grid
from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.word_tables import build_table_cells, group_words_into_rows
from longread_backends.layout.words import Word
from tests.support import needs_corpus
from tests.support.colored_pages import format_doctags_block
from tests.support.tables import (
    assert_invoice_table,
    assert_nics_table,
    assert_warn_report_table,
    extract_table_rows,
    extract_tables,
)

TABLE_ROWS = [
    ["Port", "Ships", "Tons"],
    ["North Quay", "12", "3,400"],
    ["South Quay", "", "870"],
    ["Island", "56", "19.5"],
    ["Ferry", "7", "41"],
]
TABLE_BOX = (50, 80, 450, 660)


def build_table_pdf(rows, *, scanned=False):
    pdf = pymupdf.open()
    page = pdf.new_page(width=500, height=700)
    for row_index, row in enumerate(rows):
        for column_index, text in enumerate(row):
            page.insert_text((60 + 140 * column_index, 95 + 14 * row_index), text, fontsize=10)
    if scanned:
        pixmap = page.get_pixmap(dpi=150)
        pdf = pymupdf.open()
        page = pdf.new_page(width=500, height=700)
        page.insert_image(page.rect, pixmap=pixmap)
    return pdf.tobytes()


def format_otsl_table(rows, box=TABLE_BOX):
    row_outputs = ("".join(f"<fcel>{text}" if text else "<ecel>" for text in row) + "<nl>" for row in rows)
    return format_doctags_block("".join(row_outputs), box, "otsl")


def format_modified_table(**replacement_rows):
    """Return the output for `TABLE_ROWS`, with each row replaced whose first word is a key of `replacement_rows`."""
    return format_otsl_table([replacement_rows.get(row[0].split()[0], row) for row in TABLE_ROWS])


CELLS_AS_TEXT_BLOCKS = "".join(
    format_doctags_block(text, (58 + 140 * column, 86 + 14 * row, 150 + 140 * column, 98 + 14 * row))
    for column, texts in enumerate(zip(*TABLE_ROWS, strict=True))
    for row, text in enumerate(texts)
    if text
)
FAULTY_OUTPUTS = {
    "omitted table": "",
    "empty table": format_otsl_table([]),
    "wrong number": format_modified_table(Ferry=["Ferry", "7", "47"]),
    "shifted number": format_modified_table(South=["South Quay", "870", ""]),
    "swapped numbers": format_modified_table(North=["North Quay", "56", "3,400"], Island=["Island", "12", "19.5"]),
    "swapped labels": format_modified_table(North=["Island", "12", "3,400"], Island=["North Quay", "56", "19.5"]),
    "merged cells": format_modified_table(Ferry=["Ferry", "", "7 41"]),
    "omitted row": format_otsl_table(TABLE_ROWS[:-1]),
    "cells as text blocks": CELLS_AS_TEXT_BLOCKS,
}


@pytest.mark.parametrize("output", FAULTY_OUTPUTS.values(), ids=FAULTY_OUTPUTS)
def test_faulty_table_is_rebuilt_from_the_text_layer(reader_harness, output):
    (page,) = reader_harness.read_document(build_table_pdf(TABLE_ROWS), output, later_output="").pages
    assert (page.status, extract_tables(page)) == ("ok", [TABLE_ROWS])
    assert [block.source for block in page.blocks] == ["text_layer"]


@pytest.mark.parametrize(
    ("rows", "scanned"), [(TABLE_ROWS, False), ([TABLE_ROWS[1]] * 40, False), ([TABLE_ROWS[1]] * 40, True)]
)
def test_correct_table_is_kept_even_with_identical_rows(reader_harness, rows, scanned):
    (page,) = reader_harness.read_document(build_table_pdf(rows, scanned=scanned), format_otsl_table(rows)).pages
    assert (page.status, extract_tables(page), page.blocks[0].source) == ("ok", [rows], "model")
    assert len(reader_harness.requests) == 1


def test_merged_cells_are_detected_when_their_numbers_are_not_unique(reader_harness):
    rows = [["Bolts", "1", "5.00"], ["Nuts", "1", "5.00"]]
    output = format_otsl_table([rows[0], ["Nuts", "", "1 5.00"]])
    (page,) = reader_harness.read_document(build_table_pdf(rows), output, "").pages
    assert extract_tables(page) == [rows]


def test_sparse_columns_without_a_header_and_single_letter_cells_are_repaired(reader_harness):
    ledger_rows = [["Rent", "700", ""], ["Wages", "", "950"], ["Food", "81", ""], ["Refund", "", "12"]]
    (page,) = reader_harness.read_document(build_table_pdf(ledger_rows), "", "").pages
    assert extract_tables(page) == [ledger_rows]
    grade_rows = [["Name", "Grade"], ["First", "A"], ["Second", "F"]]
    output = format_otsl_table(grade_rows).replace("<fcel>F<", "<fcel>B<")
    (page,) = reader_harness.read_document(build_table_pdf(grade_rows), output, "").pages
    assert extract_tables(page) == [grade_rows]


def test_long_table_is_retried_in_crops_and_only_the_faulty_crop_falls_back(reader_harness):
    rows = [[f"Quay no. {index} east", str(1000 + index), str(7 * index)] for index in range(40)]

    def transcribe_crop(request):
        (text_layer,) = request.draft_text_layers
        crop_rows = [row for row in rows if row[0] in {line.text for line in text_layer}]
        relative_box = BoundingBox.enclosing_bbox(line.box for line in text_layer)
        box = [edge * side_length for edge, side_length in zip(relative_box, (500, 700) * 2, strict=True)]
        return format_otsl_table(crop_rows, box).replace("1039", "1093")

    document = reader_harness.read_document(build_table_pdf(rows), format_otsl_table([]), transcribe_crop)
    (page,) = document.pages
    assert (page.status, extract_table_rows(page)) == ("ok", rows)
    assert [block.source for block in page.blocks] == ["model", "text_layer"]
    assert (page.markdown.count("\n| ---"), len(page.markdown.splitlines())) == (1, 41)
    assert document.markdown == page.markdown


@needs_corpus
@pytest.mark.parametrize(
    ("name", "assert_table"),
    [
        ("digital/invoice-contoso.pdf", assert_invoice_table),
        ("digital/table-warn-report-multipage.pdf", assert_warn_report_table),
        ("digital/table-nics-dense.pdf", assert_nics_table),
        ("awkward/rotate-90-table.pdf", assert_nics_table),
    ],
)
def test_omitted_corpus_table_is_recovered(reader_harness, name, assert_table):
    assert_table(reader_harness.read_document(CORPUS_DIRECTORY / name, "", "", pages=1).pages[0])


@given(st.data())
def test_numeric_table_is_reconstructed_for_any_alignment_and_word_order(data):
    column_count = data.draw(st.integers(2, 8))
    cell_strategy = st.just("") | st.integers(0, 99999).map("{:,}".format)
    row_strategy = st.lists(cell_strategy, min_size=column_count - 1, max_size=column_count - 1)
    body_rows = data.draw(st.lists(row_strategy, min_size=1, max_size=12))
    rows = [["Head"] * column_count, *([f"Row{index}", *row] for index, row in enumerate(body_rows))]
    # Each column is aligned left (0), centered (0.5) or right (1).
    alignments = data.draw(st.lists(st.sampled_from([0, 0.5, 1]), min_size=column_count, max_size=column_count))
    words = []
    for row_index, row in enumerate(rows):
        for column_index, text in enumerate(row):
            if text:
                left = 0.1 * column_index + alignments[column_index] * (0.08 - 0.01 * len(text))
                top = 0.03 * row_index
                words.append(Word(text, BoundingBox(left, top, left + 0.01 * len(text), top + 0.02), len(words)))
    shuffled_words = data.draw(st.permutations(words))
    assert build_text_grid(build_table_cells(group_words_into_rows(shuffled_words, aspect_ratio=1))) == rows


def test_right_to_left_table_starts_at_the_right_column():
    table = [["נמל", "אניות", "טונות"], ["חיפה", "12", "3,400"], ["אילת", "", "870"]]
    words = [
        Word(text, BoundingBox(0.8 - 0.3 * column, 0.1 * row, 0.9 - 0.3 * column, 0.1 * row + 0.02), 3 * row + column)
        for row, texts in enumerate(table)
        for column, text in enumerate(texts)
        if text
    ]
    cells = build_table_cells(group_words_into_rows(words, 1))
    assert [cell.text for cell in cells] == [text for texts in table for text in texts]
