"""Our Markdown, as an independent CommonMark parser reads it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin

from longread.exporters.markdown import to_markdown
from longread_backends.layout.blocks import Block, TableCell

PARTS = [*"ab1 \n#*_`~|\\[]()<>!&;:.-+=^", "<b>", "<!--", "&lt;", "](x)", "1. ", "---", "```", "http://a.b", "[x] "]
TEXTS = st.lists(st.sampled_from(PARTS), min_size=1, max_size=8).map("".join).filter(str.strip)


def create_parser():
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).use(dollarmath_plugin, allow_digits=False)


def render_html(*blocks):
    return create_parser().render(to_markdown(blocks)).replace("\n", "")


@settings(max_examples=1000)
@given(TEXTS, st.sampled_from(["text", "title", "list_item", "table"]))
def test_document_text_is_never_parsed_as_markdown(text, kind):
    tokens = create_parser().parse(to_markdown([Block(kind, None, text, cells=(TableCell(text, 0, 0),))]))
    opened = [token.tag for token in tokens if token.nesting == 1]
    shapes = {"text": ["p"], "title": ["h1"], "list_item": ["ul", "li", "p"], "table": ["table", "thead", "tr", "th"]}
    assert opened == shapes[kind]
    (inline,) = (token for token in tokens if token.type == "inline")
    assert [(child.type, child.content) for child in inline.children] == [("text", " ".join(text.split()))]


@given(TEXTS)
def test_code_never_closes_its_fence(text):
    (token,) = create_parser().parse(to_markdown([Block("code", None, text, language="c")]))
    assert (token.type, token.info, token.content) == ("fence", "c", text + "\n")


@given(TEXTS)
def test_formula_is_one_math_block_and_holds_no_html_or_link_where_math_is_not_understood(text):
    markdown = to_markdown([Block("formula", None, text)])
    assert [token.type for token in create_parser().parse(markdown)] == ["math_block"]
    children = MarkdownIt("commonmark").parse(markdown)[1].children
    assert not {child.type for child in children} & {"html_inline", "link_open", "image"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("from $5 to $10", "from $5 to $10"),
        ("$HOME/$USER at 5$/kg or 7$/lb", "$HOME/$USER at 5$/kg or 7$/lb"),
        ("H$_{2}$$^{+}$O", 'H<span class="math inline">_{2}{}^{+}</span>O'),
        ("so $x_i^2$ holds", 'so <span class="math inline">x_i^2</span> holds'),
    ],
)
def test_inline_math_is_kept_and_prices_are_not_math(text, expected):
    assert render_html(Block("text", None, text)) == f"<p>{expected}</p>"


def test_lists_nest_and_keep_their_numbers():
    items = [("9.", 1), ("10.", 1), (None, 2), ("11.", 1)]
    actual = render_html(*(Block("list_item", None, "x", marker=marker, level=level) for marker, level in items))
    assert actual == '<ol start="9"><li>x</li><li>x<ul><li>x</li></ul></li><li>x</li></ol>'


def test_table_with_spans_is_html():
    cells = TableCell("<i>", 0, 0, columns=2, header=True), TableCell("a", 1, 0), TableCell("b", 1, 1)
    expected = '<table><tr><th colspan="2">&lt;i&gt;</th></tr><tr><td>a</td><td>b</td></tr></table>'
    assert render_html(Block("table", None, "cells", cells=cells)) == expected


def test_running_headers_are_omitted():
    assert render_html(Block("header", None, "7"), Block("heading", None, "Aims", level=1)) == "<h2>Aims</h2>"


def test_pipe_in_math_is_preserved():
    assert to_markdown([Block("formula", None, r"\begin{array}{c|c}")]) == r"$$\begin{array}{c|c}$$"
    assert '<span class="math inline">|x|</span>' in render_html(
        Block("table", None, "x", cells=(TableCell("$|x|$", 0, 0),))
    )
