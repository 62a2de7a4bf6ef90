"""Which find_term_differences between a reference text and a generated text count as mismatches."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longread.validation.term_matching import TermCounts


def find_term_differences(reference_text, generated_text):
    """Return the missing terms and the extra terms of `generated_text`."""
    reference = TermCounts(reference_text)
    generated = TermCounts(generated_text)
    missing_terms = reference.find_terms_missing_from(generated)
    extra_terms = generated.find_terms_missing_from(reference)
    return sorted(missing_terms.elements()), sorted(extra_terms.elements())


@pytest.mark.parametrize(
    ("reference_text", "generated_text"),
    [
        ("eﬀec-\ntive well-\nknown", "Effective well-known"),
        ("0.5 and (1,2)", "0 . 5 and ( 1 , 2 )"),
        ("−3 to 10–12", "- 3 to 10 - 12"),
        ("M¨uller, 456th", "Müller 456 th"),
        ("98 452", "98452"),
        ("第３季度", "第 3 季 度"),
    ],
)
def test_equivalent_formatting_matches(reference_text, generated_text):
    assert find_term_differences(reference_text, generated_text) == ([], [])


@pytest.mark.parametrize(
    ("reference_text", "generated_text"),
    [
        ("1.5", "15"),
        ("-5", "5"),
        ("5 5 5", "5 5"),
        ("5", "15"),
        ("1234", "12\t34"),
        ("not paid", "paid"),
        ("(1,250)", "1,250"),
        ("12%", "12"),
    ],
)
def test_change_of_meaning_is_a_mismatch(reference_text, generated_text):
    assert find_term_differences(reference_text, generated_text) != ([], [])


@given(st.lists(st.integers(0, 3000), min_size=1, max_size=30), st.data())
def test_any_changed_number_is_a_mismatch(numbers, data):
    index = data.draw(st.integers(0, len(numbers) - 1))
    replacement = data.draw(st.integers(0, 3000))
    changed_numbers = [*numbers[:index], replacement, *numbers[index + 1 :]]
    is_match = find_term_differences(" ".join(map(str, numbers)), " ".join(map(str, changed_numbers))) == ([], [])
    assert is_match == (changed_numbers == numbers)
