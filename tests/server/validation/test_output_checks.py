"""Detection of repetition loops in a block's text."""

from hypothesis import given
from hypothesis import strategies as st

from longread.validation.output_checks import find_repetition_loop_indices
from longread_backends.layout.blocks import Block

CHARACTERS = st.characters(categories=["L", "Zs", "P"])


@given(st.text(CHARACTERS, max_size=30), st.text(CHARACTERS, min_size=1, max_size=80), st.text(CHARACTERS, max_size=9))
def test_repeated_phrase_is_detected_at_any_period_and_offset(prefix, phrase, suffix):
    assert [*find_repetition_loop_indices([Block("text", None, prefix + f"a{phrase}" * 16 + suffix)])] == [0]
