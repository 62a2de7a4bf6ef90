"""Tests for the accuracy benchmark's metrics, ground truth loaders and sweep."""

import asyncio

import pytest

from bench.accuracy import metrics
from bench.accuracy.documents import DIGITAL_CATEGORY, list_corpus_samples
from bench.accuracy.ground_truth import load_ground_truth
from bench.accuracy.sweep import run_sweep
from longread.common.settings import Settings
from longread.pipeline.requests import build_page_request
from tests.support import needs_corpus
from tests.support.pdfs import build_pdf

TABLE_HTML = "<table><tr><th>a</th><th>b</th></tr><tr><td>1</td><td>2</td></tr></table>"


def test_metrics_match_known_values():
    assert metrics.compute_edit_distance("Kit-\nten!", "sitting") == 3 / 7
    assert metrics.compute_word_f1("one two 3.5", "one 3.5 four five five") == 0.5
    assert (
        metrics.compute_reading_order_distance("second part, first part here", ["first part here", "second part"]) == 1
    )
    assert [metrics.compute_distinct_n([1, 2] * 3, n) for n in (2, 7)] == [0.4, None]
    assert metrics.count_page_boundary_errors(["one", "one", "three"], ["one", "two", "three"]) == 1
    predicted_tables = [TABLE_HTML.replace("th>", "td>").replace("2", "3")]
    assert metrics.compute_teds(predicted_tables, [TABLE_HTML], structure_only=True) == [1]
    assert metrics.compute_teds([], [TABLE_HTML], structure_only=True) == [0]
    assert 0.8 < metrics.compute_teds(predicted_tables, [TABLE_HTML], structure_only=False)[0] < 0.9


@needs_corpus
def test_every_annotated_sample_has_ground_truth():
    ground_truths = {
        sample.name: load_ground_truth(sample)
        for sample in list_corpus_samples()
        if sample.category not in (DIGITAL_CATEGORY, "olmocr-bench")
    }
    assert [
        name for name, ground_truth in ground_truths.items() if not ground_truth.paragraphs + ground_truth.tables
    ] == []
    assert (
        sum(len(sample.page_numbers) for sample in list_corpus_samples() if sample.category == DIGITAL_CATEGORY) >= 60
    )


@pytest.mark.slow
def test_sweep_prints_a_row_per_variant_on_random_weights(
    tiny_unlimited_checkpoint, unlimited_processor, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("longread.pipeline.page_group.build_page_request", build_short_request)
    pdf_path = tmp_path / "two.pdf"
    pdf_path.write_bytes(build_pdf("one", "two"))
    settings = Settings(model=tiny_unlimited_checkpoint.name)
    asyncio.run(run_sweep(settings, unlimited_processor, tmp_path, pdf_path, (1, 2), (16,), (2,)))
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| 16 | 2 |")]
    assert [row.endswith("| 2 |") for row in rows] == [True, True]


def build_short_request(*args, **kwargs):
    """Build a page request limited to 40 tokens per page, because random weights never generate a stop token."""
    return build_page_request(*args, **kwargs | {"max_tokens_per_page": 40})
