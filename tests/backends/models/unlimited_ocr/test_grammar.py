"""Parsing of Unlimited-OCR's output, including malformed headers and tables."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import recordings
from longread.exporters.markdown import to_markdown
from longread_backends.layout.blocks import build_text_grid
from longread_backends.models.unlimited_ocr.grammar import parse_blocks
from tests.support import needs_recordings
from tests.support.headers import BLOCK_HEADER_TEMPLATES


def format_block(label, content="", box="100, 200, 900, 300"):
    return f"<|det|>{label} [{box}]<|/det|>{content}\n"


def summarize_blocks(text):
    """Parse `text` and return each block's (type, box in output coordinates, text)."""
    return [
        (block.type, block.box and tuple(round(edge * 999) for edge in block.box), block.text)
        for block in parse_blocks(text)
    ]


def test_page_output_converts_to_markdown():
    block_texts = [
        format_block("header", "Annual report"),
        format_block("aside_text", "Invented words", "20, 290, 40, 740"),
        format_block("title", "2.1 Results"),
        format_block(
            "text", r"As shown  \( [3, 4] \) , energy  \( E = mc^{2} \)  rose by \(12\%\) a year  \( ^{3} \) ."
        ),
        format_block("equation", "\\[\n\\mathbf {C} _ {K} \\tag {4.6}\n\\]"),
        format_block("list", "", "100, 400, 900, 490"),
        format_block("text", "- one", "100, 400, 900, 420"),
        format_block("text", "• within", "140, 430, 900, 450"),
        format_block("text", "2) two", "100, 460, 900, 480"),
        format_block("table", "<table><tr><td>a</td><td>b</td></tr><tr><td>1 &lt; 2</td><td></td></tr></table>"),
        format_block("image"),
        format_block("image_caption", "Figure 1: A\nchart"),
        format_block("text", "[Non-Text][Non-Text]"),
        format_block("new_label", "Kept"),
        format_block("page_number", "7"),
    ]
    assert to_markdown(parse_blocks("".join(block_texts))).split("\n\n") == [
        "### 2.1 Results",
        r"As shown [3, 4], energy $E = mc^{2}$ rose by $12\%$ a year$^{3}$.",
        r"$$\mathbf {C} _ {K} \tag {4.6}$$",
        "- one\n  - within\n2) two",
        "| a | b |\n| --- | --- |\n| 1 < 2 |  |",
        "Figure 1: A chart",
        "Kept",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|det|>text [1, 2， 3, 4]<|/det|>a", [("text", (1, 2, 3, 4), "a")]),
        ("<|det|>text [30, 4000, 10, 2]<|/det|>a", [("text", (10, 2, 30, 999), "a")]),
        ("<|det|>text [[1, 2, 3, 4]]<|/det|>a", [("text", (1, 2, 3, 4), "a")]),
        ("<|det|>text [1, 2, 3, 4]1999. a", [("list_item", (1, 2, 3, 4), "a")]),
        ("<|det|>title<|/det|>a", [("heading", None, "a")]),
        ("Seefooter [1, 2, 3, 4]<|/det|>a", [("text", None, "See"), ("footer", (1, 2, 3, 4), "a")]),
        ("a\n<|det|>text [768, 189,", [("text", None, "a")]),
        (" <|det|>text [1, 2, 3, 4]<|/det|>a", [("text", (1, 2, 3, 4), "a")]),
        ('"a"<|det|>text [1, 2, 3, 4]<|/det|>b', [("text", None, '"a"'), ("text", (1, 2, 3, 4), "b")]),
        ("<|det|>text [1, 2, 3 abc", [("text", None, "abc")]),
        ("<|det|>text [1, 2, 3, 4][12] a", [("text", (1, 2, 3, 4), "[12] a")]),
        ("<|det|>text [1, 2, 3, 4]<|/det|><table><tr><td>a</td></tr></table>", [("table", (1, 2, 3, 4), "a")]),
        ("<|det|>text\n[12] Smith", [("text", None, "[12] Smith")]),
        ("<|det|>\nHello [3] world", [("text", None, "Hello [3] world")]),
        ("<|det|>text [[1, 2], [3, 4]]<|/det|>a", [("text", (1, 2, 3, 4), "a")]),
        ("a\n<|det|>te", [("text", None, "a")]),
        ("<|det|>text [1, 2, 3, 4]<|/det|>two\nlines", [("text", (1, 2, 3, 4), "two\nlines")]),
    ],
)
def test_malformed_header_preserves_text(text, expected):
    assert summarize_blocks(text) == expected


