"""The kernel warm-up that runs before a GPU engine is ready. It launches the same batches on every device."""

import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from longread_backends.model_executor.hardware import choose_operators
from longread_backends.model_executor.warm_up import build_image_requests, warm_up_kernels
from longread_backends.models.unlimited_ocr.image_processor import is_base_image
from longread_backends.protocol.generation import GenerationRequest, SamplingParams
from tests.support import needs_recordings, parity
from tests.support.absent_gpu import needs_triton, run_without_interpreter
from tests.support.engines import DEFAULT_SCHEDULER_CONFIG, EngineHarness, collect_token_ids

DEVICE_NAMES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def test_each_image_mode_has_a_warm_up_request(unlimited_processor):
    requests = build_image_requests(unlimited_processor)
    base_image_flags = {tuple(map(is_base_image, request.images)) for request in requests}
    assert {(False, True), (True,), (True, True)} <= base_image_flags


@pytest.mark.parametrize(
    "checkpoint_fixture",
    [
        "tiny_granite_checkpoint",
        "tiny_unlimited_checkpoint",
        "tiny_kosmos_checkpoint",
        "tiny_docowl_checkpoint",
        "tiny_dan_checkpoint",
    ],
)
@pytest.mark.parametrize("device_name", DEVICE_NAMES)
def test_warm_up_does_not_change_generated_tokens(request, checkpoint_fixture, device_name, monkeypatch):
    harness = EngineHarness(request.getfixturevalue(checkpoint_fixture), choose_operators(device_name, "float32"))
    images = harness.processor.image_processor.preprocess_image(parity.create_noise_image((200, 100)))
    page_request = GenerationRequest(harness.processor.build_ocr_prompt(images), SamplingParams(max_tokens=10), images)
    (expected,) = harness.run_requests([page_request], chunked_prefill_size=500)
    runner = harness.create_runner(replace(DEFAULT_SCHEDULER_CONFIG, chunked_prefill_size=500))
    warm_up_kernels(runner, harness.processor)
    monkeypatch.setattr(harness, "create_runner", lambda _: runner)
    (actual,) = harness.run_requests([page_request], chunked_prefill_size=500)
    assert collect_token_ids(actual) == collect_token_ids(expected)


def test_warm_up_decode_batches_fit_in_small_kv_cache(tiny_granite_checkpoint, monkeypatch):
    harness = EngineHarness(tiny_granite_checkpoint, choose_operators("auto", "float32"))
    runner = harness.create_runner(replace(DEFAULT_SCHEDULER_CONFIG, kv_block_count=20, max_running_requests=512))
    monkeypatch.setattr(runner, "launch_batch", Mock(wraps=runner.launch_batch))
    warm_up_kernels(runner, harness.processor)
    batches = [call.args[0] for call in runner.launch_batch.call_args_list]
    decode_batches = [batch for batch in batches if batch[0].token_ids]
    key_counts = [sum(len(scheduled.query_range.slots) for scheduled in batch) for batch in decode_batches]
    max_kv_token_count = runner.kv_cache.max_kv_token_count
    assert max_kv_token_count // 2 < max(key_counts) <= max_kv_token_count


@needs_triton
@needs_recordings
def test_warm_up_covers_every_kernel_variant_of_full_size_unlimited_ocr():
    variants = json.loads(run_without_interpreter("tests.backends.model_executor.trace_kernel_variants"))
    kernel_names = {name for name, _ in variants["warm_up"]}
    assert kernel_names >= {"_grid_attention_kernel", "_grouped_matmul_kernel", "_merge_splits_kernel"}
    assert variants["requests"] == []
