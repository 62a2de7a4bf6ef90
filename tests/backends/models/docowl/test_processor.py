"""Preprocessing, tokenization and prompts for DocOwl2."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor

from bench import REPOSITORY_ROOT
from longread_backends.models import load_processor
from longread_backends.models.docowl.image_processor import DocOwlImageProcessor
from longread_backends.models.processor import PromptMessage
from longread_backends.sampling.detokenizer import IncrementalDetokenizer
from tests.support.parity import create_noise_image


@pytest.mark.parametrize(
    ("size", "expected_grid"),
    [
        ((1240, 1754), (4, 3)),
        ((1920, 1080), (2, 4)),
        ((800, 800), (2, 2)),
        ((2000, 2000), (3, 3)),
        ((600, 2400), (4, 1)),
    ],
)
def test_tile_grid_matches_page_aspect_ratio(size, expected_grid):
    assert DocOwlImageProcessor(504).select_tile_grid(*size) == expected_grid


def test_tokenizer_matches_sentencepiece_and_streams_invalid_utf8(tiny_docowl_checkpoint):
    tokenizer = load_processor(tiny_docowl_checkpoint).tokenizer
    sentencepiece = SentencePieceProcessor(model_file=str(tiny_docowl_checkpoint.directory / "tokenizer.model"))
    sample_words = [*(REPOSITORY_ROOT / "LICENSE").read_text().split(" ")[:300], "é龘", "<s>", "<unk>"]

    @given(st.lists(st.sampled_from(sample_words), min_size=1))
    def assert_same_token_ids(words):
        text = "A " + " ".join(words)
        assert tokenizer.encode(f" {text}").ids == sentencepiece.encode(text)

    assert_same_token_ids()
    detokenizer = IncrementalDetokenizer(tokenizer)
    token_ids = [tokenizer.token_to_id(token) for token in ("<0x41>", "<0xFF>", "▁the", "▁the")]
    assert "".join(detokenizer.decode_token(token_id) or "" for token_id in token_ids).startswith("A\ufffd the")


def test_chat_prompt_numbers_pages_across_messages(tiny_docowl_checkpoint):
    processor = load_processor(tiny_docowl_checkpoint)
    images = processor.image_processor.preprocess_image(create_noise_image((40, 40)))
    messages = [
        PromptMessage("user", [*images, "Who?"]),
        PromptMessage("assistant", ["Me."]),
        PromptMessage("user", [*images, "And here?"]),
        PromptMessage("assistant", []),
    ]
    text = "".join(map(processor.tokenizer.id_to_token, processor.build_chat_prompt(messages)))
    text = re.sub("<0x(..)>", lambda match: chr(int(match[1], 16)), text.replace("<unk>" * 17, "#").replace("▁", " "))
    assert text == "<s> USER: <img 1># Who? ASSISTANT: Me.</s> USER: <img 2># And here? ASSISTANT:"
