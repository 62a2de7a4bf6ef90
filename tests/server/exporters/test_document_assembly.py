import pytest
from hypothesis import given
from hypothesis import strategies as st

from longread.common.result import Page
from longread.exporters.document_assembly import assemble_markdown
from longread_backends.layout.blocks import Block, TableCell, build_table_block
from longread_backends.layout.geometry import BoundingBox

UNFINISHED_SENTENCE = "A sentence that is long enough to be prose goes"
TOP = BoundingBox(10, 10, 90, 30)
BOTTOM = BoundingBox(10, 60, 90, 90)


def build_block(words, kind="text", box=TOP):
    return Block(kind, box, words)


def build_table(*lines, box):
    return build_table_block(
        box,
        tuple(
            TableCell(cell_text, row, column)
            for row, line in enumerate(lines)
            for column, cell_text in enumerate(line.split())
        ),
    )


def assemble_pages(*pages, numbers=None):
    numbered = zip(numbers or range(1, len(pages) + 1), pages, strict=True)
    return assemble_markdown([Page(number, 100, 100, "ok", blocks=tuple(blocks)) for number, blocks in numbered])


@pytest.mark.parametrize(
    ("end", "start", "separator"),
    [
        (UNFINISHED_SENTENCE, "on here.", " "),
        (UNFINISHED_SENTENCE + " to the", "Thames.", " "),
        ("这一段文字很长，到了这一页的末尾还没有结", "束。", ""),
        (UNFINISHED_SENTENCE + " 10-", "20 times.", ""),
        (UNFINISHED_SENTENCE + ".", "on here.", "\n\n"),
        (UNFINISHED_SENTENCE, "Another begins.", "\n\n"),
        ("Total", "net of tax", "\n\n"),
    ],
)
def test_paragraph_split_by_a_page_break_is_joined(end, start, separator):
    assert (
        assemble_pages(
            [build_block(end), build_block("7", "footer")], [build_block("Report", "header"), build_block(start)]
        )
        == end + separator + start
    )


def test_paragraph_is_joined_across_floats_hyphens_and_pages_but_not_across_a_skipped_page():
    pages = (
        [build_block(UNFINISHED_SENTENCE + " on-"), build_block("Note", "footnote")],
        [build_block("Fig", "caption"), build_block("ward " + UNFINISHED_SENTENCE)],
        [build_block("on.")],
    )
    assert assemble_pages(*pages) == f"{UNFINISHED_SENTENCE} onward {UNFINISHED_SENTENCE} on.\n\nNote\n\nFig"
    assert (
        assemble_pages([build_block(UNFINISHED_SENTENCE)], [build_block("on.")], numbers=[1, 3])
        == f"{UNFINISHED_SENTENCE}\n\non."
    )


@pytest.mark.parametrize(
    ("lower", "count", "length"),
    [
        (build_table("b 2", box=TOP), 1, 4),
        (build_table("Port Tons", "b 2", box=TOP), 1, 4),
        (build_table("a 1", box=TOP), 1, 4),
        (build_table("Town People", "b 2", box=TOP), 2, 7),
        (build_table("b 2 3", box=TOP), 2, 6),
        (build_table("b 2", box=BOTTOM), 2, 6),
    ],
)
def test_table_split_by_a_page_break_is_joined_with_one_header(lower, count, length):
    lines = assemble_pages([build_table("Port Tons", "a 1", box=BOTTOM)], [lower]).splitlines()
    assert (sum(line.startswith("| ---") for line in lines), len(lines)) == (count, length)


def test_running_headers_labelled_as_text_are_removed():
    def build_page_blocks(number):
        return [
            build_block("Report", box=BoundingBox(9, 2, 30, 5)),
            build_block("Body."),
            build_block(f"Page {number}", box=BoundingBox(9, 95, 30, 98)),
        ]

    assert assemble_pages(*map(build_page_blocks, (1, 2, 3))) == "Report\n\nBody.\n\nBody.\n\nBody."
    assert assemble_pages(*[[build_block("Due: 50.00", box=BoundingBox(9, 95, 30, 98))]] * 3).count("50.00") == 3


def test_repeated_price_rows_are_not_removed_as_a_header():
    pages = [build_table("Item Price", "Tea $2.00", box=BOTTOM)], [build_table("Item Price", "Tea $2.00", box=TOP)]
    assert (assemble_pages(*pages).count("Tea"), assemble_pages(*pages).count("Item")) == (2, 1)


BLOCKS = st.builds(
    build_block,
    st.sampled_from([UNFINISHED_SENTENCE, "on " + UNFINISHED_SENTENCE, "end."]),
    st.sampled_from(["text", "caption", "footnote"]),
)


@given(
    st.lists(
        st.lists(BLOCKS | st.sampled_from([build_table("x 1", box=BoundingBox(9, 9, 90, 90))]), max_size=3), max_size=5
    )
)
def test_no_word_is_lost_or_doubled(pages):
    words = [word for blocks in pages for block in blocks for word in block.text.split()]
    assert sorted(word for word in assemble_pages(*pages).split() if word not in ("|", "---")) == sorted(words)
