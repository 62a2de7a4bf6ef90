"""The embedded engine on a tiny model with random weights, compared with transformers."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import Idefics3ForConditionalGeneration

from bench.models import random_granite
from longread_backends.model_executor.hardware import choose_operators
from longread_backends.protocol.errors import BackendError
from longread_backends.protocol.generation import GenerationRequest, NoRepeatNgramParams, SamplingParams, TokenBan
from longread_kernels.reference import ReferenceOperators
from tests.support import oracle
from tests.support.drafts import DRAFT_KINDS, build_random_draft
from tests.support.engines import EngineHarness, collect_token_ids

OUTPUT_LENGTH = 120
WINDOWS = [None, 1, 5, 16]
IMAGES = [
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))
    for seed, shape in enumerate([(64, 64, 3), (30, 100, 3), (90, 70, 3)])
]
IMAGES[0].paste("white", (0, 0, 32, 32))  # Exercises the cached encoding of an all-white tile.


class GraniteEngineHarness(EngineHarness):
    """Builds requests for `IMAGES`, and caches their output when run alone and without drafts."""

    def __init__(self, checkpoint, ops):
        super().__init__(checkpoint, ops)
        self._baseline_chunks = {}

    def build_request(self, image_index, **sampling_kwargs):
        images = self.processor.image_processor.preprocess_image(IMAGES[image_index])
        sampling_params = SamplingParams(**{"max_tokens": OUTPUT_LENGTH} | sampling_kwargs)
        return GenerationRequest(self.processor.build_ocr_prompt(images), sampling_params, images, ((),))

    def get_baseline_chunks(self, image_index, window, **sampling_kwargs):
        cache_key = image_index, window, *sampling_kwargs.items()
        if cache_key not in self._baseline_chunks:
            request = self.build_request(image_index, **sampling_kwargs)
            self._baseline_chunks[cache_key] = self.run_requests([request], window=window)[0]
        return self._baseline_chunks[cache_key]


@pytest.fixture(scope="module", params=["cpu", "reference", *(["cuda"] if torch.cuda.is_available() else [])])
def harness(request, tiny_granite_checkpoint):
    if request.param == "reference":
        ops = ReferenceOperators(torch.device("cpu"), torch.float32)
    else:
        ops = choose_operators(request.param, "float32")
    return GraniteEngineHarness(tiny_granite_checkpoint, ops)


def compute_reference_logprobs(checkpoint, image_index, prompt_token_ids, output_token_ids, window):
    """Return transformers' logprobs, [output tokens, vocab_size], with teacher forcing under the R-SWA mask."""
    prompt_length = len(prompt_token_ids)
    input_ids = torch.tensor([[*prompt_token_ids, *output_token_ids]])
    model = Idefics3ForConditionalGeneration.from_pretrained(checkpoint.directory)
    tile_size = random_granite.TILE_SIZE
    with torch.no_grad():
        tiles = oracle.compute_reference_tiles(IMAGES[image_index], 2 * tile_size, tile_size)
        image_features = model.get_image_features(tiles).pooler_output
        embeddings = model.get_input_embeddings()(input_ids)
        is_image_token = torch.tensor(prompt_token_ids) == random_granite.IMAGE_TOKEN_ID
        embeddings[0, :prompt_length][is_image_token] = torch.cat(list(image_features)).flatten(0, -2)
        mask = oracle.build_reference_mask(input_ids.shape[1], prompt_length, window)[None, None]
        return model(inputs_embeds=embeddings, attention_mask=mask).logits[0, prompt_length - 1 : -1].log_softmax(-1)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("image_index", range(len(IMAGES)))
def test_tokens_and_logprobs_match_transformers_under_same_mask(harness, tiny_granite_checkpoint, image_index, window):
    prompt_token_ids = harness.build_request(image_index).prompt_token_ids
    chunks = harness.get_baseline_chunks(image_index, window)
    token_ids = collect_token_ids(chunks)
    logprobs = compute_reference_logprobs(tiny_granite_checkpoint, image_index, prompt_token_ids, token_ids, window)
    expected = logprobs.max(-1)
    assert token_ids == expected.indices.tolist()
    assert [chunk.logprobs[0] for chunk in chunks] == pytest.approx(expected.values.tolist(), abs=1e-3)
    assert chunks[-1].finish_info.peak_kv_tokens == len(prompt_token_ids) + (window or OUTPUT_LENGTH)


