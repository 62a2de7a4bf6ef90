"""Assertions on three tables of the corpus."""

from itertools import pairwise

import pymupdf

from bench import CORPUS_DIRECTORY
from longread_backends.layout.blocks import build_text_grid


def extract_tables(page):
    return [build_text_grid(block.cells) for block in page.blocks if block.cells]


def extract_table_rows(page):
    return [row for table in extract_tables(page) for row in table]


def assert_invoice_table(page):
    nonempty_cells = [[text for text in row if text] for row in extract_table_rows(page)]
    totals = {"SUBTOTAL": 100, "SALES TAX": 10, "TOTAL": 110, "PREVIOUS BALANCE": 500, "TOTAL DUE": 610}
    assert [label for label, amount in totals.items() if [label, f"${amount}.00"] not in nonempty_cells] == []
    rows_by_header = [dict(zip(*pair, strict=False)) for pair in pairwise(extract_table_rows(page))]
    item = {"QUANTITY": "1", "DESCRIPTION": "Test for 23 fields", "UNIT PRICE": "1", "TOTAL": "$100.00"}
    assert any(item.items() <= row.items() for row in rows_by_header)
    assert (page.status, ["", "PO-3333", "", "", "", ""] in extract_table_rows(page)) == ("ok", True)


def assert_warn_report_table(page):
    """Compare with the cells that PyMuPDF finds between the ruled lines."""
    with pymupdf.open(CORPUS_DIRECTORY / "digital/table-warn-report-multipage.pdf") as document:
        expected_rows = document[0].find_tables(use_layout=False)[0].extract()

    def extract_numbers(table):
        return [["".join(row[column].split()) for column in (0, 1, 2, 5)] for row in table if row[0][:1].isdigit()]

    assert (page.status, len(extract_numbers(expected_rows)), extract_numbers(extract_table_rows(page))) == (
        "ok",
        36,
        extract_numbers(expected_rows),
    )


def assert_nics_table(page):
    """Check the table's own row and column totals."""
    body = [row[1:] for row in extract_table_rows(page) if row[-1][:1].isdigit()]
    *states, totals = ([int("".join(filter(str.isdigit, text)) or 0) for text in row] for row in body)
    assert (page.status, len(states), len(totals)) == ("ok", 55, 24)
    assert [sum(state[:-1]) for state in states] == [state[-1] for state in states]
    assert list(map(sum, zip(*states, strict=True))) == totals
