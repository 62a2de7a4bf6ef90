"""Parity of Unlimited-OCR with transformers on a tiny random checkpoint, also on CUDA if it is available."""

import random
from dataclasses import replace

import pytest
import torch

from bench import EXPORT_DIRECTORY, export
from longread_backends.model_executor.hardware import choose_operators
from longread_backends.models.checkpoint import resolve_checkpoint
from longread_kernels.reference import ReferenceOperators
from tests.support import parity
from tests.support.drafts import DRAFT_KINDS, build_random_draft
from tests.support.engines import EngineHarness, collect_token_ids

WINDOW_SIZE = 16
HAS_CUDA = torch.cuda.is_available()


@pytest.fixture(scope="module")
def checkpoint_and_cases(request):
    """Prefer exported cases on a GPU machine, whose version of transformers may not support the model."""
    if HAS_CUDA and EXPORT_DIRECTORY.is_dir():
        return resolve_checkpoint(str(EXPORT_DIRECTORY / "tiny")), export.load_exported_data("parity")
    checkpoint = request.getfixturevalue("tiny_unlimited_checkpoint")
    return checkpoint, parity.build_parity_cases(checkpoint)


@pytest.fixture(scope="module")
def cases_by_name(checkpoint_and_cases):
    _, cases = checkpoint_and_cases
    return cases


@pytest.fixture(scope="module", params=["cpu", "reference", *(["cuda"] if HAS_CUDA else [])])
def harness(request, checkpoint_and_cases):
    checkpoint, _ = checkpoint_and_cases
    if request.param == "reference":
        return EngineHarness(checkpoint, ReferenceOperators(torch.device("cpu"), torch.float32))
    return EngineHarness(checkpoint, choose_operators(request.param, "float32"))


@pytest.mark.parametrize("case_name", parity.CASE_CONFIGS)
def test_prompt_tokens_and_logprobs_match_transformers(harness, cases_by_name, case_name):
    request, expected_token_ids, expected_logprobs = cases_by_name[case_name]
    (chunks,) = harness.run_requests([request], window=WINDOW_SIZE, chunked_prefill_size=300)
    assert harness.processor.build_ocr_prompt(request.images) == request.prompt_token_ids
    assert collect_token_ids(chunks) == expected_token_ids
    assert [chunk.logprobs[0] for chunk in chunks] == pytest.approx(expected_logprobs, abs=1e-3)
    assert chunks[-1].finish_info.peak_kv_tokens == len(request.prompt_token_ids) + WINDOW_SIZE


def test_no_repeat_ngram_reports_first_altered_token_as_forced(harness, cases_by_name):
    request, expected_token_ids, _ = cases_by_name["base"]
    unconstrained_request = replace(request, sampling_params=replace(request.sampling_params, no_repeat_ngram=None))
    constrained_chunks, unconstrained_chunks = harness.run_requests(
        [request, unconstrained_request], window=WINDOW_SIZE, chunked_prefill_size=300
    )
    forced_index = next(index for index, chunk in enumerate(constrained_chunks) if chunk.forced_indices)
    unconstrained_token_ids = collect_token_ids(unconstrained_chunks)
    assert unconstrained_token_ids[:forced_index] == expected_token_ids[:forced_index]
    assert unconstrained_token_ids[forced_index] != expected_token_ids[forced_index]


@pytest.mark.parametrize(("max_concurrent_batches", "chunked_prefill_size"), [(1, 4096), (2, 700)])
def test_batching_and_drafts_do_not_change_tokens(harness, cases_by_name, max_concurrent_batches, chunked_prefill_size):
    cases = [*cases_by_name.values(), *[cases_by_name["base"]] * 6]
    rng = random.Random(chunked_prefill_size)
    expected_token_ids = {id(case.request): case.token_ids for case in cases}

    def propose_draft(request, token_count):
        target_token_ids = expected_token_ids[id(request)][token_count:]
        return build_random_draft(rng, rng.choice(DRAFT_KINDS), target_token_ids, vocab_size=256)

    outputs = harness.run_requests(
        [case.request for case in cases],
        propose_draft,
        window=WINDOW_SIZE,
        chunked_prefill_size=chunked_prefill_size,
        max_concurrent_batches=max_concurrent_batches,
        max_running_requests=10,
        kv_block_count=500,
    )
    assert [collect_token_ids(chunks) for chunks in outputs] == [case.token_ids for case in cases]
