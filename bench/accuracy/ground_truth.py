"""Load the ground truth of the corpus's documents, from each data set's own format."""

import html
import json
import re
from collections import defaultdict
from functools import cache
from typing import NamedTuple
from xml.etree import ElementTree

import pymupdf
from markdown_it import MarkdownIt

from bench import CORPUS_DIRECTORY

_NON_BODY_CATEGORIES = ("header", "footer", "page_number", "abandon", "figure")


class GroundTruth(NamedTuple):
    """The reference text and tables of a document. Either list may be empty."""

    paragraphs: list[str]  # In reading order.
    tables: list[str]  # Each is an HTML <table>.
    is_body_only: bool = False  # The annotation omits running headers and footers.


def load_ground_truth(sample):
    """Return the `GroundTruth` of a `CorpusSample`. It is empty for a category that has none."""
    path = CORPUS_DIRECTORY / sample.name
    match sample.category:
        case "omnidocbench":
            return _load_omnidocbench_page(path)
        case "docling":
            html_text = MarkdownIt().enable("table").render(_read_text(path.with_suffix(".md")))
            fragments = re.split(r"</(?:p|li|h\d|table|pre)>", html_text)
            return GroundTruth(
                list(map(_strip_html, fragments)), re.findall(r"(?s)<table>.*?</table>", html_text), is_body_only=True
            )
        case "sroie":
            return GroundTruth(
                [line.split(",", 8)[-1] for line in _read_text(path.with_suffix(".csv")).splitlines()], []
            )
        case "handwriting" | "typewritten" | "text":
            return GroundTruth(_read_text(path.with_suffix(".txt")).splitlines(), [])
        case "icdar2013-tables":
            regions = ElementTree.parse(path.with_name(f"{path.stem}-str.xml")).iter("region")
            return GroundTruth([], list(map(_convert_icdar_table, regions)))
    return GroundTruth([], [])


@cache
def extract_reference_text(path, page_number, *, include_invisible=False):
    """Return a page's text layer as PyMuPDF extracts it, with a line break after each line.

    Unless `include_invisible` is set, a line whose box renders as a single color is omitted.
    """
    with pymupdf.open(path) as document:
        page = document[page_number - 1]
        display_list = page.get_displaylist()
        blocks = page.get_text("dict", flags=pymupdf.TEXTFLAGS_TEXT)["blocks"]
        line_texts = []
        for line in (line for block in blocks for line in block["lines"]):
            box = pymupdf.Rect(line["bbox"]) * page.rotation_matrix
            if include_invisible or not display_list.get_pixmap(clip=box).is_unicolor:
                line_texts.append("".join(span["text"] for span in line["spans"]) + "\n")
        return "".join(line_texts)


def _read_text(path):
    return path.read_text(encoding="utf-8")


def _strip_html(html_text):
    return html.unescape(re.sub(r"(?s)<!--.*?-->|<[^<>]+>", " ", html_text))


def _load_omnidocbench_page(path):
    """Return the `GroundTruth` of the image at `path`, from the annotations.json in its directory."""
    pages = json.loads(_read_text(path.with_name("annotations.json")))
    (page,) = (page for page in pages if page["page_info"]["image_path"] == path.name)
    items = [item for item in page["layout_dets"] if item["category_type"] not in _NON_BODY_CATEGORIES]
    items.sort(key=lambda item: item["order"] or 0)
    texts = [
        _strip_html(item["html"]) if "html" in item else item.get("text") or item.get("latex", "") for item in items
    ]
    return GroundTruth(texts, [item["html"] for item in items if "html" in item], is_body_only=True)


def _convert_icdar_table(region):
    """Convert an ICDAR 2013 <region> element to an HTML table, adding the empty cells that the format omits."""
    cells = {}
    occupied_positions = set()
    for cell in region.iter("cell"):
        top = int(cell.get("start-row"))
        left = int(cell.get("start-col"))
        bottom = int(cell.get("end-row", top))
        right = int(cell.get("end-col", left))
        text = html.escape(" ".join((cell.findtext("content") or "").split()))
        cells[top, left] = f'<td rowspan="{bottom - top + 1}" colspan="{right - left + 1}">{text}</td>'
        occupied_positions |= {(row, column) for row in range(top, bottom + 1) for column in range(left, right + 1)}
    rows = defaultdict(str)
    for row in sorted({row for row, _ in occupied_positions}):
        for column in sorted({column for _, column in occupied_positions}):
            rows[row] += cells.get((row, column), "" if (row, column) in occupied_positions else "<td></td>")
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows.values()) + "</table>"
