"""Parity of KOSMOS-2.5, DocOwl2 and DAN with independent reference implementations, on tiny random checkpoints."""

import random
from dataclasses import replace
from itertools import islice

import pytest
import torch

from bench.models import random_kosmos
from longread_backends.model_executor.hardware import choose_operators
from longread_backends.models import load_processor
from longread_backends.models.processor import PromptMessage
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from longread_kernels.reference import ReferenceOperators
from tests.support import docowl
from tests.support.drafts import DRAFT_KINDS, build_random_draft
from tests.support.engines import EngineHarness, collect_token_ids
from tests.support.parity import ParityCase, create_noise_image


def build_parity_case(processor, images, texts, reference_steps):
    """Return the case for a user message of `images` and `texts`. `reference_steps` yields (token ID, logprob)."""
    token_ids, logprobs = map(list, zip(*reference_steps, strict=True))
    messages = [PromptMessage("user", [*images, *texts]), PromptMessage("assistant", ())]
    prompt_token_ids = processor.build_chat_prompt(messages)
    request = GenerationRequest(prompt_token_ids, SamplingParams(len(token_ids)), tuple(images), ((),))
    return ParityCase(request, token_ids, logprobs)


def generate_kosmos_cases(checkpoint):
    from transformers import Kosmos2_5ForConditionalGeneration

    processor = load_processor(checkpoint)
    model = Kosmos2_5ForConditionalGeneration.from_pretrained(checkpoint.directory, attn_implementation="eager")
    for size, task in (((300, 400), "<ocr>"), ((300, 400), "<md>"), ((90, 90), "<ocr>"), ((700, 60), "<md>ab")):
        inputs = random_kosmos.build_reference_inputs(processor, create_noise_image(size), task)
        output = model.generate(
            **inputs, max_new_tokens=30, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        logprobs, token_ids = torch.cat(output.logits).log_softmax(1).max(1)
        images = processor.image_processor.preprocess_image(create_noise_image(size))
        yield build_parity_case(processor, images, [task], zip(token_ids.tolist(), logprobs.tolist(), strict=True))


def generate_docowl_cases(checkpoint):
    processor = load_processor(checkpoint)
    reference = docowl.ReferenceDocOwl(checkpoint.directory)
    two_sizes = [(80, 110), (120, 60)]
    for sizes, question in ((two_sizes, "What is the License?"), (two_sizes, "Who wrote é?"), ([(30, 30)], "Why?")):
        pages = [processor.image_processor.preprocess_image(create_noise_image(size)) for size in sizes]
        placeholders = "".join(f"<img {page_index + 1}><|image|>" for page_index in range(len(pages)))
        reference_steps = islice(reference.generate_tokens(f"USER: {placeholders}{question} ASSISTANT:", pages), 20)
        images = [image for page in pages for image in page]
        yield build_parity_case(processor, images, [question], reference_steps)


def generate_dan_cases(checkpoint, reference):
    processor = load_processor(checkpoint)
    for size, output_length in (((201, 99), 260), ((64, 170), 120)):
        images = processor.image_processor.preprocess_image(create_noise_image(size))
        yield build_parity_case(processor, images, [], islice(reference.generate_tokens(*images), output_length))


@pytest.fixture(scope="module", params=["kosmos", "docowl", "dan"])
def checkpoint_and_cases(request):
    checkpoint = request.getfixturevalue(f"tiny_{request.param}_checkpoint")
    if request.param == "dan":
        return checkpoint, [*generate_dan_cases(checkpoint, request.getfixturevalue("reference_dan"))]
    generate_cases = {"kosmos": generate_kosmos_cases, "docowl": generate_docowl_cases}[request.param]
    return checkpoint, [*generate_cases(checkpoint)]


@pytest.fixture(
    scope="module",
    params=[pytest.param("reference", marks=pytest.mark.slow), "cpu", *(["cuda"] if torch.cuda.is_available() else [])],
)
def harness(request, checkpoint_and_cases):
    checkpoint, _ = checkpoint_and_cases
    if request.param == "reference":
        return EngineHarness(checkpoint, ReferenceOperators(torch.device("cpu"), torch.float32))
    return EngineHarness(checkpoint, choose_operators(request.param, "float32"))


def assert_matches_reference(chunks, case):
    assert collect_token_ids(chunks) == case.token_ids
    assert [logprob for chunk in chunks for logprob in chunk.logprobs] == pytest.approx(case.logprobs, abs=2e-3)


def test_single_request_matches_reference(harness, checkpoint_and_cases):
    _, cases = checkpoint_and_cases
    for case in cases:
        assert len(set(case.token_ids)) > 4
        request = replace(case.request, draft_text_layers=None)
        (chunks,) = harness.run_requests([request], window=harness.processor.window)
        assert_matches_reference(chunks, case)


@pytest.mark.parametrize("use_prefix_cache", [False, True])
def test_batch_with_drafts_matches_reference(harness, checkpoint_and_cases, use_prefix_cache):
    rng = random.Random(0)
    _, unique_cases = checkpoint_and_cases
    cases = unique_cases * 2
    requests = [replace(case.request, use_prefix_cache=use_prefix_cache) for case in cases]
    expected_token_ids = {id(request): case.token_ids for request, case in zip(requests, cases, strict=True)}

    def propose_draft(request, token_count):
        target_token_ids = expected_token_ids[id(request)][token_count : token_count + 31]
        return build_random_draft(rng, rng.choice(DRAFT_KINDS), target_token_ids, 50)

    outputs = harness.run_requests(
        requests, propose_draft, window=harness.processor.window, chunked_prefill_size=7, max_running_requests=3
    )
    for chunks, case in zip(outputs, cases, strict=True):
        assert_matches_reference(chunks, case)
    assert sum(chunk.accepted_token_count for chunks in outputs for chunk in chunks) > 20


def test_bfloat16_first_token_logprob_is_within_tolerance(checkpoint_and_cases):
    checkpoint, (case, *_) = checkpoint_and_cases
    harness = EngineHarness(checkpoint, choose_operators("cpu", "bfloat16"))
    ((chunk,),) = harness.run_requests([replace(case.request, sampling_params=SamplingParams(1, top_logprobs=5))])
    assert dict(chunk.top_logprobs[0])[case.token_ids[0]] == pytest.approx(case.logprobs[0], abs=0.25)