@pytest.mark.parametrize(
    "content",
    [
        "<PAGE>",
        "<image>",
        "<script>",
        "<|det|>",
        "use <|/det|> so",
        "as `<|det|>text [1, 2, 3, 4]<|/det|>` is",
        "a<td>b",
        "Locate <|ref|>11-2=<|/ref|> in the image",
        "as `<|ref|>text<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>` is",
    ],
)
def test_literal_tags_in_page_text_are_not_parsed_as_markup(content):
    assert [block.text for block in parse_blocks(format_block("text", content) + format_block("text", "next"))] == [
        content,
        "next",
    ]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ('<tr><td rowspan="2">a</td><td>b</td></tr><tr><td>c</td></tr>', [["a", "b"], ["", "c"]]),
        ("<tr><td colspan=2>a</td></tr><tr><td>b<br>c</td><td>R&D</td></tr>", [["a", ""], ["b c", "R&D"]]),
        ('<tr><td colspan="2>a</td><td>b</td></tr>', [["a", "", "b"]]),
        ("<tr><td>a<td>x<y<tr><td>c", [["a", "x<y"], ["c", ""]]),
        ('<tr><td rowspan="2">a</td></tr><tr></tr><tr><td>b</td></tr>', [["a"], [""], ["b"]]),
        ('<tr><td rowspan="9999">a</td></tr>stray', [["a", ""], ["", "stray"]]),
        ('<tr><td>a</td><td rowspan="', [["a", ""]]),
    ],
)
def test_spanning_and_malformed_table_html_preserves_cell_text(rows, expected):
    (table,) = parse_blocks(format_block("table", "<table>" + rows).rstrip())
    assert build_text_grid(table.cells) == expected


OUTPUT_FRAGMENTS = [
    format_block(label)[:-1] for label in ("text", "table", "equation", "title", "list", "image", "algorithm")
]
OUTPUT_FRAGMENTS += [
    "\n",
    "\n<|det|>",
    "<|/det|>",
    " [1, 2",
    "]",
    "<tr>",
    "</tr>",
    "<td>",
    "</td>",
    '<td colspan="3" rowspan="2">',
]
OUTPUT_FRAGMENTS += ["<|ref|>", "\n<|ref|>", "<|/ref|>", "<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>"]
OUTPUT_FRAGMENTS += [r"\(", r"\)", r"\[", r"\]", "- ", " ", "<PAGE>", *["Ж"] * 8]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(OUTPUT_FRAGMENTS), max_size=25).map("".join))
def test_arbitrary_output_preserves_text_and_has_no_overlapping_cells(text):
    blocks = parse_blocks(text)
    assert sum(block.text.count("Ж") for block in blocks) == text.count("Ж")
    for cells in filter(None, (block.cells for block in blocks)):
        positions = [
            (cell.row + i, cell.column + j) for cell in cells for i in range(cell.rows) for j in range(cell.columns)
        ]
        assert len(positions) == len(set(positions))


@needs_recordings
@pytest.mark.parametrize("name", recordings.RECORDING_SOURCES)
def test_recorded_output_parses_and_preserves_every_word(name):
    for page in filter(None, recordings.read_transcript(name).split("<PAGE>")):
        blocks = parse_blocks(page)
        plain_text = re.sub(r"(<\|det\|>\w+|footer) \[.*?<\|/det\|>|</?t[adr][^>]*>", " ", page)
        assert re.findall(r"\w+", " ".join(f"{block.marker or ''} {block.text}" for block in blocks)) == re.findall(
            r"\w+", plain_text
        )
        assert len(blocks) == page.count("<|/det|>") - page.count("<|det|>list")
        assert all(block.box for block in blocks)


