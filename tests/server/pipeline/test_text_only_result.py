"""Page results of a model that outputs no bounding boxes."""

from contextlib import closing

import pytest

from longread_backends.models import load_processor
from tests.support.colored_pages import EXPECTED_MARKDOWN, PARAGRAPH_TEXTS, ReaderHarness, build_colored_pdf


@pytest.mark.parametrize("scanned", [False, True], ids=["digital", "scan"])
def test_output_without_boxes_is_validated_as_one_block_and_never_retried(tiny_dan_checkpoint, scanned):
    tagged_texts = [f"ⓑ{text}Ⓑ" for text in PARAGRAPH_TEXTS]
    with closing(ReaderHarness(load_processor(tiny_dan_checkpoint))) as harness:
        (page,) = harness.read_document(build_colored_pdf(scanned=scanned), ("".join(tagged_texts), "stop")).pages
        assert (page.status, page.markdown, {block.box for block in page.blocks}) == ("ok", EXPECTED_MARKDOWN, {None})
        assert "ink" not in page.checked
        assert [len(block.lines or ()) for block in page.blocks] == [3 if scanned else 0] * 3
        (page,) = harness.read_document(build_colored_pdf(scanned=scanned), (tagged_texts[0], "stop")).pages
        assert (page.status, page.markdown, len(harness.requests)) == ("suspect", PARAGRAPH_TEXTS[0], 1)
