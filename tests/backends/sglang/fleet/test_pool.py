"""SGLang's KV allocator under admission, cancellation and invalid requests."""

import asyncio
import random
from contextlib import aclosing
from dataclasses import replace

import numpy as np
import pytest

from bench import concurrency
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import PROBE_TOKEN_IDS, GenerationRequest, SamplingParams
from tests.support import fleet, parity
from tests.support.engines import collect_token_ids
from tests.support.fleet import WINDOW_SIZE, needs_sglang
from tests.support.scripted_backend import wait_until

pytestmark = [needs_sglang, pytest.mark.usefixtures("_no_client_retries")]

LONG_SAMPLING_PARAMS = SamplingParams(30_000, no_repeat_ngram=parity.NO_REPEAT_NGRAM)


def is_pool_empty(get_steps):
    """Return whether the latest logged step shows no used slot, no request with KV and no prefill chunk."""
    return any((step["between"], step["holders"], step["chunks"]) == (0, [], []) for step in get_steps()[-1:])


@pytest.mark.slow
def test_rswa_runs_eight_requests_in_pool_where_stock_sglang_runs_five(
    tiny_unlimited_checkpoint, stock_server, small_pool_worker
):
    images = concurrency.create_noise_images(9)
    stock_samples = concurrency.run_stock_load(stock_server, images[:8], output_token_count=300)
    # Later in the run, stock SGLang overcommits and admits a few more.
    assert next(running_count for output_length, running_count in stock_samples if output_length >= 40) == 5
    with small_pool_worker.record_steps() as get_steps:
        peak_concurrency = asyncio.run(
            concurrency.measure_rswa_concurrency(
                small_pool_worker.server, tiny_unlimited_checkpoint, images, max_tokens=300
            )
        )
    assert peak_concurrency == 8
    assert max(step["decoding"] for step in get_steps()) == 8
    prefill_chunks = fleet.list_prefill_chunks(get_steps())
    assert all(chunk["stop"] <= chunk["prompt"] for chunk in prefill_chunks), "A request was retracted."
    fleet.assert_kv_usage_is_bounded(get_steps())


@pytest.mark.parametrize("phase", ["decoding", "prefilling", "waiting"])
def test_cancellation_frees_all_slots(tiny_unlimited_checkpoint, unlimited_processor, retracting_worker, phase):
    image_processor = unlimited_processor.multi_page_config.image_processor
    images = tuple(
        image_processor.preprocess_image(parity.create_noise_image((100 + index, len(phase))))[0] for index in range(5)
    )
    prompt_token_ids = unlimited_processor.build_ocr_prompt(images)
    requests = [GenerationRequest(prompt_token_ids, LONG_SAMPLING_PARAMS, images, draft_text_layers=((),))]
    if phase == "waiting":  # The pool holds only one of the two.
        requests.append(replace(requests[0], images=images[::-1]))
    is_phase_reached = {
        "decoding": lambda step: step["decoding"],
        "prefilling": lambda step: any(chunk["prompt"] > len(PROBE_TOKEN_IDS) for chunk in step["chunks"]),
        "waiting": lambda step: step["decoding"],
    }[phase]

    async def submit_and_cancel(get_steps):
        async with fleet.connect_backend(retracting_worker.server, tiny_unlimited_checkpoint) as backend:
            tasks = [asyncio.create_task(fleet.collect_chunks(backend, request)) for request in requests]
            await wait_until(lambda: any(map(is_phase_reached, get_steps())))
            stats = backend.get_stats()
            assert stats.running_request_count + stats.waiting_request_count == len(tasks)
            for task in tasks:
                task.cancel()
            await wait_until(lambda: is_pool_empty(get_steps))

    with retracting_worker.record_steps() as get_steps:
        asyncio.run(submit_and_cancel(get_steps))
    assert len(get_steps()) < 2000
    # SGLang refuses to flush its cache while any request remains.
    retracting_worker.server.http_client.post("/flush_cache?timeout=30").raise_for_status()


