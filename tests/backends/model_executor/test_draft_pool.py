"""`DraftWorkerPool` with real worker processes, compared with `LocalProposerRegistry`."""

import signal

import pytest

from longread_backends.layout.geometry import BoundingBox
from longread_backends.layout.text_lines import TextLine, TextSpan
from longread_backends.model_executor import draft_pool
from longread_backends.model_executor.draft_pool import DraftWorkerPool
from longread_backends.spec_decode.proposer_registry import DraftSources, LocalProposerRegistry

FLAT_DRAFT_COSTS = [1] * 32  # A draft of any length adds no time to a step.
REQUEST_IDS = range(600)


def build_draft_sources(request_id):
    line = TextLine((TextSpan(f"Page {request_id} of the book"),), BoundingBox(0.1, 0.1, 0.9, 0.12))
    return DraftSources([(line,)])


@pytest.fixture
def pool(tiny_unlimited_checkpoint):
    worker_pool = DraftWorkerPool(tiny_unlimited_checkpoint, 2)
    yield worker_pool
    for worker in worker_pool._workers:  # Simulate the exit of the engine process.
        worker.connection.close()
        assert worker.process.wait(10) == 0


def get_draft_texts(registry, processor, request_ids):
    """Advance each request past a block header, and return the text of its draft."""
    header_token_ids = processor.tokenizer.encode("<|det|>text [100, 100, 900, 120]<|/det|>").ids
    for request_id in request_ids:
        registry.advance_request(request_id, header_token_ids, FLAT_DRAFT_COSTS)
    return [processor.tokenizer.decode(registry.pop_draft(request_id)) for request_id in request_ids]


def test_worker_drafts_match_local_drafts_for_each_request(pool, unlimited_processor):
    local_registry = LocalProposerRegistry(unlimited_processor.tokenizer, unlimited_processor.markup)
    for registry in (pool, local_registry):
        for request_id in REQUEST_IDS:
            registry.add_request(request_id, build_draft_sources(request_id))
        registry.remove_request(7)
    draft_texts = get_draft_texts(pool, unlimited_processor, REQUEST_IDS)
    assert draft_texts == get_draft_texts(local_registry, unlimited_processor, REQUEST_IDS)
    assert draft_texts[5:9] == ["Page 5 of the book", "Page 6 of the book", "", "Page 8 of the book"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_dead_or_hung_worker_disables_drafts_only_for_its_requests(
    pool, unlimited_processor, caplog, monkeypatch, signal_number
):
    monkeypatch.setattr(draft_pool, "_RESPONSE_TIMEOUT_SECONDS", 4)
    for request_id in range(2):
        pool.add_request(request_id, build_draft_sources(request_id))
    pool._workers[0].process.send_signal(signal_number)
    assert sorted(map(bool, get_draft_texts(pool, unlimited_processor, range(2)))) == [False, True]
    pool.add_request(2, build_draft_sources(2))
    assert get_draft_texts(pool, unlimited_processor, [2]) == ["Page 2 of the book"]
    assert "died or did not respond" in caplog.text


def test_proposer_exception_yields_empty_draft(unlimited_processor, caplog):
    registry = LocalProposerRegistry(unlimited_processor.tokenizer, unlimited_processor.markup)
    registry.add_request(0, DraftSources([[None]]))
    assert get_draft_texts(registry, unlimited_processor, [0]) == [""]
    assert "Drafting failed" in caplog.text
