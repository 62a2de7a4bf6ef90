"""Splitting of streamed output into segments, with block confidences and decoding warnings."""

import pytest

from longread.pipeline.output_parser import OutputParser
from longread_backends.protocol.generation import FinishInfo, GenerationChunk
from tests.support.headers import BLOCK_HEADER_TEMPLATES

BLOCK_HEADER = "<|det|>text [1, 2, 3, 4]<|/det|>"  # Abbreviated as "@" in the cases below.


@pytest.mark.parametrize(
    ("output", "expected_texts"),
    [
        ("<PAGE>@a\n<PAGE>@龘", [["a"], ["龘"]]),
        ("@a\n<PAGE>@b", [["a"], ["b"]]),
        ("<PAGE>\n@a.<PAGE>@b\n<PAGE>\n", [["a."], ["b"], []]),
        ("<PAGE><PAGE>@a\n<PAGE>\n<PAGE>text [1, 2, 3, 4]<|/det|>b", [[], ["a"], [], ["b"]]),
        ("<PAGE>@<PAGE>\n@a <PAGE> b\n@<PAGE>", [["<PAGE>", "a <PAGE> b", "<PAGE>"]]),
    ],
)
def test_output_is_split_at_page_markers_but_not_at_literal_ones(unlimited_processor, output, expected_texts):
    parser = OutputParser(unlimited_processor, page_count=2)
    token_ids = unlimited_processor.tokenizer.encode(output.replace("@", BLOCK_HEADER)).ids
    chunks = [
        *(GenerationChunk((token_id,), (0,)) for token_id in token_ids),
        GenerationChunk((1,), (0,), FinishInfo("stop", 1, 1)),
    ]
    segments = [segment for chunk in chunks for segment in parser.parse_chunk(chunk)]
    assert [[block.text for block in segment.blocks] for segment in segments] == expected_texts


def test_each_block_has_its_own_confidence_and_decoding_warning(unlimited_processor):
    parser = OutputParser(unlimited_processor, page_count=1)
    segments = []
    for index, body in enumerate(["one two\n", "three four\n", "five"]):
        header = f"<|det|>text [{index}, 2, 30, 40]<|/det|>"
        body_forced_indices = (1,) if index == 1 else ()
        for text, logprob, forced_indices in ((header, -9, (3,)), (body, -index, body_forced_indices)):
            token_ids = tuple(unlimited_processor.tokenizer.encode(text, add_special_tokens=False).ids)
            finish_info = FinishInfo("length", 1, 1) if text == "five" else None
            chunk = GenerationChunk(token_ids, (logprob,) * len(token_ids), finish_info, forced_indices)
            segments += parser.parse_chunk(chunk)
    (segment,) = segments
    assert [round(block.confidence, 2) for block in segment.blocks] == [1, 0.37, 0.14]
    warning_subjects = {block.text: warning.split()[1] for block, warning in segment.decoding_warnings.items()}
    assert warning_subjects == {"three four": "rule", "five": "model"}


@pytest.mark.parametrize("header_template", BLOCK_HEADER_TEMPLATES)
def test_every_header_format_splits_pages_and_gives_block_confidences(unlimited_processor, header_template):
    parser = OutputParser(unlimited_processor, page_count=2)
    segments = []
    for top, prefix in enumerate(["<PAGE>", "", "<PAGE>"]):
        header = prefix + header_template.format(label="sub-title", top=top)
        for text, logprob in ((header, -9), ("a", -top), ("\n", -top)):
            token_ids = tuple(unlimited_processor.tokenizer.encode(text, add_special_tokens=False).ids)
            segments += parser.parse_chunk(GenerationChunk(token_ids, (logprob,) * len(token_ids)))
    segments += parser.parse_chunk(GenerationChunk((1,), (-2,), FinishInfo("stop", 1, 1)))
    assert [[(block.type, block.text) for block in segment.blocks] for segment in segments] == [
        [("heading", "a")] * 2,
        [("heading", "a")],
    ]
    assert [round(segment.blocks[0].confidence, 2) for segment in segments] == [1, 0.14]
