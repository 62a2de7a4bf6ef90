"""Parsing of DocTags, against docling and on malformed output."""

import re

import pytest
from docling_core.types.doc import DoclingDocument
from docling_core.types.doc.document import DocTagsDocument
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from longread.exporters.markdown import to_markdown

BOX = "<loc_50><loc_100><loc_450><loc_125>"


@pytest.fixture(scope="module")
def parse_doctags(granite_processor):
    tokenizer = granite_processor.tokenizer
    return lambda text: granite_processor.parse_output(tokenizer.encode(text, add_special_tokens=False).ids)


def parse_with_docling(text):
    tags = DocTagsDocument.from_doctags_and_image_pairs([text], [Image.new("RGB", (500, 500))])
    return DoclingDocument.load_from_doctags(tags)


def test_block_text_and_boxes_match_docling(parse_doctags):
    block_types = {"title": "title", "section_header_level_2": "heading", "text": "text", "formula": "formula"}
    block_types |= {"footnote": "footnote", "caption": "caption", "page_footer": "footer"}
    lines = (f"<{tag}><loc_{i}><loc_20><loc_300><loc_499>Größe {i} 页</{tag}>\n" for i, tag in enumerate(block_types))
    text = f"<doctag>{''.join(lines)}</doctag>"
    blocks = parse_doctags(text)
    items = parse_with_docling(text).texts
    assert [block.type for block in blocks] == list(block_types.values())
    assert [block.text for block in blocks] == [item.text for item in items]
    for block, item in zip(blocks, items, strict=True):
        assert [edge * 500 for edge in block.box] == pytest.approx(item.prov[0].bbox.as_tuple())


def test_table_cell_spans_match_docling(parse_doctags):
    rows = "<ched>a<lcel><ched>b<nl><ucel><xcel><fcel>c<nl><rhed>d<ecel><ucel><nl><fcel>e<fcel>f<fcel>g<nl>"
    text = f"<doctag><otsl>{BOX}{rows}</otsl>\n</doctag>"
    docling_cells = [cell for cell in parse_with_docling(text).tables[0].data.table_cells if cell.text]
    expected = [
        (cell.text, cell.start_row_offset_idx, cell.start_col_offset_idx, cell.row_span, cell.col_span)
        for cell in docling_cells
    ]
    actual_cells = [cell for cell in parse_doctags(text)[0].cells if cell.text]
    assert [(cell.text, cell.row, cell.column, cell.rows, cell.columns) for cell in actual_cells] == expected


@pytest.mark.parametrize(
    ("text", "expected_markdown"),
    [
        (f"<ordered_list><list_item>{BOX}a</list_item>\n<list_item>{BOX}b</list_item>\n</ordered_list>", "1. a\n2. b"),
        (f"<unordered_list><list_item>{BOX}• a</list_item>\n<list_item>{BOX}7) b</list_item>", "- a\n7) b"),
        (f"<checkbox_selected>{BOX}Yes</checkbox_selected>", "- [x] Yes"),
        (f"<code>{BOX}<_Python_>if a:\n  b</code>", "```python\nif a:\n  b\n```"),
        (f"<picture>{BOX}<bar_chart><caption>{BOX}Figure 1</caption></picture>", "Figure 1"),
        (f"<text>{BOX}never closed<text>{BOX}next", "never closed\n\nnext"),
        (f"<text>{BOX}write <text> and </text> round it</text>", "write &lt;text> and &lt;/text> round it"),
        (f"<otsl>{BOX}<fcel>a<fcel>b<nl><fcel>c", "| a | b |\n| --- | --- |\n| c |  |"),
        (f"<text>{BOX}whole</text>\n<text><loc_4><loc_", "whole"),
        (f"<list_item>{BOX}- 5 V</list_item><list_item>{BOX}o fim</list_item>", "- \\- 5 V\n- o fim"),
        (f"<ordered_list><list_item>{BOX}(c) third</list_item>", "- (c) third"),
        (f"<document_index>{BOX}<fcel>Aims<fcel>1<nl></document_index>\n", "| Aims | 1 |\n| --- | --- |"),
        (f"<inline>{BOX}<text>{BOX}a</text></inline>\n", "a"),
        ("no tags at all", "no tags at all"),
    ],
)
def test_valid_and_malformed_doctags_convert_to_markdown(parse_doctags, text, expected_markdown):
    assert to_markdown(parse_doctags(text)) == expected_markdown


ELEMENT_TAGS = [
    f"<{slash}{tag}>" for tag in ("text", "otsl", "code", "picture", "caption", "list_item") for slash in ("", "/")
]
LIST_AND_TABLE_TAGS = [
    "<ordered_list>",
    "</ordered_list>",
    "<fcel>",
    "<ecel>",
    "<lcel>",
    "<ucel>",
    "<xcel>",
    "<nl>",
    "<srow>",
]


@settings(max_examples=500)
@given(
    st.lists(
        st.sampled_from([*ELEMENT_TAGS, *LIST_AND_TABLE_TAGS, BOX, "<loc_999>", "\n", "WORD ", "WORD "]), max_size=25
    )
)
def test_arbitrary_output_parses_and_preserves_every_word(parse_doctags, parts):
    blocks = parse_doctags("".join(parts))
    assert len(re.findall("WORD", to_markdown(blocks))) == parts.count("WORD ")
    assert all(0 <= edge <= 1 for block in blocks for edge in block.box or ())
