"""Token parity of SGLang with transformers and with the embedded engine, including end to end from `POST /ocr`."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from itertools import product
from typing import NamedTuple
from unittest.mock import Mock

import httpx
import pytest
import torch
from PIL import Image

from bench import concurrency
from bench.models import reference_unlimited
from longread.api.app import create_app
from longread.api.file_store import FileStore
from longread.common.settings import ServerSettings
from longread.jobs.service import JobService
from longread.reader.async_reader import AsyncReader
from longread.runtime.model_resolution import find_model
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import (
    PROBE_TOKEN_IDS,
    GenerationChunk,
    GenerationRequest,
    NoRepeatNgramParams,
    SamplingParams,
)
from tests.support import fleet, parity
from tests.support.engines import collect_token_ids
from tests.support.fleet import WINDOW_SIZE, needs_sglang
from tests.support.pdfs import build_pdf

pytestmark = [needs_sglang, pytest.mark.usefixtures("_no_client_retries")]

DOCUMENTS = [build_pdf("Alpha", "Beta"), build_pdf("MMMM " * 4, "WWW\n" * 5), build_pdf("one", "two", "three")]


class ExpectedGeneration(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    forced_indices: list[int]


class InterceptedGeneration(NamedTuple):
    request: GenerationRequest
    chunks: list[GenerationChunk]
    expected: ExpectedGeneration


def build_reference_inputs(checkpoint, images):
    """Return the reference model's own prompt for `images`, with exactly their pixels."""
    inputs = reference_unlimited.prepare_inputs(checkpoint, [*map(Image.fromarray, images)], tiled=False)
    inputs["pixel_values"] = torch.stack([torch.tensor(image).permute(2, 0, 1) for image in images]) / 127.5 - 1
    return inputs


@pytest.fixture(scope="module")
def reference_lookup(tiny_unlimited_checkpoint, reference_model, engine_harness):
    """A cached function from a request to its `ExpectedGeneration`, on which transformers and the engine agree."""
    cache = {}

    def get_expected_generation(request):
        cache_key = b"".join(image.tobytes() for image in request.images)
        if cache_key not in cache:
            inputs = build_reference_inputs(tiny_unlimited_checkpoint, request.images)
            token_ids, logits = reference_unlimited.generate_greedy(
                reference_model, inputs, parity.OUTPUT_LENGTH, parity.NO_REPEAT_NGRAM
            )
            (chunks,) = engine_harness.run_requests([request], window=WINDOW_SIZE, chunked_prefill_size=300)
            assert tuple(inputs["input_ids"][0].tolist()) == request.prompt_token_ids
            assert collect_token_ids(chunks) == token_ids
            logprobs = logits.log_softmax(-1)[torch.arange(parity.OUTPUT_LENGTH), token_ids].tolist()
            forced_indices = [index for index, chunk in enumerate(chunks) if chunk.forced_indices]
            cache[cache_key] = ExpectedGeneration(token_ids, logprobs, forced_indices)
        return cache[cache_key]

    return get_expected_generation


class InterceptingBackend:
    """Wraps a backend. It shortens each page group's output, submits all groups together, and records the results."""

    def __init__(self, backend, reference_lookup):
        self._backend = backend
        self._reference_lookup = reference_lookup
        self._barrier = asyncio.Barrier(len(DOCUMENTS))
        self.generations = []
        self.start = backend.start
        self.aclose = backend.aclose

    async def generate(self, request):
        if len(request.images) == 1 or request.images[0].shape != request.images[1].shape:
            raise BackendError("Random weights fail every validation, and a single-page retry would only take time.")
        sampling_params = SamplingParams(parity.OUTPUT_LENGTH, no_repeat_ngram=parity.NO_REPEAT_NGRAM)
        request = replace(request, sampling_params=sampling_params)
        expected = self._reference_lookup(request)
        if request.draft_text_layers is not None:
            request = fleet.with_draft_token_ids(request, expected.token_ids)
        await self._barrier.wait()
        chunks = await fleet.collect_chunks(self._backend, request)
        self.generations.append(InterceptedGeneration(request, chunks, expected))
        for chunk in chunks:
            yield chunk


async def post_documents(backend_url, reference_lookup, use_drafts):
    """POST all DOCUMENTS concurrently, each as one page group, and return an `InterceptedGeneration` for each."""
    settings = ServerSettings(backend=backend_url)
    model = find_model(settings)
    backend = InterceptingBackend(model.backend, reference_lookup)
    form = {"pages_per_pass": "all", "draft": use_drafts}
    async with aclosing(AsyncReader(settings, lambda _: replace(model, backend=backend))) as reader:
        transport = httpx.ASGITransport(create_app(model, reader, FileStore(1), Mock(JobService), settings))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            posts = (client.post("/ocr", files={"file": document}, data=form) for document in DOCUMENTS)
            usages = [response.json()["usage"] for response in await asyncio.gather(*posts)]
    assert [usage["peak_kv_tokens"] - usage["prompt_tokens"] for usage in usages] == [WINDOW_SIZE] * len(DOCUMENTS)
    return backend.generations