@pytest.mark.parametrize(
    ("content", "expected_markdown"),
    [
        (r"其中\(\alpha\)为", r"其中 $\alpha$ 为"),
        (r"5\(\times\)5 and \(a\)\(b\)", r"5 $\times$ 5 and $a$ $b$"),
        (r"by \(^{14}\mathrm{C}\), (\(n\))", r"by $^{14}\mathrm{C}$, ($n$)"),
    ],
)
def test_inline_math_is_separated_from_adjacent_words(content, expected_markdown):
    assert to_markdown(parse_blocks(format_block("text", content))) == expected_markdown


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<|ref|>title<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>\n# A\n\n", [("heading", (1, 2, 3, 4), "A")]),
        ("<|ref|>text<|/ref|><|det|>[1, 2, 3, 4]<|/det|># 1", [("text", (1, 2, 3, 4), "# 1")]),
        ("<|ref|>image<|/ref|><|det|>[[1, 2, 3, 4], [0, 5, 2, 9]]<|/det|>", [("figure", (0, 2, 3, 9), "")]),
        ("<|ref|>Total due: 5<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>\n", [("text", (1, 2, 3, 4), "Total due: 5")]),
        ("a\n<|ref|>text<|/ref|><|det|>[[1, 2", [("text", None, "a")]),
        ("a\n<|ref|>text<|/ref|><|det|>", [("text", None, "a")]),
        ("<|ref|>seal<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>\n", []),
        ("<|ref|>Table<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>\n", [("text", (1, 2, 3, 4), "Table")]),
        ("<|ref|>p < 0.05<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|> in all", [("text", (1, 2, 3, 4), "p < 0.05 in all")]),
        ("<|ref|>Total due<|/ref|><|det|>[[1, 2", [("text", None, "Total due")]),
        ("<|ref|>image<|/ref|><|det|>[[1, 2, 3, 4], [5, 6", [("figure", (1, 2, 3, 4), "")]),
        ("asub-title [1, 2, 3, 4]<|/det|>b", [("text", None, "a"), ("heading", (1, 2, 3, 4), "b")]),
        ("text<|/ref|><|det|>[[1, 2, 3, 4]]<|/det|>a", [("text", (1, 2, 3, 4), "a")]),
        ("a\n<|ref|>te", [("text", None, "a")]),
        ("<|det|> text  [ 1 , 2,3, 4 ] <|/det|>a", [("text", (1, 2, 3, 4), "a")]),
        ("<|det|>\ntext\n[1, 2,\n3, 4]\n<|/det|>a", [("text", (1, 2, 3, 4), "a")]),
        ("<|det|>sub-title [1, 2, 3, 4]<|/det|>a", [("heading", (1, 2, 3, 4), "a")]),
        ("<|det|>Page-Number[1, 2, 3, 4]<|/det|>7", [("footer", (1, 2, 3, 4), "7")]),
        ("<|det|>H2 [1, 2, 3, 4]<|/det|>a", [("text", (1, 2, 3, 4), "a")]),
    ],
)
def test_upstream_header_variants_leave_no_tags_in_text(text, expected):
    assert summarize_blocks(text) == expected


def test_sub_title_is_one_level_below_title():
    assert [block.level for block in parse_blocks(format_block("title", "A") + format_block("sub_title", "B"))] == [
        1,
        2,
    ]


LABEL_STRATEGY = st.from_regex(r"[A-Za-z_][A-Za-z0-9_-]{0,20}", fullmatch=True)


@given(st.lists(st.tuples(st.sampled_from(BLOCK_HEADER_TEMPLATES), LABEL_STRATEGY), max_size=5))
def test_any_label_in_any_header_variant_parses_to_block_with_box(headers):
    blocks = parse_blocks("".join(f"{template.format(label=label, top=2)}Ж\n" for template, label in headers))
    assert [(block.text, round(block.box.right * 999)) for block in blocks] == [("Ж", 30)] * len(headers)
