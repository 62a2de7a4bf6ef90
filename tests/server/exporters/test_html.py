"""HTML, as an independent parser reads it."""

import base64
import io

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from lxml import html
from PIL import Image

from longread.common.result import Document, Page, Usage
from longread.exporters.html import render_page_html, to_html
from longread_backends.layout.blocks import Block, TableCell, build_table_block
from tests.support.colored_pages import CORRECT_BLOCK_OUTPUTS, PARAGRAPH_BOXES, build_colored_pdf, format_doctags_block

MARKUP_FRAGMENTS = [*"<>&\"'${}^_\\ ax", "<script>", "</math>", "<img src=x onerror=a>", "&lt;", "&#x3C;", r"\text{", r"\href{", r"\style{", r"\unicode{", r"\color{", "\" onclick=\""]  # fmt: skip  # noqa: E501
MARKUP = st.lists(st.sampled_from(MARKUP_FRAGMENTS), max_size=12).map("".join)
ALLOWED_TAGS = {"div", "p", "h2", "ul", "li", "span", "pre", "code", "table", "tr", "td", "figure", "figcaption"}


def render_and_parse(*blocks):
    return html.fragment_fromstring(render_page_html(Page(1, 9, 9, "ok", blocks=blocks)), create_parent=True)


@given(MARKUP)
@example(r"$\text{<script>a</script>}\href{javascript:a}{b}\style{color:red}{c}$")
def test_document_text_is_never_parsed_as_html(text):
    kinds = "text", "list_item", "code", "formula", "figure"
    blocks = [Block(kind, None, text, marker=text, image=text) for kind in kinds]
    tree = render_and_parse(
        *blocks, Block("heading", None, text, level=1), build_table_block(None, (TableCell(text, 0, 0),))
    )
    assert all(element.tag in ALLOWED_TAGS or element.tag.startswith("m") for element in tree.iter())
    assert not {name for element in tree.iter() for name in element.attrib} & {
        "href",
        "src",
        "style",
        "onclick",
        "onerror",
    }
    assert [element.get("data-block") for element in tree.xpath("//*[@data-block]")] == [*"0123456"]
    assert tree.find("pre").text_content() == text


@pytest.mark.parametrize(
    "latex",
    [r"\frac{", r"\def\a{\a\a}\a", "{" * 5000, "x^{" * 250 + "}" * 250, rf"\text{{&#{'1' * 5000};}}"],
    ids=range(5),
)
def test_unconvertible_formula_is_shown_as_latex(latex):
    assert render_and_parse(Block("formula", None, latex)).findtext("div/code") == latex


def test_math_tables_and_lists_keep_their_structure():
    cells = TableCell("$x^{2}$", 0, 0, columns=2, header=True), TableCell("a", 1, 0), TableCell("$5 or $6", 1, 1)
    items = (
        Block("list_item", None, text, level=level, marker=marker)
        for text, level, marker in (("a", 1, "3."), ("b", 3, None), ("c", 1, "7)"))
    )
    tree = render_and_parse(Block("formula", None, r"\frac{\pi}{2}"), build_table_block(None, cells), *items)
    assert [element.text_content() for element in tree.find("div/math[@display='block']//mfrac")] == ["π", "2"]
    assert (tree.find(".//th[@colspan='2']//msup").text_content(), tree.findall(".//td")[1].text) == ("x2", "$5 or $6")
    assert [element.text_content() for element in tree.xpath("ul/li | ul/li/ul/li")] == ["3. a• b", "• b", "7) c"]


def test_html_lists_suspect_and_failed_pages():
    tree = html.fromstring(to_html(Document("", "", (Page(4, 0, 0, "failed", "It <b> broke."),), Usage())))
    assert tree.findtext(".//aside//li") == "Page 4 (failed): It <b> broke."


def test_figures_are_embedded_upright_and_nothing_is_fetched(reader_harness):
    file = build_colored_pdf(
        quarter_turns=1, edit_page=lambda page: page.draw_rect((60, 180, 260, 230), fill=(1, 1, 0), width=0)
    )
    document = reader_harness.read_document(
        file,
        CORRECT_BLOCK_OUTPUTS[0]
        + format_doctags_block("", (60, 180, 260, 230), "picture")
        + "".join(CORRECT_BLOCK_OUTPUTS[1:]),
    )
    tree = html.fromstring(reader_harness.export_document(document, "html", file))
    (source,) = tree.xpath("//@src | //@href")
    image = Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))
    assert (image.width / image.height, image.getpixel((50, 50))) == (pytest.approx(4, 0.05), (255, 255, 0))
    assert (document.pages[0].rotation, len(tree.findall(".//p"))) == (90, len(PARAGRAPH_BOXES))


@pytest.mark.parametrize("nest", [r"\frac{1}{%s}", r"\sqrt %s", r"\left(%s\right)"])
@pytest.mark.parametrize(("depth", "is_mathml"), [(20, True), (120, False)])
def test_formula_nesting_has_a_limit_below_pythons_recursion_limit(nest, depth, is_mathml):
    latex = "x"
    for _ in range(depth):
        latex = nest % latex
    tree = render_and_parse(Block("formula", None, latex))
    assert (tree.find("div/math") is not None, tree.findtext("div/code") == latex) == (is_mathml, not is_mathml)
