"""The lines of a model that boxes each one are used as they are."""

from contextlib import closing

import pymupdf
import pytest

from bench.models import random_kosmos
from longread_backends.models import load_processor
from longread_backends.models.checkpoint import resolve_checkpoint
from tests.support.colored_pages import (
    EXPECTED_MARKDOWN,
    PARAGRAPH_BOXES,
    PARAGRAPHS_BY_COLOR,
    ReaderHarness,
    build_colored_pdf,
)


def test_kosmos_line_boxes_are_used_in_the_searchable_pdf(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "kosmos-2.5"}')
    random_kosmos.build_tokenizer().save(str(tmp_path / "tokenizer.json"))
    processor = load_processor(resolve_checkpoint(str(tmp_path)), download_weights=False)
    reference_page = pymupdf.open(stream=build_colored_pdf())[0]
    boxes = {
        line: reference_page.search_for(line)[0] for text in PARAGRAPHS_BY_COLOR.values() for line in text.split("\n")
    }

    def generate_output(request):
        scales = [
            resized_side / side
            for resized_side, side in zip(
                processor.image_processor.get_resized_size(*request.image_size), (500, 700), strict=True
            )
        ] * 2
        edges = ([round(edge * scale) for edge, scale in zip(box, scales, strict=True)] for box in boxes.values())
        headers = ("<bbox><x_{}><y_{}><x_{}><y_{}></bbox>".format(*coordinates) for coordinates in edges)
        return "".join(f"{header}{line}\n" for header, line in zip(headers, boxes, strict=True)), "stop"

    scan = build_colored_pdf(scanned=True)
    with closing(ReaderHarness(processor)) as harness:
        document = harness.read_document(scan, generate_output)
        result = pymupdf.open(stream=harness.export_document(document, "pdf", scan))[0]
    assert (document.pages[0].status, document.markdown, len(harness.requests)) == ("ok", EXPECTED_MARKDOWN, 1)
    assert [block.box for block in document.pages[0].blocks] == [pytest.approx(box, abs=22) for box in PARAGRAPH_BOXES]
    for line, box in zip(
        (line for block in document.pages[0].blocks for line in block.lines), boxes.values(), strict=True
    ):
        assert (*line.corners[0], *line.corners[2]) == pytest.approx(tuple(box), abs=0.5)
        assert result.search_for(line.text)[0].intersects(box)
