"""Long-running tests of memory growth and fault tolerance, with a tiny random model."""

import csv

import psutil
import pytest

import longread
from bench import CORPUS_DIRECTORY
from bench.footprint import measure_resident_bytes
from bench.soak import run_soak_test
from longread.documents.input_document import InputDocument
from longread.documents.page_data import RenderedPage
from longread.workers.messages import RenderPage
from longread.workers.process import RenderWorker
from tests.support import needs_corpus
from tests.support.pdfs import build_pdf

pytestmark = pytest.mark.slow


def test_resident_memory_does_not_grow_with_page_count(tiny_granite_checkpoint):
    with longread.Reader(model=tiny_granite_checkpoint.name) as reader:
        pages = reader.stream(build_pdf(*(f"Page {page_index}" for page_index in range(400))))
        rss_bytes = [measure_resident_bytes(psutil.Process()) for page in pages if page.number % 40 == 0]
    assert len(rss_bytes) == 10
    assert rss_bytes[-1] - rss_bytes[0] < 30e6


@pytest.mark.timeout(1200)
def test_server_under_faults_returns_correct_outputs_and_leaks_no_resources():
    counts, initial_resources, final_resources, _ = run_soak_test(2000)
    assert (counts["mismatches"], counts["tracebacks"]) == (0, 0)
    assert min(counts["kills"], counts["disconnects"], counts["invalid_files"]) > 3
    for memory_key in ("total_rss_bytes", "front_end_rss_bytes"):
        assert final_resources.pop(memory_key) < 1.1 * initial_resources.pop(memory_key)
    persistent_resources = {name: initial_resources[name] for name in ("processes", "descriptors")}
    assert final_resources == initial_resources == dict.fromkeys(final_resources, 0) | persistent_resources


@needs_corpus
@pytest.mark.filterwarnings("ignore::UserWarning:PIL")  # A render worker process ignores these too.
def test_first_page_of_every_corpus_document_renders(granite_processor):
    with (CORPUS_DIRECTORY / "MANIFEST.tsv").open(encoding="utf-8") as manifest:
        rows = [row for row in csv.DictReader(manifest, delimiter="\t") if row["pages"]]
    worker = RenderWorker()
    failed_files = set()
    for row in rows:
        document = InputDocument(CORPUS_DIRECTORY / row["file"], row["password"])
        page = worker.handle_request(RenderPage(document, 1, granite_processor.image_processor))
        worker.release_document(document.id)
        if not isinstance(page, RenderedPage):
            failed_files.add(row["file"])
    assert len(rows) > 100
    assert failed_files == set()
