"""Line alignment never loses or reorders a word, whatever lines were detected."""

from hypothesis import given
from hypothesis import strategies as st

from longread.documents.raster import LineExtent
from longread.exporters.line_alignment.line_breaking import break_text_into_lines
from longread.exporters.line_alignment.table_rows import align_table_rows

WORDS = st.lists(
    st.sampled_from(["a", "of", "Wisconsin", "1,284.50", "well-known", "日本語。", "שלום", "é"]),
    min_size=1,
    max_size=30,
)
GAP_EDGES = st.lists(st.floats(0.01, 0.99), max_size=12, unique=True).map(sorted)


@st.composite
def generate_line_extents(draw):
    extents = []
    for row in range(draw(st.integers(1, 8))):
        edges = draw(GAP_EDGES)
        gaps = tuple(zip(edges[::2], edges[1::2], strict=False))
        extents.append(LineExtent(complex(draw(st.floats(0, 1)), row), complex(draw(st.floats(0.001, 1))), 0.01j, gaps))
    return extents


@given(WORDS, generate_line_extents(), st.sampled_from(" \t"))
def test_line_breaking_keeps_all_text_and_splits_no_word(words, lines, separator):
    texts = break_text_into_lines(separator.join(words), lines)
    assert (len(texts), "".join(texts).replace(" ", "")) == (len(lines), "".join(words))
    assert " ".join(texts).split().count("Wisconsin") == words.count("Wisconsin")


@given(WORDS, generate_line_extents())
def test_table_alignment_keeps_every_row_and_every_line(texts, lines):
    parts = [*align_table_rows(texts, [[line] for line in lines], is_right_to_left=False)]
    assert "\t".join(text for text, _ in parts) == "\t".join(texts)
    assert sorted((extent.origin.imag for _, row_extents in parts for extent in row_extents)) == [*range(len(lines))]