@pytest.mark.parametrize(("worker_name", "seed"), [("retracting", "busy"), ("small_pool", "tight")])
def test_random_requests_and_cancellations_give_expected_tokens_within_kv_bound(
    sglang_workers, tiny_unlimited_checkpoint, engine_harness, worker_name, seed
):
    worker = sglang_workers[worker_name]
    rng = random.Random(seed)
    shared_prefix = rng.choices(range(10, 200), k=900)
    requests = [
        GenerationRequest(
            (*shared_prefix[: rng.choice([0, 1, 300, 900])], rng.randrange(10, 14)),
            replace(LONG_SAMPLING_PARAMS, max_tokens=max_tokens),
        )
        for max_tokens in rng.choices([1, 2, 15, 16, 17, 40, 90], k=40)
    ]
    embedded_outputs = engine_harness.run_requests(requests, window=WINDOW_SIZE, chunked_prefill_size=1000)
    full_outputs = [*map(collect_token_ids, embedded_outputs)]
    requests = [
        rng.choice([request, fleet.with_draft_token_ids(request, token_ids)])
        for request, token_ids in zip(requests, full_outputs, strict=True)
    ]
    token_counts = [rng.choice([len(token_ids), rng.randint(1, len(token_ids))]) for token_ids in full_outputs]
    expected = [token_ids[:count] for token_ids, count in zip(full_outputs, token_counts, strict=True)]

    async def read_tokens_and_cancel(backend, request, token_count):
        token_ids = []
        async with aclosing(backend.generate(request)) as chunks:
            while len(token_ids) < token_count:
                token_ids += (await anext(chunks)).token_ids
        return token_ids[:token_count]

    async def run_all_requests(get_steps):
        async with fleet.connect_backend(worker.server, tiny_unlimited_checkpoint) as backend:
            outputs = await asyncio.gather(
                *(read_tokens_and_cancel(backend, *pair) for pair in zip(requests, token_counts, strict=True))
            )
        await wait_until(lambda: is_pool_empty(get_steps))
        return outputs

    with worker.record_steps() as get_steps:
        assert asyncio.run(run_all_requests(get_steps)) == expected
    fleet.assert_kv_usage_is_bounded(get_steps())


@pytest.mark.parametrize("worker_name", ["retracting", "small_pool"])
def test_invalid_request_fails_with_its_cause_and_does_not_affect_others(
    sglang_workers, tiny_unlimited_checkpoint, unlimited_processor, engine_harness, worker_name
):
    server = sglang_workers[worker_name].server
    valid_request = GenerationRequest((3, 4, 5), SamplingParams(30))
    images = (np.zeros((1024, 1024, 3), np.uint8),)
    invalid_requests_by_message = {
        # This one fails in its first prefill chunk.
        "do not match": GenerationRequest(unlimited_processor.build_ocr_prompt(images * 2), SamplingParams(5), images),
        "Token ids": GenerationRequest((*range(10, 200), *range(10, 200), *range(10, 200), 9999), SamplingParams(5)),
        "KV slots": GenerationRequest((7,) * 3000, SamplingParams(5)),
        "context length": GenerationRequest((7,), SamplingParams(40_000)),
    }
    chunks, *errors = fleet.generate_concurrently(
        server, tiny_unlimited_checkpoint, [valid_request, *invalid_requests_by_message.values()]
    )
    (expected_chunks,) = engine_harness.run_requests([valid_request], window=WINDOW_SIZE)
    assert collect_token_ids(chunks) == collect_token_ids(expected_chunks)
    for message, error in zip(invalid_requests_by_message, errors, strict=True):
        assert (type(error), message in str(error)) == (BackendError, True), error

    # A valid prefix of a failed prompt must not hit cached slots that were never written.
    valid_prefix = invalid_requests_by_message["Token ids"].prompt_token_ids[:-1]
    prefix_request = GenerationRequest(valid_prefix, SamplingParams(5))
    (chunks,) = fleet.generate_concurrently(server, tiny_unlimited_checkpoint, [prefix_request])
    (expected_chunks,) = engine_harness.run_requests([prefix_request], window=WINDOW_SIZE)
    assert collect_token_ids(chunks) == collect_token_ids(expected_chunks)


@pytest.mark.parametrize(
    ("extra_key", "message"),
    [(None, "from Longread"), ("longread-1:", "releases"), ("longread-2:AAAA", "malformed")],
)
def test_request_without_valid_payload_returns_400(retracting_worker, extra_key, message):
    body = {"input_ids": [5], "return_logprob": True, "extra_key": extra_key}
    response = retracting_worker.server.http_client.post("/generate", json=body)
    assert response.status_code == 400
    assert message in response.text


def test_weight_update_is_rejected_and_worker_keeps_serving(tiny_unlimited_checkpoint, small_pool_worker):
    server = small_pool_worker.server
    response = server.http_client.post("/update_weights_from_disk", json={"model_path": tiny_unlimited_checkpoint.name})
    assert "cannot change its weights" in response.text
    request = GenerationRequest((5,), SamplingParams(3))
    (chunks,) = fleet.generate_concurrently(server, tiny_unlimited_checkpoint, [request])
    assert len(collect_token_ids(chunks)) == 3


def test_request_log_without_text_omits_payloads(tiny_unlimited_checkpoint, small_pool_worker):
    request = GenerationRequest((5,), SamplingParams(3))
    fleet.generate_concurrently(small_pool_worker.server, tiny_unlimited_checkpoint, [request])
    log = small_pool_worker.server.read_log()
    assert "GenerateReqInput" in log
    assert "longread-2:" not in log
    assert "freeze_gc failed" not in log
