"""Prefix caching in the scheduler, over a fake KV cache that records which image and position each slot holds."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longread_backends.embedded.prefix_cache import compute_prefix_key
from longread_backends.protocol.backend import BackendStats
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from tests.backends.embedded.test_scheduler import commit_batch, create_scheduler

IMAGE_TOKEN_ID = 7


def build_request(pixel_value, image_token_count=37, text_token_count=5, max_tokens=3, **request_fields):
    """Return a request whose prompt is one start token, the image tokens, then the text tokens: 43 by default."""
    prompt_token_ids = (1, *[IMAGE_TOKEN_ID] * image_token_count, *[2] * text_token_count)
    images = (np.full((2, 2, 3), pixel_value, np.uint8),)
    request_fields = {"use_prefix_cache": True} | request_fields
    return GenerationRequest(prompt_token_ids, SamplingParams(max_tokens), images, **request_fields)


class PrefixCacheHarness:
    """Drives a scheduler, and checks that each slot that a request attends to holds that request's content."""

    def __init__(self, **config_overrides):
        self.scheduler = create_scheduler(**{"max_model_len": 160} | config_overrides)
        self._slot_contents = {}
        self._requests = {}
        self._prefilled_token_count = 0

    def add_request(self, request):
        request_id = len(self._requests)
        self._requests[request_id] = request
        self.scheduler.add_request(request_id, request, compute_prefix_key(request, IMAGE_TOKEN_ID))
        return request_id

    def _get_expected_content(self, request_id, position):
        request = self._requests[request_id]
        is_shared = position <= request.prompt_token_ids.count(IMAGE_TOKEN_ID)
        return (request.cache_salt, request.images[0].tobytes(), position) if is_shared else (request_id, position)

    def launch_batch(self):
        batch = self.scheduler.schedule_batch()
        for scheduled in batch:
            query_range = scheduled.query_range
            if not scheduled.token_ids:
                self._prefilled_token_count += query_range.stop - query_range.start
            for position in range(query_range.start, query_range.stop):
                content = self._get_expected_content(scheduled.request_id, position)
                self._slot_contents[query_range.slots[position]] = content
        for scheduled in batch:
            positions = range(scheduled.query_range.stop)
            expected = [self._get_expected_content(scheduled.request_id, position) for position in positions]
            assert [self._slot_contents[slot] for slot in scheduled.query_range.slots] == expected
        return batch

    def count_prefilled_tokens(self, *requests):
        """Run `requests` to completion, and return how many of their prompt tokens were computed."""
        initial_count = self._prefilled_token_count
        for request in requests:
            self.add_request(request)
        while batch := self.launch_batch():
            list(commit_batch(self.scheduler, batch))
        assert self.scheduler.get_stats() == BackendStats()
        return self._prefilled_token_count - initial_count


def test_later_and_concurrent_requests_prefill_only_their_text_tokens():
    harness = PrefixCacheHarness(chunked_prefill_size=10)
    assert harness.count_prefilled_tokens(build_request(0)) == 43
    assert harness.count_prefilled_tokens(build_request(0, text_token_count=9)) == 9
    concurrent_requests = build_request(1), build_request(1, text_token_count=2), build_request(1)
    assert harness.count_prefilled_tokens(*concurrent_requests) == 43 + 2 + 5


@pytest.mark.parametrize(
    "other_request",
    [
        build_request(1),
        build_request(0, cache_salt="another key"),
        build_request(0, use_prefix_cache=False),
        replace(build_request(0), prompt_token_ids=(3, *build_request(0).prompt_token_ids[1:])),
        replace(build_request(0), images=(np.zeros((1, 4, 3), np.uint8),)),
    ],
    ids=["pixels", "cache_salt", "use_prefix_cache", "prompt_token_ids", "image_shape"],
)
def test_request_that_differs_misses_cache(other_request):
    harness = PrefixCacheHarness()
    assert harness.count_prefilled_tokens(build_request(0)) == 43
    assert harness.count_prefilled_tokens(other_request) == 43


def test_unreferenced_prefixes_are_bounded_and_evicted_in_lru_order():
    harness = PrefixCacheHarness(kv_block_count=80)  # Up to 10 blocks are evictable, and each prefix has 3.
    token_counts = [harness.count_prefilled_tokens(build_request(value)) for value in (0, 1, 2, 0, 3, 0, 1)]
    assert token_counts == [43, 43, 43, 5, 43, 5, 43]


def test_unreferenced_prefixes_are_evicted_for_request_that_needs_all_blocks():
    harness = PrefixCacheHarness(kv_block_count=10)
    harness.count_prefilled_tokens(build_request(0))
    harness.add_request(build_request(1, image_token_count=95, text_token_count=16, max_tokens=48))
    assert [scheduled.request_id for scheduled in harness.launch_batch()] == [1]


@settings(max_examples=150)
@given(
    request_specs=st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 20), st.integers(1, 40), st.booleans()), max_size=14
    ),
    config=st.fixed_dictionaries(
        {
            "kv_block_count": st.integers(10, 40),
            "max_running_requests": st.integers(1, 6),
            "max_concurrent_batches": st.integers(1, 2),
            "chunked_prefill_size": st.integers(1, 60),
        }
    ),
    cancel_probability=st.sampled_from([0, 0.05, 0.4]),
    seed=st.integers(0, 1000),
)
def test_requests_attend_to_correct_kv_under_random_sharing_and_cancellation(
    request_specs, config, cancel_probability, seed
):
    harness = PrefixCacheHarness(**config)
    rng = random.Random(seed)
    pending_batches = []
    request_ids = []
    for _ in range(5000):
        if request_specs and rng.random() < 0.4:
            pixel_value, text_token_count, max_tokens, use_prefix_cache = request_specs.pop()
            request = build_request(
                pixel_value, 15 + 11 * pixel_value, text_token_count, max_tokens, use_prefix_cache=use_prefix_cache
            )
            request_ids.append(harness.add_request(request))
        if request_ids and rng.random() < cancel_probability:
            harness.scheduler.remove_request(rng.choice(request_ids))
        while len(pending_batches) < config["max_concurrent_batches"] and (batch := harness.launch_batch()):
            pending_batches.append(batch)
        list(commit_batch(harness.scheduler, pending_batches.pop(0) if pending_batches else ()))
        if not request_specs and harness.scheduler.get_stats() == BackendStats():
            return
    pytest.fail("A request did not finish within 5000 steps.")
