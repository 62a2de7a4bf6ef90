"""The selection between a first output and a retry, with a stub recognizer."""

import asyncio
import random

import pytest

from longread.documents.foreground import rasterize_boxes
from longread.documents.page_data import DetectedText, RenderedPage
from longread.documents.raster import PageOrientation
from longread.pipeline.page_repair import repair_page
from longread.repair.splicing import CropOutput
from longread.validation.page_validation import PageValidation
from longread_backends.layout.blocks import Block
from longread_backends.layout.geometry import BoundingBox


def build_paragraph(word_count, confidence, top):
    rng = random.Random(top)
    text = " ".join("".join(rng.choices("abcdefghijklmnop", k=5)) for _ in range(word_count))
    return Block("text", BoundingBox(0.1, top, 0.9, top + 0.1), text, confidence=confidence)


ORIGINAL_BLOCKS = [build_paragraph(60, 0.85, 0.1), build_paragraph(200, 0.97, 0.4), build_paragraph(40, 0.7, 0.7)]


@pytest.mark.parametrize(
    ("word_count", "confidence", "is_accepted"),
    [(38, 0.7, False), (10, 0.7, False), (40, 0.91, True), (35, 0.99, True)],
    ids=["slightly shorter", "short enough to pass validation", "complete and more confident", "shorter and confident"],
)
def test_retry_is_not_accepted_merely_for_omitting_uncertain_words(word_count, confidence, is_accepted):
    retried_block = build_paragraph(word_count, confidence, 0.7)
    crop_boxes = []

    class StubRecognizer:
        async def recognize_crop(self, page, crop_box):
            crop_boxes.append(crop_box)
            blocks = [retried_block] if crop_box.contains_center(retried_block.box) else []
            return CropOutput(BoundingBox(0, 0, 1, 1), blocks, {})

    async def run_inline(function, *arguments):
        return function(*arguments)

    foreground_mask = rasterize_boxes(block.box for block in ORIGINAL_BLOCKS)
    page = RenderedPage(100, 100, (), (), False, foreground_mask, DetectedText((), ()), PageOrientation(0))
    validation = PageValidation(page, ORIGINAL_BLOCKS, {})
    repaired = asyncio.run(repair_page(validation, StubRecognizer(), run_inline, validate_only=False))
    expected_blocks = [*ORIGINAL_BLOCKS[:2], retried_block if is_accepted else ORIGINAL_BLOCKS[2]]
    assert any(crop_box.contains_center(retried_block.box) for crop_box in crop_boxes)
    assert [(block.text, block.confidence) for block in repaired.blocks] == [
        (block.text, block.confidence) for block in expected_blocks
    ]
