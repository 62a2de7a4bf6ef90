"""Repair and parsing of DAN's layout tags."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longread_backends.models import load_processor
from longread_backends.models.dan.tags import READ_GRAMMAR, RIMES_GRAMMAR, DecodedSymbol, repair_tags


@pytest.mark.parametrize(
    ("grammar", "output_text", "expected_text", "expected_edit_count"),
    [
        (RIMES_GRAMMAR, "ⓢaⓈ b ⓑcⒷ", "ⓢaⓈ b ⓑcⒷ", 0),
        (RIMES_GRAMMAR, "ⓢaⓑbⓈc", "ⓢaⓈⓑbcⒷ", 3),
        (READ_GRAMMAR, "ⓟⓝ1ⓃⓢⓐaⒶⓑbⒷⓈⓅ", "ⓟⓝ1ⓃⓢⓐaⒶⓑbⒷⓈⓅ", 0),
        (READ_GRAMMAR, "ⓑbⓝ1", "ⓟⓢⓑbⒷⓈⓝ1ⓃⓅ", 6),
        (READ_GRAMMAR, "ⓟⓢⓐaⓑbⓢⓑcⒶⓟd", "ⓟⓢⓐaⒶⓑbⒷⓈⓢⓑcⒷⓈⓅⓟdⓅ", 8),
        (READ_GRAMMAR, "aⓅⓅ", "ⓟaⓅ", 2),
    ],
)
def test_repair_tags_balances_tags_and_counts_edits(grammar, output_text, expected_text, expected_edit_count):
    result = repair_tags([DecodedSymbol(character, 1) for character in output_text], grammar)
    assert "".join(symbol.text for symbol in result.symbols) == expected_text
    assert result.edit_count == expected_edit_count


@given(st.sampled_from([RIMES_GRAMMAR, READ_GRAMMAR]), st.text("abⓟⓅⓢⓈⓑⒷⓐⒶⓝⓃ"))
def test_repair_tags_preserves_text_and_is_idempotent(grammar, output_text):
    symbols = repair_tags(map(DecodedSymbol, output_text), grammar).symbols
    assert re.sub("[^ab]", "", "".join(symbol.text for symbol in symbols)) == re.sub("[^ab]", "", output_text)
    assert repair_tags(symbols, grammar) == (symbols, 0)


def test_regions_parse_to_blocks_with_mean_probability_as_confidence(tiny_dan_checkpoint):
    processor = load_processor(tiny_dan_checkpoint)
    token_ids = processor.tokenizer.encode("ⓢJo\nLyonⓈ\nⓑBon").ids
    blocks = processor.parse_output(token_ids, [0] * (len(token_ids) - 1) + [-99])
    assert [(block.region, block.text) for block in blocks] == [("sender", "Jo\nLyon"), ("body", "Bon")]
    assert [block.confidence for block in blocks] == pytest.approx([1, 2 / 3])