def list_page_group_cases():
    """Return every combination of worker, cache state and drafting. Half of each worker's cases are marked slow."""
    cases = []
    for worker_name, is_cached, use_drafts in product(("retracting", "small_pool"), (False, True), (False, True)):
        is_slow = (is_cached == use_drafts) != (worker_name == "retracting")
        cases.append(pytest.param(worker_name, is_cached, use_drafts, marks=[pytest.mark.slow] if is_slow else []))
    return cases


@pytest.mark.parametrize(("worker_name", "is_cached", "use_drafts"), list_page_group_cases())
def test_page_group_output_matches_reference(sglang_workers, reference_lookup, worker_name, is_cached, use_drafts):
    worker = sglang_workers[worker_name]
    worker.server.http_client.post("/flush_cache?timeout=30").raise_for_status()
    if is_cached:
        asyncio.run(post_documents(worker.server.url, reference_lookup, use_drafts))
    with worker.record_steps() as get_steps:
        generations = asyncio.run(post_documents(worker.server.url, reference_lookup, use_drafts))
    for _, chunks, expected in generations:
        assert collect_token_ids(chunks) == expected.token_ids
        logprobs = [logprob for chunk in chunks for logprob in chunk.logprobs]
        assert logprobs == pytest.approx(expected.logprobs, abs=1e-3)
        forced_mask = [index in chunk.forced_indices for chunk in chunks for index in range(len(chunk.token_ids))]
        assert [index for index, is_forced in enumerate(forced_mask) if is_forced] == expected.forced_indices
        assert (chunks[-1].finish_info.forward_passes < parity.OUTPUT_LENGTH // 2) == use_drafts
    first, second = (generation for generation in generations if len(generation.request.images) == 2)
    assert first.request.prompt_token_ids == second.request.prompt_token_ids
    assert collect_token_ids(first.chunks) != collect_token_ids(second.chunks)
    assert any(generation.expected.forced_indices for generation in generations)

    fleet.assert_kv_usage_is_bounded(get_steps())
    prefills = [chunk for chunk in fleet.list_prefill_chunks(get_steps()) if chunk["prompt"] > len(PROBE_TOKEN_IDS)]
    assert any(chunk["first"] and chunk["start"] == chunk["prompt"] - 1 for chunk in prefills) == is_cached
    assert is_cached or any(chunk["stop"] < chunk["prompt"] for chunk in prefills)
    if worker_name == "retracting" and not use_drafts:
        assert any(chunk["stop"] > chunk["prompt"] + WINDOW_SIZE for chunk in prefills), "No output was replayed."


@pytest.mark.slow
def test_stock_backend_diverges_from_reference_once_window_slides(
    tiny_unlimited_checkpoint, reference_model, stock_server, small_pool_worker
):
    """The pages are squares of the model's input size, so no implementation resamples them."""
    pages = [
        parity.create_noise_image((side, side)).resize((1024, 1024), Image.Resampling.NEAREST) for side in (500, 600)
    ]
    inputs = reference_unlimited.prepare_inputs(tiny_unlimited_checkpoint, pages, tiled=False)
    expected, _ = reference_unlimited.generate_greedy(reference_model, inputs, parity.OUTPUT_LENGTH)
    body = {
        "text": "<image><image>Multi page parsing.",
        "image_data": [*map(concurrency.encode_png_base64, pages)],
        "images_config": {"image_mode": "base"},
        "sampling_params": {"temperature": 0, "max_new_tokens": parity.OUTPUT_LENGTH, "ignore_eos": True},
    }
    stock_token_ids = stock_server.http_client.post("/generate", json=body).json()["output_ids"]
    request = GenerationRequest(
        tuple(inputs["input_ids"][0].tolist()), SamplingParams(parity.OUTPUT_LENGTH), parity.extract_images(inputs)
    )
    (rswa_chunks,) = fleet.generate_concurrently(small_pool_worker.server, tiny_unlimited_checkpoint, [request])
    assert collect_token_ids(rswa_chunks) == expected
    assert stock_token_ids[: WINDOW_SIZE + 1] == expected[: WINDOW_SIZE + 1]
    assert stock_token_ids != expected


@pytest.mark.slow
def test_output_longer_than_kv_pool_is_replayed_after_retraction(
    tiny_unlimited_checkpoint, reference_model, engine_harness, retracting_worker
):
    server = retracting_worker.server
    pool_slot_count = retracting_worker.kv_pool_slot_count
    page = parity.create_noise_image((900, 500))
    inputs = reference_unlimited.prepare_inputs(tiny_unlimited_checkpoint, [page], tiled=False)
    output_length = pool_slot_count + 600
    expected, _ = reference_unlimited.generate_greedy(reference_model, inputs, output_length, parity.NO_REPEAT_NGRAM)
    prompt_token_ids = tuple(inputs["input_ids"][0].tolist())
    sampling_params = SamplingParams(output_length, no_repeat_ngram=parity.NO_REPEAT_NGRAM)
    request = GenerationRequest(prompt_token_ids, sampling_params, parity.extract_images(inputs))

    async def generate_with_retraction():
        token_ids = []
        is_retracted = False
        async with fleet.connect_backend(server, tiny_unlimited_checkpoint) as backend:
            async for chunk in backend.generate(request):
                token_ids += chunk.token_ids
                if len(token_ids) > pool_slot_count and not is_retracted:
                    is_retracted = server.http_client.post("/pause_generation", json={"mode": "retract"}).is_success
                    server.http_client.post("/continue_generation", json={})
        return token_ids

    with retracting_worker.record_steps() as get_steps:
        assert asyncio.run(generate_with_retraction()) == expected
    assert collect_token_ids(engine_harness.run_requests([request], window=WINDOW_SIZE)[0]) == expected
    fleet.assert_kv_usage_is_bounded(get_steps())
    max_prefill_position = max(chunk["stop"] for chunk in fleet.list_prefill_chunks(get_steps()))
    assert max_prefill_position > len(prompt_token_ids) + pool_slot_count


@pytest.mark.parametrize("window", [None, 3])
def test_seeded_sampling_matches_embedded_engine_for_per_request_window(
    tiny_unlimited_checkpoint, engine_harness, retracting_worker, window
):
    requests = [
        GenerationRequest((5, 6, 7), SamplingParams(50, 0.9, 0.95, seed), draft_text_layers=((),))
        for seed in (1, 2, -3)
    ]
    outputs = fleet.generate_concurrently(retracting_worker.server, tiny_unlimited_checkpoint, requests, window)
    expected_outputs = engine_harness.run_requests(requests, window=window)
    assert [*map(collect_token_ids, outputs)] == [*map(collect_token_ids, expected_outputs)]


def test_repetition_detection_matches_embedded_engine(tiny_unlimited_checkpoint, engine_harness, retracting_worker):
    """A one-token prompt whose output is that same token repeats forever, under any attention mask."""
    candidates = [GenerationRequest((token_id,), SamplingParams(1)) for token_id in range(10, 256)]
    looping_prompt = next(
        candidate.prompt_token_ids
        for candidate, chunks in zip(candidates, engine_harness.run_requests(candidates), strict=True)
        if chunks[0].token_ids == candidate.prompt_token_ids
    )
    request = GenerationRequest(looping_prompt, SamplingParams(5000), draft_text_layers=((),))
    (chunks,) = fleet.generate_concurrently(retracting_worker.server, tiny_unlimited_checkpoint, [request])
    (expected_chunks,) = engine_harness.run_requests([request], window=WINDOW_SIZE)
    finish_info = chunks[-1].finish_info
    assert collect_token_ids(chunks) == collect_token_ids(expected_chunks)
    assert finish_info.reason == "loop"
    assert finish_info.repeated_token_count == expected_chunks[-1].finish_info.repeated_token_count
    assert finish_info.forward_passes < len(collect_token_ids(chunks)) / 3  # The real proposer drafts the repetition.


def test_cached_prompt_kv_is_not_reused_for_output_with_same_tokens(
    tiny_unlimited_checkpoint, engine_harness, retracting_worker
):
    sampling_params = SamplingParams(80, no_repeat_ngram=parity.NO_REPEAT_NGRAM)
    short_requests = [GenerationRequest((9, 8, last_token_id), sampling_params) for last_token_id in (7, 6)]
    short_outputs = engine_harness.run_requests(short_requests, window=WINDOW_SIZE)
    extended_requests = [
        GenerationRequest((*request.prompt_token_ids, *collect_token_ids(chunks)), SamplingParams(5))
        for request, chunks in zip(short_requests, short_outputs, strict=True)
    ]
    for requests in (short_requests, extended_requests, short_requests):  # A retraction needs two running requests.
        outputs = fleet.generate_concurrently(retracting_worker.server, tiny_unlimited_checkpoint, requests)
        expected_outputs = engine_harness.run_requests(requests, window=WINDOW_SIZE)
        assert [*map(collect_token_ids, outputs)] == [*map(collect_token_ids, expected_outputs)]


def test_drafts_are_not_shared_between_requests(tiny_unlimited_checkpoint, engine_harness, small_pool_worker):
    server = small_pool_worker.server
    sampling_params = SamplingParams(parity.OUTPUT_LENGTH, no_repeat_ngram=NoRepeatNgramParams(1, 100))
    empty_layer_request = GenerationRequest((4, 4, 5), sampling_params, draft_text_layers=((),))
    (expected_chunks,) = engine_harness.run_requests([empty_layer_request], window=WINDOW_SIZE)
    drafted_request = fleet.with_draft_token_ids(empty_layer_request, collect_token_ids(expected_chunks))
    outputs = [
        *fleet.generate_concurrently(server, tiny_unlimited_checkpoint, [drafted_request, empty_layer_request]),
        *fleet.generate_concurrently(server, tiny_unlimited_checkpoint, [empty_layer_request]),
    ]
    assert [chunks[-1].finish_info.forward_passes == parity.OUTPUT_LENGTH for chunks in outputs] == [False, True, True]
