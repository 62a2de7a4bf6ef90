"""Tests for the published metrics, on examples with known values."""

import pytest

from bench.accuracy import layout_metrics, published_metrics
from longread_backends.models.dan.tags import READ_GRAMMAR, RIMES_GRAMMAR, DecodedSymbol


def build_symbols(text, tag_probabilities=()):
    """Return a `DecodedSymbol` per character. Tags take `tag_probabilities` in order, and the default is 1."""
    probabilities = iter(tag_probabilities)
    return [DecodedSymbol(character, next(probabilities, 1) if "Ⓐ" <= character <= "ⓩ" else 1) for character in text]


def test_cer_and_wer_are_corpus_level_and_ignore_tags():
    assert published_metrics.compute_cer([("ⓑkitten  Ⓑ", "sitting"), ("a\n\nb", "a\nb")]) == pytest.approx(3 / 10)
    assert published_metrics.compute_cer([("abcd", "x")]) == 4
    assert published_metrics.compute_wer(
        [("Dear Sir, hello", "Dear sir, hello."), ("l'eau", "l'eau")]
    ) == pytest.approx(2 / 8)


def test_anls_uses_best_reference_and_scores_zero_from_distance_one_half():
    pairs = [(" New  york", ["NY", "new york"]), ("1984", ["1985"]), ("abcd", ["abxy"])]
    assert published_metrics.compute_anls(pairs) == pytest.approx((1 + 0.75 + 0) / 3)


def test_ned_is_mean_of_sample_similarities():
    assert published_metrics.compute_ned([("kitten", "sitting"), ("a", "a")]) == pytest.approx((4 / 7 + 1) / 2)


def test_nted_normalizes_by_node_count():
    """The reference has eight nodes: the body, a heading, a list, two items, and three text runs."""
    reference = "# T\n\n- a\n- b"
    assert published_metrics.compute_nted([(reference, reference)]) == 1
    assert published_metrics.compute_nted([("## T\n\n- a", reference)]) == pytest.approx(1 - 3 / 8)


@pytest.mark.parametrize(
    ("prediction", "reference", "grammar", "expected_loer"),
    [
        ("ⓢaⓈⓑbⒷ", "ⓢaⓈⓑbⒷ", RIMES_GRAMMAR, 0),
        ("ⓡaⓇⓑbⒷ", "ⓢaⓈⓑbⒷ", RIMES_GRAMMAR, 1 / 6),  # One tag differs, of three nodes and three edges.
        ("ⓑbⒷ", "ⓢaⓈⓑbⒷ", RIMES_GRAMMAR, 3 / 6),  # A node and its two edges are missing.
        ("ⓟⓝ1ⓃⓅ", "ⓟⓝ1ⓃⓅⓟⓝ2ⓃⓅ", READ_GRAMMAR, 3 / 10),  # A page, its number and their edge are missing.
    ],
)
def test_loer_is_graph_edit_distance_over_reference_size(prediction, reference, grammar, expected_loer):
    assert layout_metrics.compute_loer(
        [(build_symbols(prediction), build_symbols(reference))], grammar
    ) == pytest.approx(expected_loer)


def test_map_cer_ranks_by_tag_confidence_and_weights_by_reference_regions():
    """By confidence, the first body region is wrong, the second is exact, and the third has a CER of 25%.

    At the four thresholds below 25%, AP is 1/2 * 1/2. At the other six, both hits have an interpolated precision of
    2/3. The sender region is exact.
    """
    prediction = build_symbols("ⓑabcdⒷⓑzzzzⒷⓑefgxⒷⓢmeⓈ", [0.8, 0.8, 0.9, 0.9, 0.5, 0.5])
    body_average_precision = 0.4 * 1 / 4 + 0.6 * 2 / 3
    assert layout_metrics.compute_map_cer(
        [(prediction, build_symbols("ⓑabcdⒷⓑefghⒷⓢmeⓈ"))], RIMES_GRAMMAR
    ) == pytest.approx((2 * body_average_precision + 1) / 3)


def test_pper_is_repairs_per_predicted_tag():
    assert layout_metrics.compute_pper([build_symbols("ⓢaⓑbⓈⒷ"), build_symbols("ⓑcⒷ")], RIMES_GRAMMAR) == pytest.approx(
        2 / 6
    )