@settings(max_examples=30)
@given(
    image_indices=st.lists(st.integers(0, len(IMAGES) - 1), min_size=1, max_size=5),
    draft_kinds=st.lists(st.sampled_from(DRAFT_KINDS), min_size=1, max_size=3),
    window=st.sampled_from(WINDOWS),
    chunked_prefill_size=st.integers(1, 100),
    max_concurrent_batches=st.integers(1, 2),
    sampling_kwargs=st.sampled_from(
        [{}, {"temperature": 0.8, "top_p": 0.9, "seed": 7, "no_repeat_ngram": NoRepeatNgramParams(2, 50)}]
    ),
)
def test_output_is_independent_of_drafts_batching_and_chunk_size(
    harness, image_indices, draft_kinds, window, chunked_prefill_size, max_concurrent_batches, sampling_kwargs
):
    requests = [harness.build_request(index, **sampling_kwargs) for index in image_indices]
    rng = random.Random(chunked_prefill_size)
    expected = [
        collect_token_ids(harness.get_baseline_chunks(index, window, **sampling_kwargs)) for index in image_indices
    ]
    expected_by_request = {id(request): token_ids for request, token_ids in zip(requests, expected, strict=True)}
    vocab_size = 256 + len(random_granite.SPECIAL_TOKENS)

    def propose_draft(request, output_length):
        remaining_token_ids = expected_by_request[id(request)][output_length:]
        return build_random_draft(rng, rng.choice(draft_kinds), remaining_token_ids, vocab_size=vocab_size)

    outputs = harness.run_requests(
        requests,
        propose_draft,
        window=window,
        chunked_prefill_size=chunked_prefill_size,
        max_concurrent_batches=max_concurrent_batches,
    )
    assert [collect_token_ids(chunks) for chunks in outputs] == expected


def test_correct_draft_yields_32_tokens_per_forward_pass(harness):
    expected = collect_token_ids(harness.get_baseline_chunks(0, 5))
    (chunks,) = harness.run_requests([harness.build_request(0)], lambda _, length: expected[length:][:31], window=5)
    assert [len(chunk.token_ids) for chunk in chunks] == [1, 32, 32, 32, 23]
    assert (chunks[-1].finish_info.reason, chunks[-1].finish_info.forward_passes) == ("length", 5)


def test_stop_token_inside_draft_ends_output(harness):
    baseline = collect_token_ids(harness.get_baseline_chunks(1, None))
    stop_token_id = baseline[9]
    request = harness.build_request(1, stop_token_ids=frozenset({stop_token_id}))
    (chunks,) = harness.run_requests([request], lambda _, length: baseline[length:][:31])
    assert collect_token_ids(chunks) == baseline[: baseline.index(stop_token_id) + 1]
    assert chunks[-1].finish_info.reason == "stop"


def test_sampling_obeys_no_repeat_ngram_and_reports_unmodified_logprobs(harness, tiny_granite_checkpoint):
    chunks = harness.get_baseline_chunks(0, None, temperature=0.3, seed=1, no_repeat_ngram=NoRepeatNgramParams(1, 200))
    token_ids = collect_token_ids(chunks)
    prompt_token_ids = harness.build_request(0).prompt_token_ids
    logprobs = compute_reference_logprobs(tiny_granite_checkpoint, 0, prompt_token_ids, token_ids, None)
    expected = logprobs[range(OUTPUT_LENGTH), token_ids]
    assert len(set(token_ids) - set(prompt_token_ids)) == OUTPUT_LENGTH
    assert [chunk.logprobs[0] for chunk in chunks] == pytest.approx(expected.tolist(), abs=1e-3)


def test_different_seeds_give_different_outputs(harness):
    first, second = (
        collect_token_ids(harness.get_baseline_chunks(0, None, temperature=1.0, seed=seed)) for seed in (1, 2)
    )
    assert first != second


def test_invalid_request_does_not_affect_others(harness):
    valid_request = harness.build_request(0)
    invalid_requests = [
        replace(valid_request, images=()),
        harness.build_request(0, max_tokens=100_000),
        replace(valid_request, prompt_token_ids=(10**6,), images=()),
    ]
    *failed_events, chunks = harness.run_requests([*invalid_requests, valid_request])
    assert [[type(event) for event in events] for events in failed_events] == [[BackendError]] * 3
    assert collect_token_ids(chunks) == collect_token_ids(harness.get_baseline_chunks(0, None))


def test_banned_leading_token_is_replaced_even_when_drafted(harness):
    baseline = collect_token_ids(harness.get_baseline_chunks(0, None))
    banned_token_id = baseline[1]
    request = harness.build_request(0, token_bans=(TokenBan(None, banned_token_id),))
    (undrafted_chunks,) = harness.run_requests([request], lambda *_: [])
    (drafted_chunks,) = harness.run_requests([request], lambda _, length: baseline[length:][:8])
    assert collect_token_ids(undrafted_chunks) == collect_token_ids(drafted_chunks)
    assert banned_token_id not in collect_token_ids(undrafted_chunks)[:2]
