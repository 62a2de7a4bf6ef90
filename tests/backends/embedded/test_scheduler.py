"""The scheduler and its KV block accounting, over a fake KV cache that records each slot's request and position."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.teacher_forcing import ScriptedProposerRegistry
from longread_backends.embedded.kv_blocks import KV_BLOCK_SIZE
from longread_backends.embedded.scheduler import Scheduler, SchedulerConfig
from longread_backends.model_executor.batch import SampledToken
from longread_backends.protocol.backend import BackendStats
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_backends.spec_decode.cost_model import StepCostModel
from tests.support.drafts import DRAFT_KINDS, build_random_draft

DEFAULT_CONFIG_FIELDS = {
    "kv_block_count": 40,
    "max_running_requests": 4,
    "chunked_prefill_size": 50,
    "max_model_len": 10**5,
    "window": None,
}


class FakeOutputState:
    """An `OutputState` that bans nothing, and finishes only at `max_tokens`."""

    def __init__(self, request):
        self.sampling_params = request.sampling_params
        self.token_ids = []
        self.finish_reason = None
        self.repeated_token_count = 0

    def get_banned_token_ids(self):
        return frozenset()

    def append_token(self, token_id):
        self.token_ids.append(token_id)
        self.finish_reason = "length" if len(self.token_ids) == self.sampling_params.max_tokens else None
        return self.finish_reason


def create_scheduler(seed=0, **config_overrides):
    """Return a scheduler with random drafts of the output 0, 1, 2 and so on."""
    rng = random.Random(seed)
    config = SchedulerConfig(**DEFAULT_CONFIG_FIELDS | config_overrides)
    proposer_registry = ScriptedProposerRegistry(
        lambda _, length: build_random_draft(rng, rng.choice(DRAFT_KINDS), list(range(length, length + 31)), 1000)
    )
    return Scheduler(config, StepCostModel(1), proposer_registry, FakeOutputState)


def build_request(prompt_length, max_tokens, draft_text_layers=()):
    return GenerationRequest((0,) * prompt_length, SamplingParams(max_tokens), draft_text_layers=draft_text_layers)


def run_step(scheduler, slot_contents):
    return commit_batch(scheduler, launch_batch(scheduler, slot_contents))


def launch_batch(scheduler, slot_contents):
    """Schedule a batch, write its positions to `slot_contents`, and check the slots that each request attends to."""
    batch = scheduler.schedule_batch()
    for scheduled in batch:
        query_range = scheduled.query_range
        positions = range(query_range.start, query_range.stop)
        for slot, position in zip(query_range.slots[-len(positions) :], positions, strict=True):
            slot_contents[slot] = scheduled.request_id, position
    for scheduled in batch:
        query_range = scheduled.query_range
        window = query_range.window
        expected = [
            (scheduled.request_id, position)
            for position in range(query_range.stop)
            if position < window.prefix_len or window.size is None or query_range.start - position < window.size
        ]
        assert [slot_contents[slot] for slot in query_range.slots] == expected
    return batch


def commit_batch(scheduler, batch):
    """Commit `batch` for a model that outputs 0, 1, 2 and so on. Yield (request id, chunk) for each new chunk."""
    for scheduled in batch:
        output_length = scheduled.query_range.stop - scheduled.query_range.window.prefix_len + 1
        token_ids = range(output_length - scheduled.sampled_row_count, output_length)
        if chunk := scheduler.commit_tokens(scheduled, [SampledToken(token_id, 0.0) for token_id in token_ids], None):
            if chunk.finish_info:
                scheduler.remove_request(scheduled.request_id)
            yield scheduled.request_id, chunk


@settings(max_examples=150)
@given(
    request_specs=st.lists(st.tuples(st.integers(1, 80), st.integers(1, 200), st.booleans()), min_size=1, max_size=10),
    config=st.fixed_dictionaries(
        {
            "window": st.sampled_from([None, 1, 15, 16, 17, 40]),
            "kv_block_count": st.integers(18, 50),
            "max_running_requests": st.integers(1, 12),
            "max_concurrent_batches": st.integers(1, 2),
            "chunked_prefill_size": st.integers(1, 100),
        }
    ),
    cancel_probability=st.sampled_from([0, 0.02, 0.3]),
    seed=st.integers(0, 1000),
)
def test_no_slot_is_shared_lost_or_leaked_under_random_cancellation(request_specs, config, cancel_probability, seed):
    scheduler = create_scheduler(seed, **config)
    rng = random.Random(seed)
    slot_contents = {}
    arrivals = list(enumerate(request_specs))
    outputs = {}
    canceled_ids = set()
    pending_batches = []
    while arrivals or scheduler.get_stats().running_request_count or scheduler.get_stats().waiting_request_count:
        if arrivals and rng.random() < 0.5:
            request_id, (prompt_length, max_tokens, use_drafts) = arrivals.pop(0)
            scheduler.add_request(request_id, build_request(prompt_length, max_tokens, () if use_drafts else None))
            outputs[request_id] = []
        if outputs and rng.random() < cancel_probability:
            request_id = rng.choice(list(outputs))
            canceled_ids.add(request_id)
            scheduler.remove_request(request_id)
        while len(pending_batches) < config["max_concurrent_batches"] and (
            batch := launch_batch(scheduler, slot_contents)
        ):
            pending_batches.append(batch)
        for request_id, chunk in commit_batch(scheduler, pending_batches.pop(0) if pending_batches else ()):
            outputs[request_id] += chunk.token_ids
        assert scheduler.get_stats().running_request_count <= config["max_running_requests"]
    assert scheduler.get_stats() == BackendStats(running_request_count=0, waiting_request_count=0, kv_token_count=0)
    assert all(0 <= slot < config["kv_block_count"] * KV_BLOCK_SIZE for slot in slot_contents)
    for request_id, token_ids in outputs.items():
        _, max_tokens, _ = request_specs[request_id]
        assert token_ids == list(range(len(token_ids) if request_id in canceled_ids else max_tokens))


@pytest.mark.parametrize("request_count", [3, 9, 40])
def test_requests_advance_evenly_with_two_concurrent_batches(request_count):
    scheduler = create_scheduler(
        max_concurrent_batches=2, max_running_requests=request_count, kv_block_count=1000, window=16
    )
    slot_contents = {}
    pending_batches = []
    forward_pass_counts = [0] * request_count
    for request_id in range(request_count):
        scheduler.add_request(request_id, build_request(prompt_length=1, max_tokens=1000, draft_text_layers=None))
    for _ in range(90):
        while len(pending_batches) < 2 and (batch := launch_batch(scheduler, slot_contents)):
            pending_batches.append(batch)
        for request_id, _ in commit_batch(scheduler, pending_batches.pop(0)):
            forward_pass_counts[request_id] += 1
    assert max(forward_pass_counts) - min(forward_pass_counts) <= 2
    assert min(forward_pass_counts) >= 29


def test_windowed_output_can_exceed_kv_cache_capacity():
    scheduler = create_scheduler(kv_block_count=7, window=32)
    slot_contents = {}
    chunks = []
    scheduler.add_request(0, build_request(prompt_length=20, max_tokens=3000))
    while not (chunks and chunks[-1].finish_info):
        chunks += (chunk for _, chunk in run_step(scheduler, slot_contents))
        assert scheduler.get_stats().kv_token_count <= 2 * KV_BLOCK_SIZE + 32 + KV_BLOCK_SIZE
    assert sum(len(chunk.token_ids) for chunk in chunks) == 3000
    assert chunks[-1].finish_info.peak_kv_tokens == 20 + 32


@pytest.mark.parametrize(("window", "expected_running_count"), [(None, 1), (16, 4)])
def test_admission_reserves_peak_kv_usage(window, expected_running_count):
    scheduler = create_scheduler(window=window)
    for request_id in range(4):
        scheduler.add_request(request_id, build_request(prompt_length=30, max_tokens=500))
    scheduler.schedule_batch()
    assert scheduler.get_stats().running_request_count == expected_running_count


@pytest.mark.parametrize(("max_tokens", "message"), [(10**5, "do not fit in 100000"), (1000, "KV cache has 640")])
def test_request_over_max_model_len_or_kv_capacity_is_rejected(max_tokens, message):
    with pytest.raises(BackendError, match=message):
        create_scheduler().add_request(0, build_request(prompt_length=10, max_tokens=max_tokens))


def test_nan_logprob_raises_backend_error():
    scheduler = create_scheduler()
    scheduler.add_request(0, build_request(prompt_length=1, max_tokens=5))
    with pytest.raises(BackendError, match="not a number"):
        scheduler.commit_tokens(scheduler.schedule_batch()[0], [SampledToken(0, float("nan"))], None)
